"""Launches of kernels/tensorcore_gradient.cu."""

import math

from sepconv.arguments import geometry_constants
from sepconv.plan import DeviceLimits, Kernel, Plan, paths_taken
from sepconv.problem import VECTOR_BYTES, Problem
from sepconv.tiling import banded, box_tiling
from sepconv.tiling.arithmetic import WARP_SIZE, ceil_div, even_share, round_up
from sepconv.tiling.axis import fit_length, is_dilated
from sepconv.tiling.banded import CHUNK_COLS
from sepconv.tiling.box import Extent
from sepconv.tiling.box_tiling import MAX_WARPS, Buffers, Tile, is_sequences
from sepconv.tiling.gradients.problem import PARTIAL_SUMS, Backward
from sepconv.tiling.gradients.splits import Split
from sepconv.tiling.tensorcore import TALL_PATCH_ROWS

KERNEL = Kernel(
    "tensorcore_gradient",
    "tensorcore_gradient.cu",
    "TensorcoreGradient",
    paths=(*box_tiling.PATHS, "bias", "multiplier"),
    tuned=True,
)
WHOLE_PLANE_TAPS = 200  # the sums of a box are then so many that it should hold a whole plane
DIAGONAL_CELLS = 64  # taps whose diagonals a warp adds up together
MAX_SUMS = 64  # registers of a thread; a taller filter is cut into blocks of tap rows
LIGHT_SUMS = 28  # leave room for a third block on a multiprocessor


def choose_tile(backward: Backward) -> Tile:
    rows, taps = backward.depthwise.rows, backward.depthwise.taps
    if is_sequences(backward.forward):
        return Tile(4, 16 if backward.channels_last else 8, 2, MAX_WARPS)
    patch_rows = fit_length(rows, (7, 8))
    if backward.channels_last:  # more channels make longer runs of global memory
        if taps > WHOLE_PLANE_TAPS or is_dilated(rows):
            return Tile(patch_rows, 8, 4, MAX_WARPS)
        return Tile(patch_rows, 16, 1, MAX_WARPS)
    if is_dilated(rows):
        return Tile(patch_rows, 4, 4, 4)
    if taps <= WHOLE_PLANE_TAPS:
        return Tile(patch_rows, 8, 2, MAX_WARPS)
    if patch_rows == 7 and rows.outputs > 3 * TALL_PATCH_ROWS:
        return Tile(TALL_PATCH_ROWS, 2, 4, MAX_WARPS)
    return Tile(patch_rows, 4, 4, MAX_WARPS)


def plan(backward: Backward, device: DeviceLimits, tile: Tile) -> Split | None:
    """None if no box fits."""
    problem = backward.forward
    if is_sequences(problem):
        problem = problem.with_images_as_rows()
    assert problem.depthwise is not None
    rows, cols = problem.depthwise.rows, problem.depthwise.cols
    tiles = ceil_div(banded.choose_band(cols).chunks, 2)
    tap_rows = even_share(rows.taps, MAX_SUMS // (4 * tiles))
    diagonal_rows = even_share(tap_rows, DIAGONAL_CELLS // cols.taps)
    pitch = round_up(diagonal_rows * cols.taps + 1 - 5, 16) + 5  # spreads a store over the banks

    def count_warps(channels: int) -> int:
        return even_share(channels * ceil_div(rows.taps, tap_rows), tile.warps)

    def place(problem: Problem, tile: Tile, box: Extent) -> Buffers:
        input, output, zeros = box_tiling.lay_out_box(problem, tile, box, stores_output=False)
        output = output.with_slots(output.channel_pitch)._replace(start=input.end)
        lines = count_warps(output.extent.channels) * CHUNK_COLS
        end = output.end + round_up(4 * lines * pitch, VECTOR_BYTES)
        return Buffers(input, output, output.extent.channels, zeros, output.end, output.end, end)

    tile = box_tiling.fit_tile(problem, tile)
    buffers = box_tiling.fit_buffers(problem, device, tile, place, resident=1)
    if buffers.end > device.block_shared_bytes:
        return None
    images, groups, *across = box_tiling.count_boxes(problem, buffers)
    splits = images * math.prod(across)
    is_light = 4 * tiles * tap_rows <= LIGHT_SUMS and rows.stride == rows.dilation == 1
    constants = geometry_constants(problem)
    constants |= box_tiling.box_constants(problem, tile, buffers, tap_rows) | {
        "kBiasGradient": backward.wanted.bias,
        "kDiagonalRows": diagonal_rows,
        "kDiagonalPitch": pitch,
        "kMaxThreads": MAX_WARPS * WARP_SIZE,
        "kMinBlocks": (3 if is_light else 2) if device.is_hopper else 1,
    }
    launch = Plan(
        KERNEL,
        constants,
        blocks=groups * splits,
        threads=count_warps(buffers.round_channels) * WARP_SIZE,
        shared_bytes=buffers.end,
        arguments=box_tiling.pack_arguments(problem, tile, buffers, stores_output=False),
        paths=box_tiling.box_paths(problem, tile, buffers, tap_rows)
        | paths_taken(bias=backward.wanted.bias, multiplier=problem.multiplier > 1),
        tile=str(tile),
        written=(PARTIAL_SUMS,),
    )
    return Split(launch, splits)
