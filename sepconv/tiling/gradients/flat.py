"""Launches of kernels/register_gradient_flat.cu."""

import itertools
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from sepconv.arguments import MAX_AXIS, pack_call, pack_divisor, pack_ints
from sepconv.plan import DeviceLimits, Kernel, Plan, paths_taken
from sepconv.tiling.arithmetic import WARP_SIZE, ceil_div, even_share, round_up
from sepconv.tiling.axis import fit_length, is_dilated
from sepconv.tiling.flat import run_bytes
from sepconv.tiling.gradients import patch as patches
from sepconv.tiling.gradients.patch import (
    THREADS,
    Covering,
    GradientPatch,
    apply_patch,
    count_resident,
    patch_of,
)
from sepconv.tiling.gradients.problem import Backward
from sepconv.tiling.gradients.splits import Split, count_splits
from sepconv.tiling.patch import FEW_TAPS, MANY_TAPS, MAX_BLOCK_TAPS

KERNEL = Kernel(
    "register_gradient_flat",
    "register_gradient_flat.cu",
    "RegisterGradientFlat",
    paths=(*patches.PATHS, "bands", "several_planes", "several_pieces", "staged_output"),
    tuned=True,
)
SPARE_REGISTERS = 40
MIN_BLOCKS = 2  # that must fit in a multiprocessor's shared memory
PASSES = (1, 2, 4, 8, 16)  # patches of each piece for one thread
# The estimate by which a piece is chosen, fitted to timings on an H100. In multiply-adds:
PATCH_COST, PIECE_COST = 40, 64
STARVED_WARPS = 8  # with this many on a multiprocessor, waiting doubles the time


class Tile(NamedTuple):
    patch: GradientPatch
    resident: int  # blocks of THREADS on a multiprocessor, which bounds the registers
    stages_output: bool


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


def choose_patch(backward: Backward) -> GradientPatch:
    """The image size picks one of a few patches, which bounds the builds of a layer."""
    rows, cols, taps = backward.depthwise.rows, backward.depthwise.cols, backward.depthwise.taps
    patch, element_bytes = partial(patch_of, backward), backward.forward.element_bytes
    vector = backward.forward.input.vector_along(3, element_bytes)
    if backward.depthwise.is_strided:
        if rows.taps == 1:
            return patch(1, 16)
        if taps > MANY_TAPS:
            return patch(4 if backward.wanted.input else 8, 8)
        return patch(8 if element_bytes == 2 else 4, 4)
    if rows.taps == 1 and cols.taps > 1:
        # An odd step between threads spreads single loads over the banks.
        return patch(1, 13, vector=1) if vector == 1 else patch(1, 32 // element_bytes)
    if cols.taps == 1 and rows.taps > FEW_TAPS:
        return patch(8, 2)
    if is_dilated(rows) or is_dilated(cols):
        if vector >= 4 and taps <= FEW_TAPS:
            return patch(3, vector)
        return patch(fit_length(rows, (3,)), 3, vector=1)
    if wide := patches.wide_filter_patch(backward, vector > 1):
        return wide
    if cols.size <= 7:  # a patch that spans its plane skips the padding
        return patch(2, 7, vector=1)
    if vector == 1:
        return patch(4, 5, vector=1)
    if 8 < cols.size <= 14 and vector == 2:
        return patch(1, 14, vector=2)
    if taps > MAX_BLOCK_TAPS:
        return patch(7, 4, max_taps=65)
    return patch(fit_length(rows, (7, 4)) if taps <= FEW_TAPS else 4, 4)


def choose_tile(backward: Backward, device: DeviceLimits) -> Tile:
    """Staging the input's gradient turns ragged stores into whole vectors."""
    patch = choose_patch(backward)
    covering = apply_patch(backward, patch)
    stages = (
        backward.wanted.input
        and covering.vector_of(backward.input_gradient, backward) < covering.cols.inputs
    )
    return Tile(patch, count_resident(backward, device, covering, SPARE_REGISTERS), stages)


def plan(backward: Backward, device: DeviceLimits, tile: Tile) -> Split | None:
    """None if one band would crowd out other blocks."""
    covering = apply_patch(backward, tile.patch)
    teams = covering.tap_blocks * _team_channels(backward)
    pieces = [
        _fill_piece(backward, covering, threads // teams, threads * passes // teams)
        for passes, threads in itertools.product(PASSES, (THREADS, THREADS // 2, teams))
        if teams <= threads <= THREADS
    ]
    room = device.shared_bytes_for(MIN_BLOCKS)
    launches = [_Launch(backward, device, tile, covering, piece) for piece in dict.fromkeys(pieces)]
    fitting = [it for it in launches if it.buffers.end <= room]
    return min(fitting, key=_Launch.cost).plan() if fitting else None


def _team_channels(backward: Backward) -> int:
    """For each plane of the input."""
    return backward.forward.multiplier if backward.wanted.weight else 1


def _fill_piece(backward: Backward, covering: Covering, threads: int, most: int) -> Piece:
    """Up to this many threads and patches for each block of taps, and at least a row of patches."""
    rows, across = covering.rows, covering.cols.patches()
    fitting = min(threads, most // (rows.patches() * across))
    planes = even_share(backward.forward.input.shape[1], fitting)
    group_rows = rows.inputs * rows.spacing
    groups = even_share(ceil_div(rows.size, group_rows), most // (rows.spacing * across))
    band_rows = rows.size if planes > 1 else min(rows.size, groups * group_rows)
    return Piece(planes, band_rows, even_share(rows.patches(band_rows) * across, threads // planes))


@dataclass(frozen=True)
class _Launch:
    backward: Backward
    device: DeviceLimits
    tile: Tile
    covering: Covering
    piece: Piece

    @property
    def threads(self) -> int:
        teams = self.piece.planes * _team_channels(self.backward) * self.covering.tap_blocks
        return round_up(teams * self.piece.members, WARP_SIZE)

    @property
    def groups(self) -> int:
        return ceil_div(self.backward.forward.input.shape[1], self.piece.planes)

    @property
    def bands(self) -> int:
        return ceil_div(self.covering.rows.size, self.piece.band_rows)

    @property
    def pieces(self) -> int:
        """Of one group of channels."""
        return self.backward.forward.input.shape[0] * self.bands

    @property
    def band_patches(self) -> int:
        return self.covering.rows.patches(self.piece.band_rows) * self.covering.cols.patches()

    @property
    def resident(self) -> int:
        by_registers = self.tile.resident * THREADS // self.threads
        return min(by_registers, self.device.blocks_sharing(self.buffers.end))

    @cached_property
    def buffers(self) -> Buffers:
        backward, piece = self.backward, self.piece
        forward, wanted, stage = backward.forward, backward.wanted, backward.depthwise
        rows, cols, out_planes = stage.rows, stage.cols, piece.planes * forward.multiplier
        reach = piece.band_rows + max(rows.span(), (rows.padding[0] + 1) * wanted.bias)
        out_rows = (out_planes - 1) * rows.outputs + min(rows.outputs, reach // rows.stride + 1)
        in_rows = (piece.planes - 1) * rows.size + min(rows.size, piece.band_rows)
        input_bytes = run_bytes(in_rows * cols.size, forward.element_bytes)
        gradient = input_bytes * wanted.weight
        second_stage = gradient + run_bytes(out_rows * cols.outputs, forward.element_bytes)
        taps = 2 * second_stage + input_bytes * self.tile.stages_output
        end = taps + 4 * out_planes * (stage.taps | 1) * wanted.input
        sums = self.covering.sum_bytes(backward, self.threads)
        return Buffers(gradient, second_stage, 2 * second_stage, taps, max(end, sums))

    def cost(self) -> float:
        """Large pieces idle fewer threads. Small ones keep more blocks on a multiprocessor."""
        rows, cols, wanted = self.covering.rows, self.covering.cols, self.backward.wanted
        work = rows.strides * cols.strides * rows.taps * cols.taps * (wanted.input + wanted.weight)
        piece = ceil_div(self.band_patches, self.piece.members) * (work + PATCH_COST) + PIECE_COST
        wave = self.resident * self.device.multiprocessors
        waiting = 1 + STARVED_WARPS * WARP_SIZE / (self.resident * self.threads)
        return (self.groups * self.pieces + wave / 2) * self.threads * piece * waiting

    def plan(self) -> Split:
        backward, covering, piece = self.backward, self.covering, self.piece
        splits = count_splits(backward, self.device, self.pieces, self.groups, self.resident)
        team_channels = piece.planes * _team_channels(backward)
        divisors = (self.groups, self.bands, covering.cols.patches(), piece.members, team_channels)
        tiling = b"".join(map(pack_divisor, divisors))
        tiling += pack_ints(backward.forward.input.shape[1], piece.planes, piece.band_rows)
        tiling += pack_ints(self.band_patches, self.pieces, splits, *self.buffers[:4])
        constants = patches.patch_constants(backward, covering) | {
            "kStagesOutput": self.tile.stages_output,
            "kMaxThreads": THREADS,
            "kMinBlocks": self.tile.resident,
        }
        launch = Plan(
            KERNEL,
            constants,
            blocks=self.groups * splits,
            threads=self.threads,
            shared_bytes=self.buffers.end,
            arguments=pack_call(backward.forward) + tiling,
            paths=patches.patch_paths(backward, covering, splits)
            | paths_taken(
                bands=self.bands > 1,
                several_planes=piece.planes > 1,
                several_pieces=self.pieces > splits,
                staged_output=self.tile.stages_output,
            ),
            tile=f"patch {self.tile.patch}",
            written=patches.written(backward),
        )
        return Split(launch, splits)
