"""Which launches make a depthwise layer's gradients."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from sepconv.errors import UnsupportedError
from sepconv.layout import dense_strides
from sepconv.plan import DeviceLimits, Plan
from sepconv.problem import Problem, View
from sepconv.tiling.gradients import direct, flat, patch, ring, simple, tensorcore
from sepconv.tiling.gradients.problem import Backward, Wanted, is_pixel_major
from sepconv.tiling.gradients.splits import Split
from sepconv.tiling.patch import MANY_TAPS
from sepconv.tiling.products.typical import LARGE_BATCH
from sepconv.variants import LARGE_TENSOR, VARIANTS, choose, plans_for_any_batch
from sepconv.variants.auto import BANDED_WIDTH

KERNELS = (
    flat.KERNEL,
    ring.KERNEL,
    direct.KERNEL,
    tensorcore.KERNEL,
    simple.FILTER_SUM,
    simple.NAIVE_INPUT,
    simple.NAIVE_FILTER,
)
# Up to here the taps and their sums fit the registers beside a patch: in 16 bits, which have the
# tensor cores for larger filters, and in float32.
HALF_TOGETHER_TAPS, FLOAT_TOGETHER_TAPS = 25, 31
STRIDED_TOGETHER_TAPS = 49
# These have a depthwise kernel of their own, which also makes the input gradient where it can.
_APART = ("naive", "tiled", "tensorcore")


class Step(NamedTuple):
    variant: str
    plan: Plan
    reason: str
    splits: int = 0  # of the partial sums that it writes
    flipped: Problem | None = None  # the forward call that it is


def steps_of(variant: str, backward: Backward, device: DeviceLimits) -> list[Step]:
    """The filter's come first, so that their partial sums are freed before the largest result."""
    wanted = backward.wanted
    if steps := _steps_for_both(variant, backward, device):
        return steps
    steps = []
    if wanted.weight or wanted.bias:
        steps += _filter_steps(variant, backward.of_filter(), device)
    if wanted.input:
        steps += _input_steps(variant, backward.of_input(), device)
    return steps


def builds_of(
    variant: str, backward: Backward, steps: list[Step], device: DeviceLimits
) -> list[Plan]:
    """The plans of its steps, and those that may be needed when the batch changes."""
    if ring.applies(backward, device):  # which leaves a small call to the other kernels
        most = max(1, LARGE_TENSOR // backward.forward.input.with_batch(1).elements)
        for batch in (1, most):
            steps = [*steps, *steps_of(variant, backward.with_batch(batch), device)]
    plans = [step.plan for step in steps]
    for step in steps:
        if step.flipped and variant == "auto":
            plans += plans_for_any_batch(step.flipped, device)
    return plans


def plans_of(variant: str, problem: Problem, device: DeviceLimits) -> list[Plan]:
    """What the backward pass of a depthwise call builds, if it wants every gradient."""
    assert problem.depthwise is not None
    wanted = Wanted(input=True, weight=True, bias=problem.depthwise.bias is not None)
    backward = backward_of(problem, problem.output, wanted)
    return builds_of(variant, backward, steps_of(variant, backward, device), device)


def backward_of(problem: Problem, gradient: View, wanted: Wanted) -> Backward:
    """An output gradient that is not laid out like the input is replaced by a dense one."""
    assert problem.depthwise is not None
    if is_pixel_major(problem.input):
        is_usable, channels_last = gradient.is_dense_along(1), True
    else:
        is_usable, channels_last = gradient.with_batch(1).is_dense_nchw, False
    if not is_usable:
        gradient = View(gradient.shape, dense_strides(gradient.shape, channels_last))
    bare = replace(problem.depthwise, bias=None, activation=None)
    return Backward(replace(problem, depthwise=bare, given_output=gradient), wanted)


def _steps_for_both(variant: str, backward: Backward, device: DeviceLimits) -> list[Step]:
    """Empty unless one launch is to make the input's gradient and the filter's."""
    reason = "input and filter gradients"
    if not (backward.wanted.input and backward.wanted.weight) or variant in _APART:
        return []
    if ring.applies(backward, device):
        split = ring.plan(backward, device, ring.choose_tile(backward))
        if split and ring.fills(split, device):
            return _summed("register", split, backward, device, reason)
    return _with_patches(variant, backward, device, reason) if _pays_together(backward) else []


def _pays_together(backward: Backward) -> bool:
    """Whether one launch for both gradients is faster than one for each."""
    most = HALF_TOGETHER_TAPS if backward.forward.element_bytes == 2 else FLOAT_TOGETHER_TAPS
    if backward.depthwise.is_strided:
        most = STRIDED_TOGETHER_TAPS
    return backward.depthwise.taps <= most and backward.forward.multiplier == 1


def _takes_tensor_cores(variant: str, backward: Backward, device: DeviceLimits) -> bool:
    stage = backward.depthwise
    pays = stage.taps > MANY_TAPS and stage.cols.taps >= BANDED_WIDTH and not stage.is_strided
    if VARIANTS["tensorcore"].refusal(backward.forward, device):
        return False
    return variant == "tensorcore" or (variant == "auto" and pays and _is_frugal(backward, device))


def _is_frugal(backward: Backward, device: DeviceLimits) -> bool:
    """Whether the tensor cores' partial sums take less than the input, whatever the batch."""
    large = backward.with_batch(LARGE_BATCH)
    split = tensorcore.plan(large, device, tensorcore.choose_tile(large))
    input_bytes = large.forward.input.elements * large.forward.element_bytes
    return split is not None and 4 * split.splits * large.filter_sums <= input_bytes


def _filter_steps(variant: str, backward: Backward, device: DeviceLimits) -> list[Step]:
    reason = "filter gradients"
    steps = []
    if backward.wanted.weight and _takes_tensor_cores(variant, backward, device):
        split = tensorcore.plan(backward, device, tensorcore.choose_tile(backward))
        steps = _summed("tensorcore", split, backward, device, reason)
    if backward.wanted.weight and not steps:
        steps = _with_patches(variant, backward, device, reason)
    return steps or [Step("naive", simple.plan_filter(backward), reason)]


def _input_steps(variant: str, backward: Backward, device: DeviceLimits) -> list[Step]:
    reason = "input gradient"
    if variant != "naive" and (flipped := backward.as_forward()):
        with suppress(UnsupportedError):
            choice = choose(variant, flipped, device)
            if choice and choice.plan:
                return [Step(choice.variant, choice.plan, reason, flipped=flipped)]
    steps = _with_patches(variant, backward, device, reason)
    return steps or [Step("naive", simple.plan_input(backward), reason)]


def _with_patches(
    variant: str, backward: Backward, device: DeviceLimits, reason: str
) -> list[Step]:
    """Empty if the call is beyond the register kernels."""
    split = None if variant == "naive" else _plan_patches(backward, device)
    return _summed("register", split, backward, device, reason)


def _summed(
    variant: str, split: Split | None, backward: Backward, device: DeviceLimits, reason: str
) -> list[Step]:
    """A launch, and the one that adds up its partial sums."""
    if split is None or split.plan.exceeded_limit(device):
        return []
    steps = [Step(variant, split.plan, reason, split.splits)]
    if backward.wanted.weight:
        total = simple.plan_filter(backward, split.splits)
        steps.append(Step("register", total, "the sum of the filter's partial gradients"))
    return steps


def _plan_patches(backward: Backward, device: DeviceLimits) -> Split | None:
    if not patch.applies(backward):
        return None
    if flat.applies(backward) and (
        split := flat.plan(backward, device, flat.choose_tile(backward, device))
    ):
        return split
    if direct.applies(backward):
        return direct.plan(backward, device, direct.choose_tile(backward, device))
    return None
