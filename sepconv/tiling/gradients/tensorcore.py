"""Launches of kernels/tensorcore_gradient.cu."""

import math
from typing import NamedTuple

from sepconv.arguments import geometry_constants
from sepconv.plan import DeviceLimits, Kernel, Plan, paths_taken
from sepconv.problem import VECTOR_BYTES, Problem
from sepconv.tiling import banded, box_tiling
from sepconv.tiling.arithmetic import WARP_SIZE, ceil_div, even_share, round_up
from sepconv.tiling.axis import fit_length
from sepconv.tiling.banded import CHUNK_COLS
from sepconv.tiling.box import Extent
from sepconv.tiling.box_tiling import MAX_WARPS, Buffers, is_sequences
from sepconv.tiling.gradients.problem import PARTIAL_SUMS, Backward
from sepconv.tiling.gradients.splits import Split

KERNEL = Kernel(
    "tensorcore_gradient",
    "tensorcore_gradient.cu",
    "TensorcoreGradient",
    paths=(*box_tiling.PATHS, "bias", "multiplier"),
    tuned=True,
)
DIAGONAL_CELLS = 64  # taps whose diagonals a warp adds up together


class Tile(NamedTuple):
    box: box_tiling.Tile
    sums: int  # registers of a thread, at most
    resident: int  # blocks that must fit in a multiprocessor's shared memory
    bound: int = 2


def choose_tile(backward: Backward, device: DeviceLimits) -> Tile:
    rows = 4 if is_sequences(backward.forward) else fit_length(backward.depthwise.rows, (7, 8))
    return Tile(box_tiling.Tile(rows, 8, 4, MAX_WARPS), 72, 2)


def plan(backward: Backward, device: DeviceLimits, tile: Tile) -> Split | None:
    """None if no box fits."""
    problem = backward.forward
    if is_sequences(problem):
        problem = problem.with_images_as_rows()
    assert problem.depthwise is not None
    rows, cols = problem.depthwise.rows, problem.depthwise.cols
    tiles = ceil_div(banded.choose_band(cols).chunks, 2)
    tap_rows = even_share(rows.taps, tile.sums // (4 * tiles))
    diagonal_rows = even_share(tap_rows, DIAGONAL_CELLS // cols.taps)
    pitch = round_up(diagonal_rows * cols.taps + 1 - 5, 16) + 5  # spreads a store over the banks

    def count_warps(channels: int) -> int:
        return even_share(channels * ceil_div(rows.taps, tap_rows), tile.box.warps)

    def place(problem: Problem, shape: box_tiling.Tile, box: Extent) -> Buffers:
        input, output, zeros = box_tiling.lay_out_box(problem, shape, box, stores_output=False)
        output = output.with_slots(output.channel_pitch)._replace(start=input.end)
        lines = count_warps(output.extent.channels) * CHUNK_COLS
        end = output.end + round_up(4 * lines * pitch, VECTOR_BYTES)
        return Buffers(input, output, output.extent.channels, zeros, output.end, output.end, end)

    shape = box_tiling.fit_tile(problem, tile.box)
    buffers = box_tiling.fit_buffers(problem, device, shape, place, tile.resident)
    if buffers.end > device.block_shared_bytes:
        return None
    images, groups, *across = box_tiling.count_boxes(problem, buffers)
    splits = images * math.prod(across)
    constants = geometry_constants(problem)
    constants |= box_tiling.box_constants(problem, shape, buffers, tap_rows) | {
        "kBiasGradient": backward.wanted.bias,
        "kDiagonalRows": diagonal_rows,
        "kDiagonalPitch": pitch,
        "kMaxThreads": MAX_WARPS * WARP_SIZE,
        "kMinBlocks": tile.bound,
    }
    launch = Plan(
        KERNEL,
        constants,
        blocks=groups * splits,
        threads=count_warps(buffers.round_channels) * WARP_SIZE,
        shared_bytes=buffers.end,
        arguments=box_tiling.pack_arguments(problem, shape, buffers, stores_output=False),
        paths=box_tiling.box_paths(problem, shape, buffers, tap_rows)
        | paths_taken(bias=backward.wanted.bias, multiplier=problem.multiplier > 1),
        tile=str(shape),
        written=(PARTIAL_SUMS,),
    )
    return Split(launch, splits)
