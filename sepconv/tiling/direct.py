"""Launches of kernels/register_depthwise_direct.cu."""

import math
from typing import NamedTuple

from sepconv.arguments import index_type, pack_call, pack_grid, pack_ints, problem_constants
from sepconv.plan import DeviceLimits, Kernel, Plan, paths_taken
from sepconv.problem import Problem
from sepconv.tiling.arithmetic import ceil_div, even_share, resident_blocks
from sepconv.tiling.patch import MAX_PATCH_OUTPUTS, MAX_PATCH_ROWS, patch_registers, row_patch, PATCH_PATHS, Patch, patch_constants, patch_paths

KERNEL = Kernel(
    "register_depthwise_direct",
    "register_depthwise_direct.cu",
    "RegisterDepthwiseDirect",
    paths=(*PATCH_PATHS, "channel_vectors", "strips"),
    tuned=True,
)


THREADS = 128
FEW_TAPS = 9  # up to here, loading the taps costs little beside a patch's inputs
LONG_STRIP = 4  # patches over which a thread spreads the loading of more taps
BUSY_THREADS = 1024  # for each multiprocessor; with fewer, strips are not worth their parallelism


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
    if not problem.channels_last:
        return Tile(row_patch(problem))
    height, width = problem.output.shape[2:]
    few_taps = problem.depthwise.taps <= FEW_TAPS
    # Two channels fill a 32-bit access in the 16-bit types, but they double the taps in registers.
    lanes = min(2, max_lanes(problem)) if few_taps or problem.element_bytes == 2 else 1
    rows = even_share(height, MAX_PATCH_ROWS)
    cols = even_share(width, max(2, MAX_PATCH_OUTPUTS // (lanes * max(rows, 4))))
    patch = Patch(rows, cols, lanes).fitted(problem)
    is_busy = problem.output.elements // (math.prod(patch) * LONG_STRIP) >= (
        BUSY_THREADS * device.multiprocessors
    )
    return Tile(patch, LONG_STRIP if is_busy and not few_taps else 1)


def plan(problem: Problem, tile: Tile) -> Plan:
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
        "kMinBlocks": resident_blocks(THREADS, patch_registers(problem, patch)),
    }
    return Plan(
        KERNEL,
        constants,
        blocks=ceil_div(math.prod(strips), THREADS),
        threads=THREADS,
        shared_bytes=0,
        arguments=pack_call(problem) + pack_grid(*strips) + pack_ints(strip_rows),
        paths=paths_taken(**patch_paths(problem, constants), channel_vectors=patch.lanes > 1, strips=min(height, strip_rows) > patch.rows),
    )
