"""The constants of kernels/gradient_patch.cuh: the inputs whose gradients one thread computes."""

import math
from typing import NamedTuple

from sepconv.arguments import MAX_AXIS, filter_constants, geometry_constants
from sepconv.plan import Constants, DeviceLimits, paths_taken
from sepconv.problem import Axis, View
from sepconv.tiling.arithmetic import ceil_div, even_share, round_up
from sepconv.tiling.axis import MAX_SHARING_DILATION, count_patches
from sepconv.tiling.gradients.problem import INPUT_GRADIENT, PARTIAL_SUMS, Backward
from sepconv.tiling.patch import (
    MAX_BLOCK_SPAN,
    MAX_BLOCK_TAPS,
    MAX_VECTOR,
    column_pitch,
    suits_28_cols,
)

THREADS = 128
OTHER_GPU_REGISTERS = 40  # their compilers need more for the same patch
MAX_STRIDE = 8  # a patch holds a stride of inputs on each axis at least
MAX_UNROLLED_TAPS = 169  # an input gradient takes the whole filter at once; more build for seconds
PATHS = (
    *("both_gradients", "input_gradient", "filter_gradient", "bias", "strided", "multiplier"),
    *("tap_blocks", "spaced", "clipped", "vector_loads", "several_splits"),
)


class GradientPatch(NamedTuple):
    rows: int  # in strides
    cols: int
    lanes: int = 1
    vector: int = MAX_VECTOR  # the most columns that one access may take
    max_taps: int = MAX_BLOCK_TAPS

    def __str__(self) -> str:
        return "{}x{}x{} in {}s, {} taps".format(*self)


def patch_of(backward: Backward, rows: int, cols: int, **others: int) -> GradientPatch:
    """The patch of about this many inputs."""
    stage = backward.depthwise
    strides = max(1, rows // stage.rows.stride), max(1, cols // stage.cols.stride)
    return GradientPatch(*strides, **others)


def wide_filter_patch(backward: Backward, may_be_wide: bool) -> GradientPatch | None:
    """Few rows of such a filter fit the registers, so it is width that reuses the window."""
    cols = backward.depthwise.cols
    if cols.taps <= 7 or backward.depthwise.rows.taps == 1 or backward.wanted.input:
        return None
    if cols.taps <= 15:
        return patch_of(backward, 2, 14, vector=2, max_taps=45)
    is_wide = may_be_wide and suits_28_cols(cols.size)
    if is_wide or not backward.channels_last:
        return patch_of(backward, 1, 28 if is_wide else 14, vector=4, max_taps=32)
    return patch_of(backward, 2, 14, max_taps=32)


class Cover(NamedTuple):
    """How patches cover the height or the width."""

    axis: Axis
    strides: int  # in one patch
    spacing: int
    taps: int  # in one block
    size: int  # with a bias, patches must also share out all the outputs

    @property
    def inputs(self) -> int:
        return self.strides * self.axis.stride

    @property
    def blocks(self) -> int:
        return ceil_div(self.axis.taps, self.taps)

    @property
    def lead(self) -> int:
        """Where the first patch's window starts among the outputs."""
        whole, phase = divmod(self.axis.padding[0], self.axis.stride)
        return whole - max(0, (self.taps - 1) * self.axis.dilation - phase) // self.axis.stride

    def patches(self, size: int | None = None) -> int:
        return count_patches(size or self.size, self.inputs, self.spacing)

    def known_padding(self) -> tuple[int, int]:
        """Where a window enters the plane, and where it has surely left it, if one covers it."""
        axis = self.axis
        if self.size > self.inputs or self.blocks > 1 or axis.dilation > 1:
            return 0, MAX_AXIS
        most = (self.inputs + sum(axis.padding) - axis.taps) // axis.stride + 1
        return max(0, -self.lead), most - self.lead


class Covering(NamedTuple):
    """How patches of one shape cover a problem's planes."""

    rows: Cover
    cols: Cover
    lanes: int
    vector: int
    load_vector: int  # of the output's gradient

    @property
    def tap_blocks(self) -> int:
        return self.rows.blocks * self.cols.blocks

    def vector_of(self, view: View, backward: Backward) -> int:
        """The columns in one access to the input or to its gradient."""
        return math.gcd(self.vector, view.vector_along(3, backward.forward.element_bytes))

    def sum_bytes(self, backward: Backward, threads: int) -> int:
        """The shared memory in which a block adds up its threads' sums."""
        sums = (self.rows.taps * self.cols.taps + backward.wanted.bias) * self.lanes
        return 4 * sums * (threads + 1) * backward.wanted.weight


def applies(backward: Backward) -> bool:
    def suits(axis: Axis) -> bool:
        is_compact = axis.stride == 1 or axis.span() <= MAX_BLOCK_SPAN
        return is_compact and axis.stride <= MAX_STRIDE and axis.dilation <= MAX_SHARING_DILATION

    stage = backward.depthwise
    is_short = stage.taps <= MAX_UNROLLED_TAPS and stage.cols.taps <= MAX_BLOCK_SPAN
    return (is_short or not backward.wanted.input) and suits(stage.rows) and suits(stage.cols)


def max_lanes(backward: Backward) -> int:
    """How many neighbouring channels one access can take."""
    forward = backward.forward
    if not backward.channels_last or forward.multiplier > 1:
        return 1
    return min(it.vector_along(1, forward.element_bytes) for it in (forward.input, forward.output))


def apply_patch(backward: Backward, patch: GradientPatch) -> Covering:
    rows, cols, forward = backward.depthwise.rows, backward.depthwise.cols, backward.forward
    most = backward.depthwise.taps if backward.wanted.input else patch.max_taps
    tap_cols = _block_taps(cols, most // _least_block(rows))
    tap_rows = _block_taps(rows, most // tap_cols)
    aligned = forward.output.vector_along(3, forward.element_bytes)
    takes_vectors = patch.lanes == 1 and tap_cols == cols.taps and cols.span() <= MAX_BLOCK_SPAN
    vector = math.gcd(aligned, patch.cols, patch.vector) if takes_vectors else 1

    def cover(axis: Axis, strides: int, taps: int, is_dense: bool) -> Cover:
        interleaves = axis.stride == 1 and min(strides, axis.taps) > 1 and not is_dense
        size = max(axis.size, ((axis.outputs - 1) * axis.stride + 1) * backward.wanted.bias)
        return Cover(axis, strides, axis.dilation if interleaves else 1, taps, size)

    across = cover(cols, patch.cols, tap_cols, vector > 1)
    is_packed = patch.lanes == 1 and across.spacing == 1
    input_vector = math.gcd(across.inputs, patch.vector) if is_packed else 1
    return Covering(
        cover(rows, patch.rows, tap_rows, False), across, patch.lanes, input_vector, vector
    )


def count_resident(backward: Backward, device: DeviceLimits, covering: Covering, spare: int) -> int:
    """The most blocks of THREADS whose share of the registers holds a patch and `spare` more.

    The factors are fitted to the builds that did not spill. A stride keeps fewer values live.
    """
    wanted, rows, cols = backward.wanted, covering.rows, covering.cols
    stride = math.sqrt(rows.axis.stride * cols.axis.stride)
    held = rows.taps * cols.taps * (1.25 * wanted.weight + 1.5 * wanted.input / stride)
    held += rows.inputs * cols.inputs * (wanted.weight + wanted.input / 2) / stride**0.5
    needed = held * covering.lanes + spare + (0 if device.is_hopper else OTHER_GPU_REGISTERS)
    return 4 if needed <= 128 else 3 if needed <= 168 else 2


def _least_block(axis: Axis) -> int:
    """Every block of taps must meet the stride in the same phase."""
    return min(axis.taps, axis.stride // math.gcd(axis.stride, axis.dilation))


def _block_taps(axis: Axis, most: int) -> int:
    return min(axis.taps, round_up(even_share(axis.taps, most), _least_block(axis)))


def patch_constants(backward: Backward, covering: Covering) -> Constants:
    forward, wanted, rows, cols = backward.forward, backward.wanted, covering.rows, covering.cols
    (above, below), (left, right) = rows.known_padding(), cols.known_padding()
    return (geometry_constants(forward) | filter_constants(forward)) | {
        "kInputGradient": wanted.input,
        "kFilterGradient": wanted.weight,
        "kBiasGradient": wanted.bias,
        "kMultiplier": forward.multiplier,
        "kPatchRows": rows.inputs,
        "kPatchCols": cols.inputs,
        "kPatchLanes": covering.lanes,
        "kRowSpacing": rows.spacing,
        "kColSpacing": cols.spacing,
        "kRowPhase": rows.axis.padding[0] % rows.axis.stride,
        "kColPhase": cols.axis.padding[0] % cols.axis.stride,
        "kTapRows": rows.taps,
        "kTapCols": cols.taps,
        "kPaddingAbove": above,
        "kPaddingBelow": below,
        "kPaddingLeft": left,
        "kPaddingRight": right,
        "kColPitch": column_pitch(forward.input),
        "kInputVector": covering.vector_of(forward.input, backward),
        "kLoadVector": covering.load_vector,
        "kLoadLead": cols.lead % covering.load_vector,
        "kStoreVector": covering.vector_of(backward.input_gradient, backward),
    }


def written(backward: Backward) -> tuple[int, ...]:
    return (PARTIAL_SUMS,) * backward.wanted.weight + (INPUT_GRADIENT,) * backward.wanted.input


def patch_paths(backward: Backward, covering: Covering, splits: int) -> frozenset[str]:
    wanted, covers = backward.wanted, (covering.rows, covering.cols)
    return paths_taken(
        both_gradients=wanted.input and wanted.weight,
        input_gradient=not wanted.weight,
        filter_gradient=not wanted.input,
        bias=wanted.bias,
        strided=any(it.axis.stride > 1 for it in covers),
        multiplier=backward.forward.multiplier > 1,
        tap_blocks=covering.tap_blocks > 1,
        spaced=any(it.spacing > 1 for it in covers),
        clipped=any(it.known_padding()[0] > 0 for it in covers),
        vector_loads=covering.load_vector > 1,
        several_splits=splits > 1,
    )
