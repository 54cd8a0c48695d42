"""The constants of kernels/patch.cuh: the outputs one thread keeps in registers."""

import math
from typing import NamedTuple

from sepconv.arguments import MAX_AXIS
from sepconv.plan import Constants, paths_taken
from sepconv.problem import Axis, Problem, View
from sepconv.tiling.arithmetic import largest_divisor
from sepconv.tiling.axis import MAX_SHARING_STRIDE, count_patches, shares_inputs, spacing

FEW_TAPS = 9  # up to here memory is the limit, and a small patch is as good as a large one
MANY_TAPS = 25  # from here arithmetic is the limit
MAX_BLOCK_TAPS = 52  # a tap block stays in registers; this admits 7x7 and 1x51
MAX_BLOCK_SPAN = 64  # inputs that the unrolled code may range over on each axis
MAX_VECTOR = 8
MAX_FIXED_PITCH = 2**16


class Patch(NamedTuple):
    rows: int
    cols: int
    lanes: int = 1
    vector: int = MAX_VECTOR  # the most columns that one access may take
    interleaves: bool = True  # with other patches under a dilation; see kernels/axis.cuh
    clips: bool = False  # leaves out the taps over padding, on an axis that it covers
    max_taps: int = MAX_BLOCK_TAPS

    def __str__(self) -> str:
        words = [f"{self.rows}x{self.cols}x{self.lanes}", "clipped" * self.clips]
        words.append(f"in {self.vector}s" * (self.vector < MAX_VECTOR))
        return " ".join(filter(None, words))

    def fitted(self, problem: Problem) -> "Patch":
        """This patch, or a thinner one along an axis with a long stride."""
        assert problem.depthwise is not None
        rows = self.rows if shares_inputs(problem.depthwise.rows) else 1
        cols = self.cols if shares_inputs(problem.depthwise.cols) else 1
        return self._replace(rows=rows, cols=cols)

    def load_vector(self, problem: Problem) -> int:
        assert problem.depthwise is not None
        cols = problem.depthwise.cols
        if self.lanes > 1 or _taps_along(cols, False, self.max_taps) < cols.taps:
            return 1
        aligned = problem.input.vector_along(3, problem.element_bytes)
        return math.gcd(aligned, self.cols * cols.stride, self.vector)

    def store_vector(self, problem: Problem) -> int:
        if self.spacings(problem)[1] > 1:
            return 1
        aligned = problem.output.vector_along(3, problem.element_bytes)
        return math.gcd(aligned, self.cols, self.vector)

    def spaces_cols(self, problem: Problem) -> bool:
        return self.interleaves and self.load_vector(problem) == 1

    def spacings(self, problem: Problem) -> tuple[int, int]:
        assert problem.depthwise is not None
        return (
            spacing(problem.depthwise.rows, self.rows) if self.interleaves else 1,
            spacing(problem.depthwise.cols, self.cols) if self.spaces_cols(problem) else 1,
        )

    def counts(self, problem: Problem, height: int | None = None) -> tuple[int, int]:
        """The patches down and across a plane, or a band of it."""
        row_spacing, col_spacing = self.spacings(problem)
        return (
            count_patches(height or problem.output.shape[2], self.rows, row_spacing),
            count_patches(problem.output.shape[3], self.cols, col_spacing),
        )


# Each row of a wide filter is a pass of its own, so it is width that reuses inputs.
WIDE_FILTER_PATCH = Patch(2, 14, vector=2, clips=True, max_taps=81)


def covers(problem: Problem, rows: int, cols: int) -> bool:
    """Whether a patch of this size holds a whole plane of outputs."""
    return problem.output.shape[2] <= rows and problem.output.shape[3] <= cols


def suits_28_cols(width: int) -> bool:
    """Whether patches of 28 columns leave no more of this width idle than patches of 14."""
    return -width % 28 < 14


def max_lanes(problem: Problem) -> int:
    """How many neighbouring channels one access can read and write."""
    if not problem.channels_last or problem.multiplier != 1:
        return 1
    return problem.input.vector_along(1, problem.element_bytes)


def _taps_along(axis: Axis, is_spaced: bool, budget: int) -> int:
    reach = (MAX_BLOCK_SPAN - 1) // (1 if is_spaced else axis.dilation) + 1
    return largest_divisor(axis.taps, min(budget, reach, MAX_BLOCK_TAPS))


def tap_block(problem: Problem, patch: Patch) -> tuple[int, int]:
    """The rows and columns of taps that are unrolled together. They divide the filter."""
    assert problem.depthwise is not None
    rows, cols, max_taps = problem.depthwise.rows, problem.depthwise.cols, patch.max_taps
    tap_cols = _taps_along(cols, patch.spaces_cols(problem), max_taps)
    # Rows of taps that lie far apart share no input, so unrolling many only lengthens the code.
    if rows.dilation > MAX_SHARING_STRIDE and not patch.interleaves:
        max_taps //= 4
    return _taps_along(rows, patch.interleaves, max_taps // tap_cols), tap_cols


def patch_constants(problem: Problem, patch: Patch) -> Constants:
    assert problem.depthwise is not None
    rows, cols = problem.depthwise.rows, problem.depthwise.cols
    tap_rows, tap_cols = tap_block(problem, patch)
    row_spacing, col_spacing = patch.spacings(problem)
    vector = patch.load_vector(problem)
    above, below = _known_padding(rows, patch.rows, patch.clips and tap_rows == rows.taps)
    left, right = _known_padding(cols, patch.cols, patch.clips and tap_cols == cols.taps)
    return {
        "kPatchRows": patch.rows,
        "kPatchCols": patch.cols,
        "kPatchLanes": patch.lanes,
        "kRowSpacing": row_spacing,
        "kColSpacing": col_spacing,
        "kTapRows": tap_rows,
        "kTapCols": tap_cols,
        "kPaddingAbove": above,
        "kPaddingBelow": below,
        "kPaddingLeft": left,
        "kPaddingRight": right,
        "kColPitch": column_pitch(problem.input),
        "kLoadVector": vector,
        "kLoadLead": -cols.padding[0] % vector,
        "kStoreVector": patch.store_vector(problem),
    }


def column_pitch(view: View) -> int:
    """The column stride where it belongs to the layer and not the image; otherwise 0."""
    col = view.strides[3]
    if view.is_channels_dense and col <= MAX_FIXED_PITCH:
        return col
    return int(view.is_dense_along(3))


def _known_padding(axis: Axis, outputs: int, clips: bool) -> tuple[int, int]:
    """Where a patch's window enters the plane, and where it has surely left it."""
    covers = axis.outputs <= outputs and outputs > 1
    if not (clips and covers and axis.dilation == 1 and any(axis.padding)):
        return 0, MAX_AXIS
    return axis.padding[0], axis.span(outputs) + axis.stride - 1 - axis.padding[1]


def has_tap_blocks(constants: Constants) -> bool:
    block = constants["kTapRows"], constants["kTapCols"]
    return block != (constants["kFilterHeight"], constants["kFilterWidth"])


def patch_paths(constants: Constants) -> frozenset[str]:
    return paths_taken(
        vector_loads=constants["kLoadVector"] != 1,
        vector_stores=constants["kStoreVector"] != 1,
        channel_vectors=constants["kPatchLanes"] != 1,
        tap_blocks=has_tap_blocks(constants),
        spaced_rows=constants["kRowSpacing"] != 1,
        spaced_cols=constants["kColSpacing"] != 1,
        clipped=(constants["kPaddingBelow"], constants["kPaddingRight"]) != (MAX_AXIS, MAX_AXIS),
    )
