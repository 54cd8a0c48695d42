"""The constants of kernels/patch.cuh: the outputs one thread keeps in registers."""

import math
from typing import NamedTuple

from sepconv.plan import Constants
from sepconv.problem import Axis, Problem
from sepconv.tiling.arithmetic import even_share, largest_divisor

FEW_TAPS = 9  # up to here memory is the limit, and a small patch is as good as a large one
MANY_TAPS = 25  # from here arithmetic is the limit
SQUARE_SIDE = 4
MAX_SHARING_STRIDE = 4  # further apart, neighbouring outputs have too few inputs in common
MAX_BLOCK_TAPS = 52  # a tap block stays in registers; this admits 7x7 and 1x51
MAX_BLOCK_SPAN = 64  # inputs that the unrolled code may range over on each axis


class Patch(NamedTuple):
    rows: int
    cols: int
    lanes: int = 1

    def fitted(self, problem: Problem) -> "Patch":
        """This patch, or a thinner one along an axis with a long stride."""
        assert problem.depthwise is not None
        rows = self.rows if problem.depthwise.rows.stride <= MAX_SHARING_STRIDE else 1
        cols = self.cols if problem.depthwise.cols.stride <= MAX_SHARING_STRIDE else 1
        return Patch(rows, cols, self.lanes)


def row_patch(problem: Problem) -> Patch:
    """The patch for an input whose rows are dense."""
    assert problem.depthwise is not None
    depthwise, (height, width) = problem.depthwise, problem.output.shape[2:]
    vector = problem.input.vector_along(3, problem.element_bytes)
    rows = even_share(height, SQUARE_SIDE)
    if vector == 1 and height < SQUARE_SIDE:
        cols = min(width, 7)  # an odd step between threads spreads single loads over the banks
    elif depthwise.cols.stride > 1 and depthwise.taps <= MANY_TAPS:
        cols = 2  # outputs share few inputs, and more threads keep more loads in flight
    elif depthwise.taps <= FEW_TAPS:
        cols = max(SQUARE_SIDE, vector)
    elif depthwise.cols.taps > FEW_TAPS:
        # Each row of a wide filter is a pass of its own, so only width reuses inputs. A patch of
        # two 16-byte vectors would put neighbouring threads on the same banks.
        cols = SQUARE_SIDE if vector == SQUARE_SIDE else 2 * SQUARE_SIDE
    else:
        rows, cols = tall_patch_rows(height), 3 if vector == 1 else min(vector, SQUARE_SIDE)
    return Patch(rows, cols).fitted(problem)


def tall_patch_rows(height: int) -> int:
    """Up to seven rows, or eight where that leaves fewer of them idle."""
    return min(even_share(height, 7), even_share(height, 8), key=lambda rows: -height % rows)


def tap_block(problem: Problem, max_taps: int = MAX_BLOCK_TAPS) -> tuple[int, int]:
    """The rows and columns of taps that are unrolled together. They divide the filter."""
    assert problem.depthwise is not None

    def taps_along(axis: Axis, budget: int) -> int:
        return largest_divisor(axis.taps, min(budget, (MAX_BLOCK_SPAN - 1) // axis.dilation + 1))

    cols = taps_along(problem.depthwise.cols, max_taps)
    # Rows of taps that lie far apart share no input, so unrolling many only lengthens the code.
    if problem.depthwise.rows.dilation > MAX_SHARING_STRIDE:
        max_taps //= 4
    return taps_along(problem.depthwise.rows, max_taps // cols), cols


def launch_bound(problem: Problem) -> int:
    """kMinBlocks for a depthwise kernel. Zero lets the compiler trade registers for occupancy.

    On a filter of several tap blocks it would spill a little to do so, and arithmetic is the limit
    there anyway.
    """
    assert problem.depthwise is not None
    return int(problem.depthwise.taps > MAX_BLOCK_TAPS)


def patch_constants(problem: Problem, patch: Patch, max_taps: int = MAX_BLOCK_TAPS) -> Constants:
    assert problem.depthwise is not None
    cols = problem.depthwise.cols
    tap_rows, tap_cols = tap_block(problem, max_taps)
    vector = 1
    if patch.lanes == 1 and tap_cols == cols.taps:
        aligned = problem.input.vector_along(3, problem.element_bytes)
        vector = math.gcd(aligned, patch.cols * cols.stride)
    return {
        "kPatchRows": patch.rows,
        "kPatchCols": patch.cols,
        "kPatchLanes": patch.lanes,
        "kTapRows": tap_rows,
        "kTapCols": tap_cols,
        "kDenseCols": problem.input.is_dense_along(3),
        "kLoadVector": vector,
        "kLoadLead": -cols.padding[0] % vector,
        "kStoreVector": store_vector(problem, patch),
    }


def store_vector(problem: Problem, patch: Patch) -> int:
    return math.gcd(problem.output.vector_along(3, problem.element_bytes), patch.cols)


def patch_paths(problem: Problem, constants: Constants) -> dict[str, bool]:
    assert problem.depthwise is not None
    filter_size = (problem.depthwise.rows.taps, problem.depthwise.cols.taps)
    return {
        "vector_loads": constants["kLoadVector"] != 1,
        "vector_stores": constants["kStoreVector"] != 1,
        "tap_blocks": (constants["kTapRows"], constants["kTapCols"]) != filter_size,
    }


PATCH_PATHS = ("vector_loads", "vector_stores", "tap_blocks")
