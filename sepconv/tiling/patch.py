"""The constants of kernels/patch.cuh: the outputs one thread keeps in registers."""

import math
from typing import NamedTuple

from sepconv.plan import Constants
from sepconv.problem import Axis, Problem
from sepconv.tiling.arithmetic import even_share, largest_divisor

MAX_PATCH_ROWS = 8
MAX_PATCH_OUTPUTS = 32  # more sums cost more in occupancy than they save in loads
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
    height, width = problem.output.shape[2:]
    vector = problem.input.vector_along(3, problem.element_bytes)
    if vector > 1:
        cols = vector if problem.depthwise.cols.stride == 1 else min(vector, 4)
    else:  # an odd step between threads keeps their single loads in different banks
        cols = min(width, 3 if height >= 4 else 7)
    rows = even_share(height, min(MAX_PATCH_ROWS, MAX_PATCH_OUTPUTS // cols))
    return Patch(rows, cols).fitted(problem)


def tap_block(problem: Problem, max_taps: int = MAX_BLOCK_TAPS) -> tuple[int, int]:
    """The rows and columns of taps that are unrolled together. They divide the filter."""
    assert problem.depthwise is not None

    def taps_along(axis: Axis, budget: int) -> int:
        return largest_divisor(axis.taps, min(budget, (MAX_BLOCK_SPAN - 1) // axis.dilation + 1))

    cols = taps_along(problem.depthwise.cols, max_taps)
    return taps_along(problem.depthwise.rows, max_taps // cols), cols


def patch_registers(problem: Problem, patch: Patch, max_taps: int = MAX_BLOCK_TAPS) -> int:
    """Roughly what a patch needs: its sums, a block of taps and two input rows."""
    assert problem.depthwise is not None
    tap_rows, tap_cols = tap_block(problem, max_taps)
    line = min(problem.depthwise.cols.span(patch.cols, tap_cols), patch.cols * tap_cols)
    return patch.lanes * (patch.rows * patch.cols + tap_rows * tap_cols + 2 * line)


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
