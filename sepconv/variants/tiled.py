"""Tiles staged in shared memory."""

import math

from sepconv.arguments import index_type, pack_call, pack_divisor, pack_grid, problem_constants
from sepconv.plan import DeviceLimits, Kernel, Plan, paths_taken
from sepconv.problem import Problem
from sepconv.tiling.arithmetic import WARP_SIZE, ceil_div, largest_divisor, power_of_two_above
from sepconv.variants.variant import Variant

DEPTHWISE = Kernel(
    "tiled_depthwise",
    "tiled_depthwise.cu",
    "TiledDepthwise",
    paths=("several_tiles", "tap_blocks", "channels_last"),
    tuned=True,
)
POINTWISE = Kernel(
    "tiled_pointwise",
    "tiled_pointwise.cu",
    "TiledPointwise",
    paths=("several_tiles", "several_chunks", "channels_last"),
    tuned=True,
)
THREADS = 256
THREAD_ROWS = 8  # outputs per thread; they share each tap's read
HALO_FLOATS = 8192  # 32 KB, so that several blocks fit on a multiprocessor of any supported GPU
SIDE = 32  # of the pointwise squares: one warp reads one row


def plan(problem: Problem, device: DeviceLimits) -> Plan:
    return _plan_depthwise(problem) if problem.depthwise else _plan_pointwise(problem)


def _plan_depthwise(problem: Problem) -> Plan:
    assert problem.depthwise is not None
    rows, cols = problem.depthwise.rows, problem.depthwise.cols
    batch, channels, height, width = problem.output.shape

    # A warp lies along the dense axis, and small planes leave threads for more channels.
    tile_cols = min(power_of_two_above(width), 8 if problem.channels_last else WARP_SIZE)
    tile_rows = min(power_of_two_above(height), THREAD_ROWS * (1 if problem.channels_last else 8))
    plane_threads = tile_cols * ceil_div(tile_rows, THREAD_ROWS)
    tile_channels = min(power_of_two_above(channels), THREADS // plane_threads)
    tap_rows, tap_cols = rows.taps, cols.taps

    def floats() -> int:
        halo = rows.span(tile_rows, tap_rows) * cols.span(tile_cols, tap_cols)
        return tile_channels * (halo + tap_rows * tap_cols)

    # Shrink whatever contributes most to the halo until it fits.
    while floats() > HALO_FLOATS:
        reaches = (
            (tap_rows - 1) * rows.dilation,
            (tap_cols - 1) * cols.dilation,
            (tile_rows - 1) * rows.stride,
            (tile_cols - 1) * cols.stride,
            tile_channels - 1,
        )
        match reaches.index(max(reaches)):
            case 0:
                tap_rows = largest_divisor(rows.taps, min(tap_rows - 1, HALO_FLOATS))
            case 1:
                tap_cols = largest_divisor(cols.taps, min(tap_cols - 1, HALO_FLOATS))
            case 2:
                tile_rows //= 2
            case 3:
                tile_cols //= 2
            case _:
                tile_channels //= 2

    thread_rows = min(THREAD_ROWS, tile_rows)
    tiles = (
        ceil_div(channels, tile_channels),
        ceil_div(height, tile_rows),
        ceil_div(width, tile_cols),
    )
    return Plan(
        DEPTHWISE,
        problem_constants(problem)
        | {
            "kTileChannels": tile_channels,
            "kTileRows": tile_rows,
            "kTileCols": tile_cols,
            "kThreadRows": thread_rows,
            "kTapRows": tap_rows,
            "kTapCols": tap_cols,
        },
        blocks=batch * math.prod(tiles),
        threads=tile_channels * tile_rows // thread_rows * tile_cols,
        shared_bytes=4 * floats(),
        arguments=pack_call(problem) + pack_grid(batch, *tiles),
        paths=paths_taken(
            several_tiles=tiles[1] > 1 and tiles[2] > 1,
            tap_blocks=(tap_rows, tap_cols) != (rows.taps, cols.taps),
            channels_last=problem.channels_last,
        ),
    )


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


VARIANT = Variant("tiled", {"depthwise": (DEPTHWISE,), "pointwise": (POINTWISE,)}, plan)
