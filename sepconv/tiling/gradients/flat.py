"""Launches of kernels/register_gradient_flat.cu."""

import math
from typing import NamedTuple

from sepconv.arguments import MAX_AXIS, pack_call, pack_divisor, pack_ints
from sepconv.plan import DeviceLimits, Kernel, Plan, paths_taken
from sepconv.tiling.arithmetic import WARP_SIZE, ceil_div, even_share, round_up
from sepconv.tiling.flat import run_bytes
from sepconv.tiling.gradients import patch as patches
from sepconv.tiling.gradients.patch import Cells, GradientPatch, apply_patch
from sepconv.tiling.gradients.problem import Backward
from sepconv.tiling.gradients.splits import Split, count_splits

KERNEL = Kernel(
    "register_gradient_flat",
    "register_gradient_flat.cu",
    "RegisterGradientFlat",
    paths=(*patches.PATHS, "bands", "several_planes", "several_pieces", "staged_output"),
    tuned=True,
)
MAX_THREADS = 128
MIN_BLOCKS = 2  # that must fit in a multiprocessor's shared memory


class Tile(NamedTuple):
    patch: GradientPatch
    threads: int  # at most
    passes: int  # patches of each piece for one thread, at most
    resident: int  # blocks of MAX_THREADS on a multiprocessor, which bounds the registers
    stages_output: bool = False
    waves: float = 1


class Piece(NamedTuple):
    planes: int  # of the input
    band_rows: int  # all of them, if there are several planes
    members: int  # threads for each plane and block of taps


class Buffers(NamedTuple):
    """Byte offsets in shared memory."""

    gradient: int
    second_stage: int
    output: int
    taps: int
    end: int


def applies(backward: Backward) -> bool:
    forward, stage = backward.forward, backward.depthwise
    area = forward.multiplier * stage.rows.padded_size * stage.cols.padded_size
    return (
        all(view.with_batch(1).is_dense_nchw for view in (forward.input, forward.output))
        and backward.input_gradient.is_dense_nchw
        and max(area, forward.input.shape[0] * stage.rows.padded_size) <= MAX_AXIS  # 32-bit counts
    )


def choose_tile(backward: Backward, device: DeviceLimits) -> Tile:
    rows, cols = (
        ceil_div(4, it.stride) for it in (backward.depthwise.rows, backward.depthwise.cols)
    )
    return Tile(GradientPatch(rows, cols), 128, 1, 2, backward.forward.input.shape[3] % 4 != 0)


def plan(backward: Backward, device: DeviceLimits, tile: Tile) -> Split | None:
    """None if one band would crowd out other blocks."""
    tile = tile._replace(stages_output=tile.stages_output and backward.wanted.input)
    cells = apply_patch(backward, tile.patch)
    teams, most = cells.tap_blocks * _team_channels(backward), tile.threads * tile.passes
    while most >= teams <= tile.threads:
        piece = _fill_piece(backward, cells, min(tile.threads, most) // teams, most // teams)
        buffers = _place(backward, cells, piece, tile.stages_output)
        if buffers.end <= device.shared_bytes_for(MIN_BLOCKS):
            return _plan(backward, device, tile, cells, piece, buffers)
        most //= 2
    return None


def _team_channels(backward: Backward) -> int:
    """For each plane of the input."""
    return backward.forward.multiplier if backward.wanted.weight else 1


def _fill_piece(backward: Backward, cells: Cells, threads: int, most: int) -> Piece:
    """Up to this many threads and patches for each block of taps, and at least a row of patches."""
    rows, across = cells.rows, cells.cols.patches()
    fitting = min(threads, most // (rows.patches() * across))
    planes = even_share(backward.forward.input.shape[1], fitting)
    group_rows = rows.inputs * rows.spacing
    groups = even_share(ceil_div(rows.size, group_rows), most // (rows.spacing * across))
    band_rows = rows.size if planes > 1 else min(rows.size, groups * group_rows)
    return Piece(planes, band_rows, even_share(rows.patches(band_rows) * across, threads // planes))


def _threads(backward: Backward, cells: Cells, piece: Piece) -> int:
    teams = piece.planes * _team_channels(backward) * cells.tap_blocks
    return round_up(teams * piece.members, WARP_SIZE)


def _place(backward: Backward, cells: Cells, piece: Piece, stages_output: bool) -> Buffers:
    forward, wanted, (rows, cols) = (
        backward.forward,
        backward.wanted,
        (cells.rows.axis, cells.cols.axis),
    )
    out_planes = piece.planes * forward.multiplier
    reach = piece.band_rows + max(rows.span(), (rows.padding[0] + 1) * wanted.bias)
    gradient_rows = (out_planes - 1) * rows.outputs + min(rows.outputs, reach // rows.stride + 1)
    input_rows = (piece.planes - 1) * rows.size + min(rows.size, piece.band_rows)
    input_bytes = run_bytes(input_rows * cols.size, forward.element_bytes)
    gradient = input_bytes * wanted.weight
    stage = gradient + run_bytes(gradient_rows * cols.outputs, forward.element_bytes)
    taps = 2 * stage + input_bytes * stages_output
    end = taps + 4 * out_planes * (backward.depthwise.taps | 1) * wanted.input
    sums = cells.sum_bytes(backward, _threads(backward, cells, piece))
    return Buffers(gradient, stage, 2 * stage, taps, max(end, sums))


def _plan(
    backward: Backward,
    device: DeviceLimits,
    tile: Tile,
    cells: Cells,
    piece: Piece,
    buffers: Buffers,
) -> Split:
    batch, channels = backward.forward.input.shape[:2]
    groups, bands = ceil_div(channels, piece.planes), ceil_div(cells.rows.size, piece.band_rows)
    threads = _threads(backward, cells, piece)
    resident = min(tile.resident * MAX_THREADS // threads, device.blocks_sharing(buffers.end))
    splits = count_splits(backward, device, batch * bands, groups, resident * tile.waves)
    counts = (cells.rows.patches(piece.band_rows), cells.cols.patches())
    divisors = (groups, bands, counts[1], piece.members, piece.planes * _team_channels(backward))
    tiling = b"".join(map(pack_divisor, divisors)) + pack_ints(channels, piece.planes)
    tiling += pack_ints(piece.band_rows, math.prod(counts), batch * bands, splits, *buffers[:4])
    constants = patches.patch_constants(backward, cells) | {
        "kStagesOutput": tile.stages_output,
        "kMaxThreads": MAX_THREADS,
        "kMinBlocks": tile.resident,
    }
    launch = Plan(
        KERNEL,
        constants,
        blocks=groups * splits,
        threads=threads,
        shared_bytes=buffers.end,
        arguments=pack_call(backward.forward) + tiling,
        paths=patches.patch_paths(backward, cells, splits)
        | paths_taken(
            bands=bands > 1,
            several_planes=piece.planes > 1,
            several_pieces=batch * bands > splits,
            staged_output=tile.stages_output,
        ),
        tile=f"patch {tile.patch}",
        written=patches.written(backward),
    )
    return Split(launch, splits)
