"""The rules by which `auto` picks a variant. Nothing is timed at call time.

The thresholds come from timing each route beside PyTorch on an H100, at batch 1, 8 and 64.
"""

import math

from sepconv.plan import DeviceLimits
from sepconv.problem import Problem
from sepconv.tiling.patch import FEW_TAPS, MANY_TAPS, MAX_BLOCK_TAPS, covers
from sepconv.tiling.tensorcore import is_sequences
from sepconv.variants import register, tensorcore
from sepconv.variants.variant import Preference

BRIEF_MULTIPLY_ADDS = 55_000  # on each multiprocessor
# Neighbouring patches share so little that tiny ones lose nothing, and cuDNN is at the floor here.
STRIDED_NHWC_BRIEF_MULTIPLY_ADDS = 250_000
BANDED_WIDTH = 5  # a narrower filter makes a matrix that is nearly all zeros
BANDED_TAPS = 24  # for each input
ROW_BANDED_TAPS = 20  # a filter of one row takes a single pass
NHWC_BANDED_TAPS = 40  # which must also repay turning pixels into planes and back

NARROW_CHANNELS = 32  # matrix libraries serve such a short sum badly
SHORT_SUM_CHANNELS = 64  # the product kernel sums these without a second trip to memory
MAX_CHANNELS = 256  # past this the product is bound by arithmetic, where cuDNN is far ahead
# Outputs saved from a pass through memory, on each multiprocessor, that repay one summed channel
SAVED_OUTPUTS_PER_CHANNEL = 75
MAX_FUSED_TAPS = 25
BARE_FUSED_CHANNELS = 128  # of the output, when the intermediate is all that fusing saves
# A fused block applies every tap of every channel in turn, so it needs many blocks beside it.
TAPS_PER_PIXEL_IN_FLIGHT = 30
BRIEF_BLOCK_TAPS = 9 * 64  # unless it is over sooner than Python could make a second call


def preference(problem: Problem, device: DeviceLimits) -> Preference | None:
    """None runs a separable call as two stages."""
    if problem.operator == "depthwise":
        if _is_brief(problem, device):
            return Preference("register", "the call is very small", register.brief_plan)
        if _tensor_cores_pay(problem, device):
            return Preference("tensorcore", "the filter is large, or the layout changes")
        return Preference("register", "the fastest depthwise variant for this filter and type")
    if problem.operator == "separable":
        pays = _fusing_pays(problem, device)
        return Preference("fused", "one launch is faster than two") if pays else None
    if reason := _why_pytorch_is_faster(problem, device):
        return Preference("torch", reason)
    return Preference("fused", "the layer is narrow, or has an epilogue to fuse")


def _is_brief(problem: Problem, device: DeviceLimits) -> bool:
    """Whether a depthwise call is too small to hide the latency of the usual patches."""
    assert problem.depthwise is not None
    if problem.depthwise.taps > MAX_BLOCK_TAPS:
        return False
    taps, is_strided = problem.depthwise.taps, problem.depthwise.cols.stride > 1
    most = BRIEF_MULTIPLY_ADDS
    if is_strided and problem.channels_last and 1 < taps <= FEW_TAPS:
        most = STRIDED_NHWC_BRIEF_MULTIPLY_ADDS
    elif is_strided and not problem.channels_last and taps > MANY_TAPS:
        return False  # a tiny patch would make too many scattered loads
    elif taps == 1:
        most //= MANY_TAPS  # the usual patch is soon over too
    return problem.output.elements * taps <= most * device.multiprocessors


def _tensor_cores_pay(problem: Problem, device: DeviceLimits) -> bool:
    assert problem.depthwise is not None
    rows, cols = problem.depthwise.rows, problem.depthwise.cols
    taps_per_input = problem.multiplier * problem.depthwise.taps / (rows.stride * cols.stride)
    if problem.channels_last and not is_sequences(problem):
        pays = taps_per_input >= NHWC_BANDED_TAPS
    elif covers(problem, 7, 7):  # `register` leaves out the padding of a tiny plane
        pays = taps_per_input >= NHWC_BANDED_TAPS
    else:
        pays = taps_per_input >= (ROW_BANDED_TAPS if rows.taps == 1 else BANDED_TAPS)
    # Only this variant reads one layout and writes the other in whole vectors.
    pays = (pays and cols.taps >= BANDED_WIDTH) or problem.changes_layout
    variant = tensorcore.VARIANT
    if not pays or variant.refusal(problem, device):
        return False
    return variant.plan(problem.with_batch(1), device).exceeded_limit(device) is None


def _why_pytorch_is_faster(problem: Problem, device: DeviceLimits) -> str | None:
    channels, out_channels = problem.input.shape[1], problem.output.shape[1]
    passes, vectorised = _passes_saved(problem), _has_vector_stores(problem)
    if passes == 0:
        is_narrow = channels <= NARROW_CHANNELS and vectorised
        return None if is_narrow else "cuDNN is at least as fast on a plain matrix product"
    if not (vectorised or problem.channels_last or (passes > 1 and channels <= NARROW_CHANNELS)):
        return "cuDNN is faster on planes with an odd number of pixels"
    if channels <= SHORT_SUM_CHANNELS:
        return None
    if channels > MAX_CHANNELS or (problem.channels_last and channels > out_channels):
        return "cuDNN is faster on a sum over this many channels"
    if (
        passes * problem.output.elements
        < SAVED_OUTPUTS_PER_CHANNEL * channels * device.multiprocessors
    ):
        return "cuDNN is faster on a long sum with few outputs"
    return None


def _fusing_pays(problem: Problem, device: DeviceLimits) -> bool:
    assert problem.depthwise is not None
    batch, out_channels, *plane = problem.output.shape
    pixels_in_flight = batch * math.prod(plane) / device.multiprocessors
    taps = problem.depthwise.taps
    if taps > MAX_FUSED_TAPS:
        return False
    serial_taps = taps * problem.intermediate.shape[1]
    if serial_taps > max(BRIEF_BLOCK_TAPS, TAPS_PER_PIXEL_IN_FLIGHT * pixels_in_flight):
        return False
    if _passes_saved(problem):
        return out_channels <= MAX_CHANNELS and (
            problem.channels_last or _has_vector_stores(problem)
        )
    if problem.channels_last:
        return max(problem.intermediate.shape[1], out_channels) <= SHORT_SUM_CHANNELS
    return out_channels <= BARE_FUSED_CHANNELS and _has_vector_stores(problem)


def _passes_saved(problem: Problem) -> int:
    """PyTorch goes over the output again for each of the bias, the residual and the activation."""
    assert problem.pointwise is not None
    steps = (problem.pointwise.bias, problem.pointwise.residual, problem.pointwise.activation)
    return sum(step is not None for step in steps)


def _has_vector_stores(problem: Problem) -> bool:
    height, width = problem.output.shape[2:]
    run = width if problem.depthwise else height * width
    return not problem.channels_last and run % 2 == 0
