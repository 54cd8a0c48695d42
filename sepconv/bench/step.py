"""Checks and times a depthwise layer's training step: `auto`, and eager PyTorch beside it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from sepconv import backward
from sepconv.bench.floor import step_floor_us
from sepconv.bench.measure import blank_cell, if_it_fits, timed, timed_peer, verdict
from sepconv.bench.results import OUT_OF_MEMORY, Cell, Measurement, Run
from sepconv.bench.timing import rotation
from sepconv.bench.workloads import SEED, Workload, WorkloadError
from sepconv.plan import DeviceLimits, Plan
from sepconv.problem import Problem
from sepconv.recording import record
from sepconv.reference import convolve_with_pytorch
from sepconv.request import Operands, Options
from sepconv.variants import plans_for_any_batch
from sepconv.verify.cases import call_public_function, map_operands
from sepconv.verify.gradients import guarded_backward, libraries_off
from sepconv.verify.oracle import assert_matches, without_error
from sepconv.verify.storage import GUARD_ELEMENTS

_PART_ELEMENTS = 2**27  # of a float64 tensor in the check

_Convolve = Callable[[Operands, Options], Tensor]
_with_auto = partial(call_public_function, variant="auto")


def step_workloads(workloads: Sequence[Workload]) -> list[Workload]:
    """The depthwise ones, without their activations: in training, those are PyTorch's."""
    chosen = [it for it in workloads if it.case.operator == "depthwise"]
    if not chosen:
        raise WorkloadError("--step times depthwise workloads, and none of these is one")
    return [
        replace(it, case=replace(it.case, options=Options(*it.case.options[:3]))) for it in chosen
    ]


def step_plans(workload: Workload, config: str, limits: DeviceLimits) -> list[Plan]:
    problem = workload.problem(config, limits.has_tensor_cores)
    return [*plans_for_any_batch(problem, limits), *backward.plans_of("auto", problem, limits)]


def measure_step(workload: Workload, config: str, run: Run) -> Cell:
    cell, problem = blank_cell(workload, config, run, step_floor_us)
    torch.manual_seed(SEED)
    try:
        checked = check_step(workload, config, "cuda")
        inputs = rotation(workload.operands(config, "cuda"), problem)
        grads = [_like_output(problem, "cuda").normal_() for _ in inputs]
    except torch.OutOfMemoryError:
        return replace(cell, variants={"auto": OUT_OF_MEMORY})

    def steps(convolve: _Convolve) -> list[Callable[[], object]]:
        pairs = zip(inputs, grads, strict=True)
        return [partial(step, convolve, it, workload.case.options, grad) for it, grad in pairs]

    cell.peers["eager"] = if_it_fits(partial(timed_peer, steps(convolve_with_pytorch)))
    cell.variants["auto"] = if_it_fits(partial(timed, steps(_with_auto), checked))
    return cell


def step(
    convolve: _Convolve, operands: Operands, options: Options, grad: Tensor
) -> tuple[Tensor, ...]:
    """The output, and the gradient of each operand."""
    # New leaves belong to the current stream. One from before a capture would tie it to another.
    operands, leaves = _as_leaves(operands)
    output = convolve(operands, options)
    # Autograd's own thread may drop a tensor late, which the next step's peak memory would miss.
    with torch.autograd.set_multithreading_enabled(False):
        return output.detach(), *torch.autograd.grad(output, list(leaves.values()), grad)


def check_step(workload: Workload, config: str, device: str) -> Measurement:
    """Every element must equal the rounded float64 result, on data of -1, 0 and 1.

    For a sum of millions of arbitrary numbers, an error bound would be too wide to mean anything.
    """
    options = workload.case.options
    operands = map_operands(lambda it: it.random_(-1, 2), workload.operands(config, device))
    grad = _like_output(workload.problem(config), device).random_(-1, 2)

    def compare() -> Measurement:
        attached, leaves = _as_leaves(operands)
        with record() as calls:
            output = _with_auto(attached, options)
            gradients, _ = guarded_backward(output, leaves, grad, GUARD_ELEMENTS)
        _assert_exact({"output": output.detach(), **gradients}, operands, options, grad)
        return Measurement(kernels=[call.kernel or "torch" for call in calls], error=0.0)

    with libraries_off():
        return verdict(compare)


def _assert_exact(
    actual: dict[str, Tensor], operands: Operands, options: Options, grad: Tensor
) -> None:
    """A few images at a time, since the float64 form of a whole call may not fit."""
    images = max(1, _PART_ELEMENTS // max(grad[0].numel(), operands.input[0].numel()))
    totals: dict[str, Tensor] = {}
    for first in range(0, len(grad), images):
        part = slice(first, first + images)
        wide = map_operands(Tensor.double, operands._replace(input=operands.input[part]))
        found = step(convolve_with_pytorch, wide, options, grad[part].double())
        for name, values in zip(actual, found, strict=True):
            if name in ("output", "input"):
                _assert_equal(name, actual[name][part], values)
            else:
                totals[name] = values + totals.get(name, 0)
    for name, total in totals.items():
        _assert_equal(name, actual[name], total)


def _assert_equal(name: str, actual: Tensor, values: Tensor) -> None:
    expected = values.to(actual.dtype)
    if not torch.equal(actual, expected):  # which is far quicker than finding the element
        what = "the output" if name == "output" else f"the gradient of {name}"
        assert_matches(actual, without_error(expected), what)


def _as_leaves(operands: Operands) -> tuple[Operands, dict[str, Tensor]]:
    leaves = map_operands(lambda it: it.detach().requires_grad_(), operands)
    return leaves, {name: it for name, it in leaves._asdict().items() if it is not None}


def _like_output(problem: Problem, device: str) -> Tensor:
    output = problem.output
    return torch.empty_strided(output.shape, output.strides, dtype=problem.dtype, device=device)
