"""Checks and times one workload in one config: the variants, and PyTorch beside them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from sepconv.bench.floor import floor_us
from sepconv.bench.results import Cell, Measurement, Run
from sepconv.bench.timing import rotation, time_on_device
from sepconv.bench.workloads import CONFIGS, Workload
from sepconv.errors import EmulatorFault, UnsupportedError
from sepconv.recording import record
from sepconv.reference import convolve_with_pytorch
from sepconv.request import Operands, Options
from sepconv.variants import VARIANTS
from sepconv.verify.cases import call_public_function
from sepconv.verify.check import backend_of
from sepconv.verify.oracle import Arithmetic, assert_matches_in_parts
from sepconv.verify.storage import GUARD_ELEMENTS, GuardedOutputs

WRONG = "wrong result"
OUT_OF_MEMORY = Measurement(failure="out of memory")


def variants_for(workload: Workload, config: str) -> list[str]:
    """The settings that do not merely repeat a sibling, and that take the type."""
    operator, dtype = workload.case.operator, CONFIGS[config].dtype
    own = [it for it in VARIANTS.values() if operator not in it.siblings and dtype in it.dtypes]
    return [*(variant.name for variant in own), "auto"]


def check(operands: Operands, options: Options, variant: str) -> Measurement:
    """Compares every element with the float64 result."""
    try:
        # Reused memory could still hold the right answer where a kernel writes nothing.
        with record() as calls, GuardedOutputs(GUARD_ELEMENTS) as outputs:
            output = call_public_function(operands, options, variant)
        kernels = [call.kernel or "torch" for call in calls]
        outputs.assert_guards_intact(len(kernels) - kernels.count("torch"))
        arithmetic = Arithmetic(tf32=True, stepwise="torch" in kernels)
        error = assert_matches_in_parts(output, operands, options, arithmetic)
    except (AssertionError, EmulatorFault) as mismatch:
        return Measurement(failure=f"{WRONG}: {mismatch}")
    except UnsupportedError as refusal:
        return Measurement(failure=f"refused: {refusal}")
    return Measurement(kernels=kernels, error=round(error, 3))


def measure_cell(workload: Workload, config: str, run: Run) -> Cell:
    limits, options = backend_of(torch.device("cuda")).limits, workload.case.options
    problem = workload.problem(config, limits.has_tensor_cores)
    floor = round(floor_us(problem, run.bandwidth, limits.architecture), 2)
    cell = Cell(run.started, workload.group, workload.name, config, workload.layer, floor, {}, {})
    torch.manual_seed(0)
    try:
        inputs = rotation(workload.operands(config, "cuda"), problem)
    except torch.OutOfMemoryError:
        return replace(cell, variants=dict.fromkeys(variants_for(workload, config), OUT_OF_MEMORY))

    def measure_variant(variant: str) -> Measurement:
        checked = check(inputs[0], options, variant)
        convolve = partial(call_public_function, options=options, variant=variant)
        return checked if checked.failure else _timed(convolve, inputs, checked)

    def eager(operands: Operands) -> Tensor:
        return convolve_with_pytorch(operands, options)

    peers: dict[str, Callable[[Operands], Tensor]] = {"eager": eager}
    if workload.has_steps_to_fuse:
        torch.compiler.reset()
        peers["compile"] = torch.compile(eager, dynamic=False)
    for name, peer in peers.items():
        cell.peers[name] = _if_it_fits(partial(_timed_peer, peer, inputs))
    for variant in variants_for(workload, config):
        cell.variants[variant] = _if_it_fits(partial(measure_variant, variant))
    return cell


def _timed_peer(convolve: Callable[[Operands], Tensor], inputs: Sequence[Operands]) -> Measurement:
    cudnn = torch.backends.cudnn
    earlier, cudnn.benchmark = cudnn.benchmark, True
    try:
        return _timed(convolve, inputs, Measurement())
    except torch._dynamo.exc.TorchDynamoException as error:
        return Measurement(failure=f"torch.compile failed: {type(error).__name__}")
    finally:
        cudnn.benchmark = earlier


def _timed(
    convolve: Callable[[Operands], Tensor], inputs: Sequence[Operands], known: Measurement
) -> Measurement:
    convolve(inputs[0])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    convolve(inputs[0])
    peak = torch.cuda.max_memory_allocated() - before
    us, spread = time_on_device([partial(convolve, operands) for operands in inputs])
    return replace(known, us=round(us, 2), spread=round(spread, 4), peak_bytes=peak)


def _if_it_fits(measure: Callable[[], Measurement]) -> Measurement:
    try:
        return measure()
    except torch.OutOfMemoryError:
        return OUT_OF_MEMORY
    finally:
        torch.cuda.empty_cache()  # a graph's memory is not reused until it is released
