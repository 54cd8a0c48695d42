"""Checks and times one workload in one config: the variants, and PyTorch beside them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sepconv.bench.conditions import read_conditions
from sepconv.bench.floor import floor_us
from sepconv.bench.results import OUT_OF_MEMORY, WRONG, Cell, Measurement, Run, Work
from sepconv.bench.timing import rotation, time_on_device
from sepconv.bench.workers import failure_of
from sepconv.bench.workloads import CONFIGS, SEED, Workload
from sepconv.errors import EmulatorFault, UnsupportedError
from sepconv.problem import Problem
from sepconv.recording import record
from sepconv.reference import convolve_with_pytorch
from sepconv.request import Operands, Options
from sepconv.variants import VARIANTS
from sepconv.verify.cases import call_public_function
from sepconv.verify.check import backend_of
from sepconv.verify.oracle import Arithmetic, assert_matches_in_parts
from sepconv.verify.storage import GUARD_ELEMENTS, GuardedOutputs

Peer = Callable[[Operands], Tensor]


def variants_for(workload: Workload, config: str) -> list[str]:
    """The settings that do not merely repeat a sibling, and that take the type."""
    operator, dtype = workload.case.operator, CONFIGS[config].dtype
    own = [it for it in VARIANTS.values() if operator not in it.siblings and dtype in it.dtypes]
    return [*(variant.name for variant in own), "auto"]


def check(operands: Operands, options: Options, variant: str) -> Measurement:
    """Compares every element with the float64 result."""

    def compare() -> Measurement:
        # Reused memory could still hold the right answer where a kernel writes nothing.
        with record() as calls, GuardedOutputs(GUARD_ELEMENTS) as outputs:
            output = call_public_function(operands, options, variant)
        kernels = [call.kernel or "torch" for call in calls]
        outputs.assert_guards_intact(len(kernels) - kernels.count("torch"))
        arithmetic = Arithmetic(tf32=True, stepwise="torch" in kernels)
        error = assert_matches_in_parts(output, operands, options, arithmetic)
        return Measurement(kernels=kernels, error=round(error, 3))

    return verdict(compare)


def verdict(compare: Callable[[], Measurement]) -> Measurement:
    try:
        return compare()
    except (AssertionError, EmulatorFault) as mismatch:
        return Measurement(failure=f"{WRONG}: {mismatch}")
    except UnsupportedError as refusal:
        return Measurement(failure=f"refused: {refusal}")


def blank_cell(
    workload: Workload, config: str, run: Run, floor: Callable[[Problem, float, int], float]
) -> tuple[Cell, Problem]:
    limits = backend_of(torch.device("cuda")).limits
    problem = workload.problem(config, limits.has_tensor_cores)
    us = round(floor(problem, run.bandwidth, limits.architecture), 2)
    names = workload.group, workload.name, config, workload.layer
    return Cell(run.key, *names, us, {}, {}, Work.of(problem), workload.options), problem


def measure_cell(workload: Workload, config: str, run: Run) -> Cell:
    cell, problem = blank_cell(workload, config, run, floor_us)
    torch.manual_seed(SEED)
    try:
        inputs = rotation(workload.operands(config, "cuda"), problem)
    except torch.OutOfMemoryError:
        return replace(cell, variants=dict.fromkeys(variants_for(workload, config), OUT_OF_MEMORY))

    cell.peers.update(measure_peers(workload, inputs))
    for variant in variants_for(workload, config):
        cell.variants[variant] = measure_variant(inputs, workload.case.options, variant)
    return cell


def measure_variant(inputs: Sequence[Operands], options: Options, variant: str) -> Measurement:
    calls = [partial(call_public_function, it, options, variant) for it in inputs]
    return if_it_fits(lambda: timed(calls, check(inputs[0], options, variant)))


def eager_peer(options: Options) -> Peer:
    def eager(operands: Operands) -> Tensor:
        return convolve_with_pytorch(operands, options)

    return eager


def compiled_peer(options: Options, backend: Any = "inductor") -> Peer:
    torch.compiler.reset()  # earlier rows would count towards the limit on recompilations
    return torch.compile(eager_peer(options), backend=backend, dynamic=False)


def measure_peers(workload: Workload, inputs: Sequence[Operands]) -> dict[str, Measurement]:
    peers = {"eager": eager_peer(workload.case.options)}
    if workload.has_steps_to_fuse:
        peers["compile"] = compiled_peer(workload.case.options)
    return {
        name: if_it_fits(partial(timed_peer, [partial(peer, it) for it in inputs]))
        for name, peer in peers.items()
    }


def timed_peer(calls: Sequence[Callable[[], object]]) -> Measurement:
    cudnn = torch.backends.cudnn
    earlier, cudnn.benchmark = cudnn.benchmark, True
    try:
        return timed(calls, Measurement())
    except torch._dynamo.exc.TorchDynamoException as error:
        return Measurement(failure=f"torch.compile failed: {type(error).__name__}")
    except RuntimeError as error:  # such as a tensor beyond PyTorch's 32-bit indices
        return Measurement(failure=failure_of(error).reason)
    finally:
        cudnn.benchmark = earlier


def timed(calls: Sequence[Callable[[], object]], checked: Measurement) -> Measurement:
    """Adds the time and the peak memory of a call, unless the check failed."""
    if checked.failure:
        return checked
    calls[0]()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    calls[0]()
    peak = torch.cuda.max_memory_allocated() - before
    us, spread = time_on_device(calls)
    checked = replace(checked, peak_bytes=peak, conditions=read_conditions())
    return replace(checked, us=round(us, 2), spread=round(spread, 4))


def if_it_fits(measure: Callable[[], Measurement]) -> Measurement:
    try:
        return measure()
    except torch.OutOfMemoryError:
        return OUT_OF_MEMORY
    finally:
        torch.cuda.empty_cache()  # a graph's memory is not reused until it is released
