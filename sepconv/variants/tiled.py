"""Tiles staged in shared memory."""

from sepconv.arguments import index_type, pack_call, pack_divisor, pack_grid, problem_constants
from sepconv.plan import DeviceLimits, Kernel, Plan, paths_taken
from sepconv.problem import Problem
from sepconv.tiling import tiled
from sepconv.tiling.arithmetic import ceil_div
from sepconv.variants.variant import Variant

POINTWISE = Kernel(
    "tiled_pointwise",
    "tiled_pointwise.cu",
    "TiledPointwise",
    paths=("several_tiles", "several_chunks", "channels_last"),
    tuned=True,
)
THREADS = 256
SIDE = 32  # of the pointwise squares: one warp reads one row


def plan(problem: Problem, device: DeviceLimits) -> Plan:
    if problem.depthwise:
        return tiled.plan(problem, tiled.choose_tile(problem))
    return _plan_pointwise(problem)


def candidates(problem: Problem, device: DeviceLimits) -> list[Plan]:
    tiles = tiled.candidate_tiles(problem) if problem.depthwise else []
    return [tiled.plan(problem, tile) for tile in tiles]


def _plan_pointwise(problem: Problem) -> Plan:
    batch, channels, height, width = problem.output.shape
    pixels = batch * height * width
    pixel_tiles, channel_tiles = ceil_div(pixels, SIDE), ceil_div(channels, SIDE)
    tiling = pack_grid(batch, 1, height, width) + pack_divisor(channel_tiles)
    return Plan(
        POINTWISE,
        problem_constants(problem)
        | {"Index": index_type(pixels), "kThreads": THREADS, "kSide": SIDE},
        blocks=pixel_tiles * channel_tiles,
        threads=THREADS,
        shared_bytes=2 * 4 * SIDE * (SIDE + 1),
        arguments=pack_call(problem) + tiling,
        paths=paths_taken(
            several_tiles=pixel_tiles > 1 and channel_tiles > 1,
            several_chunks=problem.input.shape[1] > SIDE,
            channels_last=problem.channels_last,
        ),
    )


VARIANT = Variant(
    "tiled", {"depthwise": (tiled.KERNEL,), "pointwise": (POINTWISE,)}, plan, candidates=candidates
)
