"""Times many tiles of the tuned kernels beside the one the rules choose. Needs a GPU.

    python -m scripts.sweep --config float32/nchw --workload 'kb8*' --output sweep.jsonl

Each candidate's result is compared with the naive variant's before it is timed.
"""

import argparse
import itertools
import json
import os
import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from sepconv.bench.floor import floor_us
from sepconv.bench.timing import measure_bandwidth, rotation, time_on_device
from sepconv.bench.workloads import Workload, select_workloads
from sepconv.plan import DeviceLimits, Plan
from sepconv.problem import Problem
from sepconv.runtime import nvrtc
from sepconv.runtime.source import instantiation
from sepconv.tiling import direct, flat, product
from sepconv.tiling.patch import Patch
from sepconv.variants import VARIANTS, fused
from sepconv.verify.cases import call_public_function
from sepconv.verify.check import backend_of

Candidates = Iterator[tuple[Any, Plan]]


def depthwise_candidates(problem: Problem, device: DeviceLimits) -> Candidates:
    height, width = problem.output.shape[2:]
    all_rows = {min(height, rows) for rows in (2, 4, 7 if height % 7 == 0 else 8)}
    all_cols = [
        c
        for c in (1, 2, 3, 4, 7, 8)
        if c in (1, 2, 4) or c * problem.element_bytes == 16 or width % 4
    ]
    lanes = {min(n, direct.max_lanes(problem)) for n in (1, 2, 4)}
    for shape in itertools.product(all_rows, all_cols, lanes):
        patch = Patch(*shape).fitted(problem)
        if patch.rows * patch.cols * patch.lanes > 32:
            continue
        if patch.cols not in (3, 7):
            for walk in (1, 4, 16) if problem.channels_last else (1, 4):
                tile = direct.Tile(patch, walk)
                yield tile, direct.plan(problem, tile)
        if flat.applies(problem):
            for outputs, threads, stages in itertools.product(
                (1024, 2048, 4096), (64, flat.MAX_THREADS), (False, True)
            ):
                patches = outputs // (patch.rows * patch.cols)
                flat_tile = flat.fill_block(problem, patch, patches, threads, stages)
                yield flat_tile, flat.plan(problem, flat_tile)


def product_candidates(problem: Problem, device: DeviceLimits) -> Candidates:
    """The rule's tile with some of its choices changed."""
    tensor_cores = product.can_use_tensor_cores(problem, device)
    kernel = fused.SEPARABLE if problem.depthwise else fused.POINTWISE
    rule = product.choose_tile(problem, device, tensor_cores)
    choices: dict[str, list[Any]] = {
        "patch": [Patch(2, 4), Patch(4, 4)] if problem.depthwise else [rule.patch],
        "items_in_flight": [1, 2] if problem.depthwise else [8],
        "block_tiles": [2, 4, 1024],
        "prefetches": [False, True],
    }
    for values in itertools.product(*choices.values()):
        tile = rule._replace(**dict(zip(choices, values, strict=True)))
        yield tile, product.plan(kernel, problem, device, tile, tensor_cores)


def candidates(problem: Problem, device: DeviceLimits, most: int) -> list[tuple[Any, Plan]]:
    found = (product_candidates if problem.pointwise else depthwise_candidates)(problem, device)
    usable = [(t, plan) for t, plan in dict(found).items() if not plan.exceeded_limit(device)]
    chosen = VARIANTS["fused" if problem.pointwise else "register"].plan(problem, device)
    return [("rule", chosen), *random.Random(0).sample(usable, min(most, len(usable)))]


def sweep(
    workload: Workload, config: str, plans: list[tuple[Any, Plan]]
) -> Iterator[dict[str, Any]]:
    backend = backend_of(torch.device("cuda"))
    inputs = rotation(workload.operands(config, "cuda"), workload.problem(config))
    expected = call_public_function(inputs[0], workload.case.options, "naive")
    outputs = [torch.empty_like(expected) for _ in inputs]
    sample = (-1, slice(None, None, max(1, expected.shape[1] // 8)))
    for tile, plan in plans:
        launch = backend.load(plan)
        outputs[0][sample] = torch.nan
        launch(inputs[0], outputs[0])
        error = float((outputs[0][sample] - expected[sample]).abs().max())
        calls = [partial(launch, *pair) for pair in zip(inputs, outputs, strict=True)]
        time = time_on_device(calls, budget_ms=1).median_us
        yield {"kernel": plan.kernel.name, "tile": tile, "us": round(time, 2), "error": error}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", nargs="+", default=["float32/nchw"])
    parser.add_argument("--workload", nargs="+", default=["*"], help="names, patterns or groups")
    parser.add_argument("--most", type=int, default=200, help="candidates for each cell")
    parser.add_argument("--output", type=Path, required=True, help="JSON lines are appended")
    arguments = parser.parse_args()

    device, bandwidth = backend_of(torch.device("cuda")).limits, measure_bandwidth()
    cells = [
        (workload, config, candidates(workload.problem(config), device, arguments.most))
        for config in arguments.config
        for workload in select_workloads(arguments.workload)
    ]
    print(f"{bandwidth / 1e12:.3f} TB/s")
    with ThreadPoolExecutor(os.cpu_count()) as pool, arguments.output.open("a") as log:
        sources = dict.fromkeys(instantiation(plan) for *_, plans in cells for _, plan in plans)
        builds = {text: pool.submit(nvrtc.cubin, text, device.architecture) for text in sources}
        for workload, config, plans in cells:
            for _, plan in plans:
                builds[instantiation(plan)].result()
            rows = list(sweep(workload, config, plans))
            floor = floor_us(workload.problem(config), bandwidth, device.architecture)
            cell = {
                "name": workload.name,
                "group": workload.group,
                "config": config,
                "floor": floor,
            }
            print(json.dumps({**cell, "rows": rows}), file=log, flush=True)
            best = min(rows, key=lambda row: row["us"])
            shares = f"rule {floor / rows[0]['us']:.0%} best {floor / best['us']:.0%}"
            worst_error = torch.tensor([row["error"] for row in rows]).max()
            print(workload.name, config, shares, f"error {worst_error:.1g}", flush=True)
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
