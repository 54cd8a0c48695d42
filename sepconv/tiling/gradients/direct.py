"""Launches of kernels/register_gradient_direct.cu."""

import math
from typing import NamedTuple

from sepconv.arguments import MAX_AXIS, pack_call, pack_divisor, pack_grid, pack_ints, pack_strides
from sepconv.plan import DeviceLimits, Kernel, Plan, paths_taken
from sepconv.tiling.arithmetic import SECTOR_BYTES, WARP_SIZE, ceil_div, even_share, round_up
from sepconv.tiling.gradients import patch as patches
from sepconv.tiling.gradients.patch import GradientPatch, apply_patch, max_lanes
from sepconv.tiling.gradients.problem import Backward
from sepconv.tiling.gradients.splits import Split, count_splits
from sepconv.tiling.patch import column_pitch

KERNEL = Kernel(
    "register_gradient_direct",
    "register_gradient_direct.cu",
    "RegisterGradientDirect",
    paths=(*patches.PATHS, "channel_vectors", "several_slabs"),
    tuned=True,
)


class Tile(NamedTuple):
    patch: GradientPatch
    threads: int
    resident: int  # blocks on a multiprocessor, which bounds the registers
    waves: float = 1
    slab_threads: int = WARP_SIZE


def applies(backward: Backward) -> bool:
    """Patches are counted in 32 bits."""
    stage, batch = backward.depthwise, backward.forward.input.shape[0]
    return batch * stage.rows.padded_size * stage.cols.padded_size <= 2 * MAX_AXIS - 2**16


def choose_tile(backward: Backward, device: DeviceLimits) -> Tile:
    lanes = min(2, max_lanes(backward)) if backward.depthwise.taps <= 9 else 1
    rows, cols = (
        ceil_div(4, it.stride) for it in (backward.depthwise.rows, backward.depthwise.cols)
    )
    return Tile(GradientPatch(rows, cols, lanes), 128, 2)


def plan(backward: Backward, device: DeviceLimits, tile: Tile) -> Split:
    forward, wanted, cells = backward.forward, backward.wanted, apply_patch(backward, tile.patch)
    channels = (forward.output if wanted.weight else forward.input).shape[1]
    slab_threads = _slab_threads(backward, tile, channels)
    slabs, members = ceil_div(channels, slab_threads * cells.lanes), tile.threads // slab_threads
    grid = (forward.input.shape[0], 1, cells.rows.patches(), cells.cols.patches())
    passes, blocks_each = ceil_div(math.prod(grid), members), slabs * cells.tap_blocks
    splits = count_splits(backward, device, passes, blocks_each, tile.resident * tile.waves)

    # An odd pitch spreads the staging of filters over the banks.
    tap_pitch = (slab_threads * (1 if wanted.weight else forward.multiplier) | 1) * cells.lanes
    taps_bytes = 4 * tap_pitch * backward.depthwise.taps * wanted.input
    constants = patches.patch_constants(backward, cells) | {
        "kGradientColPitch": column_pitch(forward.output),
        "kOutputColPitch": backward.input_gradient.strides[3],
        "kSlabThreads": slab_threads,
        "kTapPitch": tap_pitch,
        "kMaxThreads": tile.threads,
        "kMinBlocks": tile.resident,
    }
    tiling = pack_grid(*grid) + pack_strides(backward.input_gradient) + pack_divisor(slabs)
    launch = Plan(
        KERNEL,
        constants,
        blocks=blocks_each * splits,
        threads=members * slab_threads,
        shared_bytes=max(taps_bytes, cells.sum_bytes(backward, members * slab_threads)),
        arguments=pack_call(forward) + tiling + pack_ints(ceil_div(passes, splits) * members),
        paths=patches.patch_paths(backward, cells, splits)
        | paths_taken(channel_vectors=cells.lanes > 1, several_slabs=slabs > 1),
        tile=f"patch {tile.patch}",
        written=patches.written(backward),
    )
    return Split(launch, splits)


def _slab_threads(backward: Backward, tile: Tile, channels: int) -> int:
    """An even share of the channels, in whole sectors of memory where it can be."""
    if not backward.channels_last:
        return 1
    threads, most = channels // tile.patch.lanes, tile.slab_threads
    sector = SECTOR_BYTES // (backward.forward.element_bytes * tile.patch.lanes)
    return min(threads, most, round_up(even_share(threads, most), sector))
