"""Launches of kernels/register_depthwise_direct.cu."""

import math
from collections.abc import Iterator

from sepconv.arguments import index_type, pack_call, pack_grid, problem_constants
from sepconv.plan import Kernel, Plan
from sepconv.problem import Problem
from sepconv.tiling.arithmetic import ceil_div
from sepconv.tiling.axis import fit_length, is_dilated
from sepconv.tiling.patch import (
    FEW_TAPS,
    MAX_BLOCK_TAPS,
    Patch,
    max_lanes,
    patch_constants,
    patch_paths,
)

KERNEL = Kernel(
    "register_depthwise_direct",
    "register_depthwise_direct.cu",
    "RegisterDepthwiseDirect",
    paths=(
        *("vector_loads", "vector_stores", "channel_vectors", "tap_blocks"),
        *("spaced_rows", "spaced_cols", "clipped"),
    ),
    tuned=True,
)
THREADS = 128
# With few taps, 128 registers let a thread issue all its loads at once. Left to itself the compiler
# takes fewer, and loses a tenth of the bandwidth.
RESIDENT_BLOCKS = 4
ROW_VECTOR = 4
WIDE_PIXEL_BYTES = 64  # below this a warp spans several patches, and wide ones scatter its loads


def choose_patch(problem: Problem) -> Patch:
    assert problem.depthwise is not None
    rows, cols = problem.depthwise.rows, problem.depthwise.cols
    if not problem.channels_last:
        # Threads read side by side, so a patch wider than a vector would scatter each load.
        patch = Patch(1 if rows.taps == 1 else 4, ROW_VECTOR, vector=ROW_VECTOR).fitted(problem)
        is_aligned = patch.load_vector(problem) == patch.store_vector(problem) == ROW_VECTOR
        return patch if is_aligned else patch._replace(cols=min(patch.cols, 2), vector=1)

    if problem.changes_layout:  # each thread reads whole sectors of its own row
        return Patch(1, 8).fitted(problem)

    # Two channels fill a 32-bit access in the 16-bit types, but they double the taps in registers.
    lanes = min(2, max_lanes(problem)) if problem.depthwise.taps <= FEW_TAPS else 1
    is_wide = lanes > 1 and problem.output.shape[1] * problem.element_bytes >= WIDE_PIXEL_BYTES
    if rows.taps == 1:
        shape = 1, 8
    elif is_dilated(rows) or is_dilated(cols):
        shape = fit_length(rows, (4,)), 3
    elif problem.depthwise.is_strided:
        shape = 4, 2
    else:
        shape = (4, 4) if is_wide and fit_length(rows, (7, 4)) == 4 else (7, 2)
    return Patch(*shape, lanes, vector=1, clips=True).fitted(problem)


def candidates(problem: Problem) -> Iterator[Plan]:
    lanes = min(2, max_lanes(problem))
    for rows, cols in ((2, 2), (4, 1), (4, 2), (4, 4), (7, 2), (3, 6), (8, 4 // lanes), (1, 8)):
        yield plan(problem, Patch(rows, cols, lanes).fitted(problem))


def plan(problem: Problem, patch: Patch) -> Plan:
    assert problem.depthwise is not None
    batch, channels = problem.output.shape[:2]
    patches = (batch, channels // patch.lanes, *patch.counts(problem))
    taps = problem.depthwise.taps
    constants = problem_constants(problem) | patch_constants(problem, patch)
    constants |= {
        "Index": index_type(math.prod(patches)),
        "kThreads": THREADS,
        "kOutputColPitch": problem.output.strides[3],
        # Zero lets the compiler trade registers for occupancy; on a large filter it would spill.
        "kMinBlocks": RESIDENT_BLOCKS if taps <= FEW_TAPS else int(taps > MAX_BLOCK_TAPS),
    }
    return Plan(
        KERNEL,
        constants,
        blocks=ceil_div(math.prod(patches), THREADS),
        threads=THREADS,
        shared_bytes=0,
        arguments=pack_call(problem) + pack_grid(*patches),
        paths=patch_paths(constants),
        tile=f"patch {patch}",
    )
