"""Launches of kernels/register_gradient_direct.cu."""

import math
from functools import partial
from typing import NamedTuple

from sepconv.arguments import MAX_AXIS, pack_call, pack_divisor, pack_grid, pack_ints, pack_strides
from sepconv.plan import DeviceLimits, Kernel, Plan, paths_taken
from sepconv.tiling.arithmetic import WARP_SIZE, ceil_div
from sepconv.tiling.axis import fit_length, is_dilated
from sepconv.tiling.gradients import patch as patches
from sepconv.tiling.gradients.patch import (
    THREADS,
    GradientPatch,
    apply_patch,
    count_resident,
    max_lanes,
    patch_of,
)
from sepconv.tiling.gradients.problem import Backward
from sepconv.tiling.gradients.splits import Split, count_splits
from sepconv.tiling.patch import FEW_TAPS, MANY_TAPS, column_pitch
from sepconv.tiling.slab import share_channels, tap_pitch, taps_bytes

KERNEL = Kernel(
    "register_gradient_direct",
    "register_gradient_direct.cu",
    "RegisterGradientDirect",
    paths=(*patches.PATHS, "channel_vectors", "several_slabs"),
    tuned=True,
)
FEW_PIXELS = 64  # a plane this small leaves few splits within the workspace, so blocks are larger
SPARE_REGISTERS = 32
NARROWER_SLABS = (16, 8, 4)  # in threads


class Tile(NamedTuple):
    patch: GradientPatch
    threads: int
    resident: int  # blocks on a multiprocessor, which bounds the registers


def applies(backward: Backward) -> bool:
    """Patches are counted in 32 bits."""
    stage, batch = backward.depthwise, backward.forward.input.shape[0]
    return batch * stage.rows.padded_size * stage.cols.padded_size <= 2 * MAX_AXIS - 2**24


def choose_patch(backward: Backward) -> GradientPatch:
    rows, cols, taps = backward.depthwise.rows, backward.depthwise.cols, backward.depthwise.taps
    patch, is_half = partial(patch_of, backward), backward.forward.element_bytes == 2
    if not backward.channels_last:
        # Threads read side by side, so a patch wider than a vector would scatter each load.
        return patch(1 if rows.taps == 1 else 3 * rows.stride, 4, vector=4)

    # Two channels fill a 32-bit access in the 16-bit types, but they double the registers.
    lanes = min(2, max_lanes(backward)) if taps <= (MANY_TAPS if is_half else FEW_TAPS) else 1
    if backward.depthwise.is_strided:
        if rows.taps == 1:
            return patch(1, 8, lanes=lanes)
        if taps > MANY_TAPS:
            return patch(8, 4 if backward.wanted.input else 8)
        return patch(8, 2, lanes=lanes) if is_half and lanes > 1 else patch(8, 4)
    if rows.taps == 1 and cols.taps > 1:
        return patch(1, 16, lanes=lanes if taps <= FEW_TAPS else 1)
    if cols.taps == 1 and rows.taps > FEW_TAPS:
        return patch(16, 1)
    if is_dilated(rows) or is_dilated(cols):
        return patch(3, 3, lanes=lanes) if lanes > 1 else patch(fit_length(rows, (3,)), 3)
    if wide := patches.wide_filter_patch(backward, may_be_wide=True):
        return wide
    if taps <= FEW_TAPS:
        return (
            patch(7, 2, lanes=lanes) if is_half and lanes > 1 else patch(4, 4 // lanes, lanes=lanes)
        )
    if backward.wanted.input and backward.wanted.weight:
        return patch(fit_length(rows, (4, 7)), 4)
    return patch(7, 7) if max(rows.size, cols.size) <= 7 else patch(7, 4)


def choose_tile(backward: Backward, device: DeviceLimits) -> Tile:
    patch = choose_patch(backward)
    # The window of a large filter is loaded far ahead of its use.
    is_large = (
        backward.depthwise.taps > MANY_TAPS and backward.wanted.input and backward.wanted.weight
    )
    spare = SPARE_REGISTERS * (1 + is_large)
    resident = count_resident(backward, device, apply_patch(backward, patch), spare)
    if resident == 4 and math.prod(backward.forward.input.shape[2:]) <= FEW_PIXELS:
        return Tile(patch, 2 * THREADS, 2)
    return Tile(patch, THREADS, resident)


def plan(backward: Backward, device: DeviceLimits, tile: Tile) -> Split:
    forward, wanted, covering = backward.forward, backward.wanted, apply_patch(backward, tile.patch)
    channels = (forward.output if wanted.weight else forward.input).shape[1]
    most = WARP_SIZE if backward.channels_last else 1
    widest = share_channels(channels, covering.lanes, forward.element_bytes, most)
    grid = (forward.input.shape[0], 1, covering.rows.patches(), covering.cols.patches())
    is_even = wanted.weight and covering.tap_blocks == 1
    # The workspace allows a small call few splits, so narrower slabs must fill the GPU instead.
    for slab_threads in (widest, *(it for it in NARROWER_SLABS if it < widest)):
        slabs = ceil_div(channels, slab_threads * covering.lanes)
        members = tile.threads // slab_threads
        passes, blocks_each = ceil_div(math.prod(grid), members), slabs * covering.tap_blocks
        splits = count_splits(backward, device, passes, blocks_each, tile.resident, is_even)
        if splits >= passes or blocks_each * splits >= device.multiprocessors:
            break

    filters = widest * (1 if wanted.weight else forward.multiplier)
    staged_bytes = taps_bytes(forward, filters, covering.lanes) * wanted.input
    constants = patches.patch_constants(backward, covering) | {
        "kGradientColPitch": column_pitch(forward.output),
        "kOutputColPitch": backward.input_gradient.strides[3],
        "kTapPitch": tap_pitch(filters, covering.lanes),
        "kMaxThreads": tile.threads,
        "kMinBlocks": tile.resident,
    }
    tiling = pack_grid(*grid) + pack_strides(backward.input_gradient) + pack_divisor(slabs)
    tiling += pack_divisor(slab_threads) + pack_ints(splits, members)
    launch = Plan(
        KERNEL,
        constants,
        blocks=blocks_each * splits,
        threads=members * slab_threads,
        shared_bytes=max(staged_bytes, covering.sum_bytes(backward, members * slab_threads)),
        arguments=pack_call(forward) + tiling,
        paths=patches.patch_paths(backward, covering, splits)
        | paths_taken(channel_vectors=covering.lanes > 1, several_slabs=slabs > 1),
        tile=f"patch {tile.patch}",
        written=patches.written(backward),
    )
    return Split(launch, splits)
