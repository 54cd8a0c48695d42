"""A benchmark run. Both kinds return the number of wrong results."""

import contextlib
import itertools
import os
import platform
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

import sepconv
from sepconv.bench.host_times import measure_eager_calls, measure_first_calls
from sepconv.bench.measure import OUT_OF_MEMORY, WRONG, check, measure_cell, variants_for
from sepconv.bench.results import (
    Measurement,
    ModelTime,
    Results,
    Run,
    load_results,
    put,
    results_path,
)
from sepconv.bench.step import check_step, measure_step, step_plans
from sepconv.bench.timing import measure_bandwidth
from sepconv.bench.workloads import Workload, load_workloads
from sepconv.errors import UnsupportedError
from sepconv.plan import DeviceLimits, Plan
from sepconv.runtime.source import instantiation
from sepconv.variants import plans_for_any_batch, plans_of
from sepconv.verify.check import backend_of

_EMULATED_CHANNELS, _EMULATED_SIZE = 8, 16


def run_on_gpu(
    workloads: Sequence[Workload], configs: Sequence[str], folder: Path, step: bool = False
) -> int:
    """Saves after every cell, beside the stored cells that this run does not measure."""
    limits = backend_of(torch.device("cuda")).limits
    results, path, run = start_run(folder)
    stored, measure = (results.steps, measure_step) if step else (results.cells, measure_cell)

    wrong = 0
    cells = list(itertools.product(configs, workloads))
    _build_in_parallel(cells, limits, step)
    for number, (config, workload) in enumerate(cells, 1):
        cell = measure(workload, config, run)
        measurements = cell.peers | cell.variants
        # A GPU that is busy today must not erase what it measured before.
        if OUT_OF_MEMORY in measurements.values() and cell.key in {it.key for it in stored}:
            print(f"Out of memory: {cell.name} {config} keeps its stored result")
        else:
            put(stored, cell)
            results.save(path)
        wrong += count_wrong(cell.variants.values())
        times = ", ".join(f"{name} {it.failure or it.us}" for name, it in measurements.items())
        print(f"[{number}/{len(cells)}] {cell.name} {config} (us): {times}", flush=True)

    if list(workloads) == load_workloads():
        print("Timing eager calls and first calls", flush=True)
        results.eager_calls = measure_eager_calls(run.started)
        results.first_calls = measure_first_calls(run.started)
        results.save(path)
    return wrong


def run_on_emulator(
    workloads: Sequence[Workload], configs: Sequence[str], step: bool = False
) -> int:
    print("Checking the variants on the CPU emulator, with each workload cut down to size")
    wrong = 0
    with patch.dict(os.environ, SEPCONV_EMULATE="1"):
        for config, workload in itertools.product(configs, workloads):
            small = workload.shrunk(_EMULATED_CHANNELS, _EMULATED_SIZE)
            if step:
                checks = {"auto": check_step(small, config, "cpu")}
            else:
                call = small.operands(config, "cpu"), small.case.options
                checks = {name: check(*call, name) for name in variants_for(small, config)}
            wrong += count_wrong(checks.values())
            verdicts = ", ".join(f"{name} {it.failure or 'ok'}" for name, it in checks.items())
            print(f"{small.name} {config}: {verdicts}", flush=True)
    return wrong


def start_run(folder: Path) -> tuple[Results, Path, Run]:
    """This GPU's stored results, their file, and a new run among them."""
    gpu = torch.cuda.get_device_name()
    path = results_path(folder, gpu)
    results = load_results(path) if path.exists() else Results(gpu)
    run = _describe_run()
    results.runs[run.started] = run
    print(f"{gpu}: {run.bandwidth / 1e12:.2f} TB/s", flush=True)
    return results, path, run


def _forward_plans(workload: Workload, config: str, limits: DeviceLimits) -> list[Plan]:
    problem = workload.problem(config, limits.has_tensor_cores)
    plans = plans_for_any_batch(problem, limits)
    for variant in variants_for(workload, config):
        with contextlib.suppress(UnsupportedError):
            plans += plans_of(variant, problem, limits)
    return plans


def _build_in_parallel(
    cells: Sequence[tuple[str, Workload]], limits: DeviceLimits, step: bool = False
) -> None:
    from sepconv.runtime import nvrtc

    plans_for = step_plans if step else _forward_plans
    plans = [it for config, workload in cells for it in plans_for(workload, config, limits)]
    sources = set(map(instantiation, plans))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(partial(nvrtc.cubin, architecture=limits.architecture), sources))


def count_wrong(measurements: Iterable[Measurement | ModelTime]) -> int:
    return sum((it.failure or "").startswith(WRONG) for it in measurements)


def _describe_run() -> Run:
    from sepconv.runtime import nvrtc

    versions = {
        "sepconv": sepconv.__version__,
        "torch": str(torch.__version__),
        "cuDNN": str(torch.backends.cudnn.version()),
        "NVRTC": ".".join(map(str, nvrtc.version())),
        "Python": platform.python_version(),
    }
    started = datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
    return Run(started, versions, round(measure_bandwidth(), -9))
