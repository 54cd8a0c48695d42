"""Launches of kernels/register_depthwise_direct.cu."""

import math
from typing import NamedTuple

from sepconv.arguments import index_type, pack_call, pack_grid, pack_ints, problem_constants
from sepconv.plan import DeviceLimits, Kernel, Plan, paths_taken
from sepconv.problem import Problem
from sepconv.tiling.arithmetic import ceil_div
from sepconv.tiling.patch import PATCH_PATHS, Patch, patch_constants, patch_paths

KERNEL = Kernel(
    "register_depthwise_direct",
    "register_depthwise_direct.cu",
    "RegisterDepthwiseDirect",
    paths=(*PATCH_PATHS, "channel_vectors"),
    tuned=True,
)


class Tile(NamedTuple):
    patch: Patch
    strip_patches: int = 1  # how many patches a thread walks down
    threads: int = 128
    resident_blocks: int = 4  # caps the registers


def max_lanes(problem: Problem) -> int:
    """How many neighbouring channels one access can read and write."""
    if not problem.channels_last or problem.multiplier != 1:
        return 1
    return problem.input.vector_along(1, problem.element_bytes)


def choose_tile(problem: Problem, device: DeviceLimits) -> Tile:
    if problem.channels_last:
        return Tile(Patch(4, 2, min(2, max_lanes(problem))).fitted(problem), 4)
    return Tile(Patch(4, 2).fitted(problem))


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
        "kThreads": tile.threads,
        "kMinBlocks": tile.resident_blocks,
        "kWalks": problem.channels_last or tile.strip_patches > 1,
    }
    return Plan(
        KERNEL,
        constants,
        blocks=ceil_div(math.prod(strips), tile.threads),
        threads=tile.threads,
        shared_bytes=0,
        arguments=pack_call(problem) + pack_grid(*strips) + pack_ints(strip_rows),
        paths=paths_taken(**patch_paths(problem, constants), channel_vectors=patch.lanes > 1),
    )
