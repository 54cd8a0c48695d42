"""The rules by which `auto` picks a variant. Nothing is timed at call time.

The thresholds and estimates come from timing each route beside PyTorch on an H100 or H200.
Pointwise and separable calls are judged on their typical call, which stands for a range of batches.
"""

from dataclasses import replace

from sepconv import matrix_product
from sepconv.plan import DeviceLimits
from sepconv.problem import Problem
from sepconv.tiling.box_tiling import is_sequences
from sepconv.tiling.patch import FEW_TAPS, MANY_TAPS, MAX_BLOCK_TAPS, covers
from sepconv.tiling.products import choice
from sepconv.tiling.products.typical import typical
from sepconv.tiling.tensorcore import WHOLE_ROW_COLS
from sepconv.variants import fused, register, tensorcore
from sepconv.variants.rivals import depthwise_us, pytorch_us
from sepconv.variants.variant import Preference

BRIEF_MULTIPLY_ADDS = 55_000  # on each multiprocessor
# Neighbouring patches share so little that tiny ones lose nothing, and cuDNN is at the floor here.
STRIDED_NHWC_BRIEF_MULTIPLY_ADDS = 250_000
BANDED_WIDTH = 5  # a narrower filter makes a matrix that is nearly all zeros
BANDED_TAPS = 21  # for each input
CUT_ROW_BANDED_TAPS = 24  # which must also repay cutting long rows into boxes
NHWC_BANDED_TAPS = 40  # which must also repay turning pixels into planes and back
PYTORCH_MARGIN = 0.95  # both estimates err, and a tie is safer with PyTorch
# From here on cuDNN reaches 97% of the memory floor or more, and our product 94 to 96%.
CUDNN_FLOOR_CHANNELS, CUDNN_FLOOR_BYTES = 64, 2**31
CUDNN_PEAK_CHANNELS = 512  # from here on the tensor cores limit both, and ours at best ties


def preference(problem: Problem, device: DeviceLimits) -> Preference | None:
    """None runs a separable call as two stages."""
    if problem.operator == "depthwise":
        if _is_brief(problem, device):
            return Preference("register", "the call is very small", register.brief_plan)
        if _tensor_cores_pay(problem, device):
            return Preference("tensorcore", "the filter is large, or the layout changes")
        return Preference("register", "the fastest depthwise variant for this filter and type")
    if problem.operator == "pointwise":
        return _pointwise_preference(problem, device)
    if _fusing_pays(problem, device):
        return Preference("fused", "one launch is expected to be faster", fused.plan_for_batch)
    return None


def _fusing_pays(problem: Problem, device: DeviceLimits) -> bool:
    if fused.VARIANT.refusal(problem, device):
        return False
    like = typical(problem)
    first, second = like.stages()
    theirs = pytorch_us(second, device, matrix_product.applies(second))
    two_stages = depthwise_us(first, device) + min(choice.microseconds(second, device), theirs)
    return choice.microseconds(like, device) <= two_stages


def _pointwise_preference(problem: Problem, device: DeviceLimits) -> Preference:
    if refusal := fused.VARIANT.refusal(problem, device):
        return Preference("torch", f"fused cannot run this call: {refusal}")
    if _is_cudnns_best_case(problem):
        return Preference("torch", "PyTorch is expected to be faster on a bare product this large")
    like = typical(problem)
    with_residual = replace(like, pointwise=problem.pointwise)
    theirs = pytorch_us(with_residual, device, matrix_product.applies(problem))
    if choice.microseconds(like, device) > PYTORCH_MARGIN * theirs:
        return Preference("torch", "PyTorch is expected to be faster on this matrix product")
    return Preference("fused", "it is expected to be faster than PyTorch", fused.plan_for_batch)


def _is_cudnns_best_case(problem: Problem) -> bool:
    """Whether it is an NHWC product with nothing to fuse, too large for our estimates to judge."""
    pointwise, input = problem.pointwise, problem.input
    assert pointwise is not None
    is_long = input.shape[1] >= CUDNN_FLOOR_CHANNELS and problem.bytes_moved >= CUDNN_FLOOR_BYTES
    is_wide = min(input.shape[1], problem.output.shape[1]) >= CUDNN_PEAK_CHANNELS
    return (
        not (pointwise.bias or pointwise.residual or pointwise.activation)
        and (pointwise.tf32 or problem.element_bytes == 2)
        and input.has_whole_vectors(1, problem.element_bytes)
        and (is_long or is_wide)
    )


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
    is_tiny = covers(problem, 7, 7)  # `register` leaves out the padding of such a plane
    if is_tiny or (problem.channels_last and not is_sequences(problem)):
        pays = taps_per_input >= NHWC_BANDED_TAPS
    else:
        is_cut = rows.taps > 1 and cols.outputs > WHOLE_ROW_COLS
        pays = taps_per_input >= (CUT_ROW_BANDED_TAPS if is_cut else BANDED_TAPS)
    # Only this variant reads one layout and writes the other in whole vectors.
    pays = (pays and cols.taps >= BANDED_WIDTH) or problem.changes_layout
    variant = tensorcore.VARIANT
    if not pays or variant.refusal(problem, device):
        return False
    return variant.plan(problem.with_batch(1), device).exceeded_limit(device) is None
