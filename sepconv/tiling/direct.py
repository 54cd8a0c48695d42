"""Launches of kernels/register_depthwise_direct.cu."""

import math
from typing import NamedTuple

from sepconv.arguments import index_type, pack_call, pack_grid, pack_ints, problem_constants
from sepconv.plan import DeviceLimits, Kernel, Plan, paths_taken
from sepconv.problem import Problem
from sepconv.tiling.arithmetic import ceil_div, even_share
from sepconv.tiling.patch import (
    FEW_TAPS,
    MANY_TAPS,
    PATCH_PATHS,
    SQUARE_SIDE,
    Patch,
    launch_bound,
    patch_constants,
    patch_paths,
    row_patch,
    tall_patch_rows,
)

KERNEL = Kernel(
    "register_depthwise_direct",
    "register_depthwise_direct.cu",
    "RegisterDepthwiseDirect",
    paths=(*PATCH_PATHS, "channel_vectors", "strips"),
    tuned=True,
)


THREADS = 128
# With few taps, 128 registers let a thread issue all its loads at once. Left to itself the compiler
# takes fewer, and loses a tenth of the bandwidth.
RESIDENT_BLOCKS = 4
LONG_STRIP = 4  # patches over which a thread spreads the loading of many taps
BUSY_THREADS = 256  # on each multiprocessor; strips are used only if they leave this many


class Tile(NamedTuple):
    patch: Patch
    strip_patches: int = 1  # how many patches a thread walks down


def max_lanes(problem: Problem) -> int:
    """How many neighbouring channels one access can read and write."""
    if not problem.channels_last or problem.multiplier != 1:
        return 1
    return problem.input.vector_along(1, problem.element_bytes)


def choose_tile(problem: Problem, device: DeviceLimits) -> Tile:
    assert problem.depthwise is not None
    height, width = problem.output.shape[2:]
    if not problem.channels_last:
        # Threads read side by side, so a patch wider than a vector would scatter each load.
        rows, cols, _ = row_patch(problem)
        vector = problem.input.vector_along(3, problem.element_bytes)
        if vector < cols:
            rows, cols = tall_patch_rows(height), vector
        return Tile(Patch(rows, cols).fitted(problem))

    few_taps = problem.depthwise.taps <= FEW_TAPS
    # Two channels fill a 32-bit access in the 16-bit types, but they double the taps in registers.
    lanes = min(2, max_lanes(problem)) if few_taps or problem.element_bytes == 2 else 1
    is_strided = problem.depthwise.rows.stride > 1
    rows, cols = even_share(height, SQUARE_SIDE if is_strided else 7), SQUARE_SIDE // lanes
    if problem.depthwise.cols.dilation > 1:
        cols = 1  # neighbouring columns share no input
    elif height < SQUARE_SIDE or problem.depthwise.cols.taps > FEW_TAPS:
        rows, cols = even_share(height, SQUARE_SIDE // lanes), 2 * SQUARE_SIDE
    patch = Patch(rows, even_share(width, cols), lanes).fitted(problem)
    threads = problem.output.elements // (math.prod(patch) * LONG_STRIP)
    walks = not few_taps and threads >= BUSY_THREADS * device.multiprocessors
    return Tile(patch, LONG_STRIP if walks else 1)


def _is_light(problem: Problem, patch: Patch) -> bool:
    """Whether the taps and the input rows of a patch fit in 128 registers."""
    assert problem.depthwise is not None
    taps, row_inputs = problem.depthwise.taps, problem.depthwise.cols.span(patch.cols)
    return taps <= FEW_TAPS or (taps * patch.lanes <= MANY_TAPS and row_inputs <= 2 * SQUARE_SIDE)


def plan(problem: Problem, tile: Tile) -> Plan:
    assert problem.depthwise is not None
    batch, channels, height, width = problem.output.shape
    patch = tile.patch
    strip_rows = patch.rows * tile.strip_patches
    strips = (
        batch,
        channels // patch.lanes,
        ceil_div(height, strip_rows),
        ceil_div(width, patch.cols),
    )
    constants = problem_constants(problem) | patch_constants(problem, patch)
    constants |= {
        "Index": index_type(math.prod(strips)),
        "kThreads": THREADS,
        "kWalks": problem.depthwise.taps > FEW_TAPS or tile.strip_patches > 1,
        "kMinBlocks": RESIDENT_BLOCKS if _is_light(problem, patch) else launch_bound(problem),
    }
    return Plan(
        KERNEL,
        constants,
        blocks=ceil_div(math.prod(strips), THREADS),
        threads=THREADS,
        shared_bytes=0,
        arguments=pack_call(problem) + pack_grid(*strips) + pack_ints(strip_rows),
        paths=paths_taken(
            **patch_paths(problem, constants),
            channel_vectors=patch.lanes > 1,
            strips=min(height, strip_rows) > patch.rows,
        ),
    )
