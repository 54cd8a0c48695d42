"""Launches of kernels/register_gradient_ring.cu."""

from typing import NamedTuple

from sepconv.arguments import pack_call, pack_strides, padded
from sepconv.plan import DeviceLimits, Kernel, Plan, paths_taken
from sepconv.tensor_map import MAP_BYTES
from sepconv.tiling import window_ring
from sepconv.tiling.axis import fit_length
from sepconv.tiling.gradients import patch as patches
from sepconv.tiling.gradients.patch import Cover, GradientPatch, apply_patch, patch_of
from sepconv.tiling.gradients.problem import Backward
from sepconv.tiling.gradients.splits import Split, count_splits
from sepconv.tiling.patch import MANY_TAPS
from sepconv.tiling.window_ring import Box, Patches, Source, Team, best_shape

KERNEL = Kernel(
    "register_gradient_ring",
    "register_gradient_ring.cu",
    "RegisterGradientRing",
    paths=(*window_ring.PATHS, "bias"),
    tuned=True,
)
LARGE_TEAM, SMALL_TEAM = Team(256, 2, 2), Team(128, 2, 2)
LEAST_FILL = 0.75
SMALL_SIDE = 12  # below it, the window of a filter over 5x5 is mostly padding


class Tile(NamedTuple):
    patch: GradientPatch
    team: Team


def applies(backward: Backward, device: DeviceLimits) -> bool:
    stage, forward = backward.depthwise, backward.forward
    if forward.element_bytes == 2:
        pays = stage.taps <= MANY_TAPS  # the tensor cores take larger filters
    else:
        is_padding = stage.taps > MANY_TAPS and min(forward.input.shape[2:]) < SMALL_SIDE
        # Memory limits smaller and strided filters.
        pays = stage.taps >= MANY_TAPS and not (stage.is_strided or is_padding)
    # A patch's own outputs, which make the bias gradient, must lie in its window.
    is_snug = all(axis.padding[0] < axis.taps for axis in (stage.rows, stage.cols))
    return pays and is_snug and backward.channels_last and window_ring.applies(forward, device)


def fills(split: Split, device: DeviceLimits) -> bool:
    """The workspace allows a small call too few blocks, which the direct kernel makes narrower."""
    return split.plan.blocks >= LEAST_FILL * device.multiprocessors


def choose_tile(backward: Backward) -> Tile:
    height, width = backward.forward.input.shape[2:]
    if backward.depthwise.is_strided:
        return Tile(patch_of(backward, 8, 4), SMALL_TEAM)
    if backward.forward.element_bytes > 2:
        return Tile(GradientPatch(fit_length(backward.depthwise.rows, (4, 7)), 4), SMALL_TEAM)
    if (shape := best_shape(height, width)) != (7, 4):
        return Tile(GradientPatch(*shape), LARGE_TEAM)
    return Tile(GradientPatch(7, 7 if max(height, width) <= 7 else 4), SMALL_TEAM)


def plan(backward: Backward, device: DeviceLimits, tile: Tile) -> Split | None:
    """None if no window fits."""
    forward, covering = backward.forward, apply_patch(backward, tile.patch)
    rows, cols, (batch, channels) = covering.rows, covering.cols, forward.input.shape[:2]
    inputs = Source("input", forward.input, lambda y, x: (y * rows.inputs, x * cols.inputs))
    gradients = Source("output", forward.output, lambda y, x: (_reach(rows, y), _reach(cols, x)))
    multiply_adds = 2 * rows.strides * cols.strides * covering.lanes * backward.depthwise.taps
    work = Patches(Box(batch, rows.patches(), cols.patches()), covering.lanes, multiply_adds)
    ring = window_ring.lay_out(forward, device, tile.team, work, inputs, gradients)
    if ring is None:
        return None
    splits = count_splits(backward, device, ring.boxes, ring.slabs, tile.team.resident, True)
    constants = patches.patch_constants(backward, covering) | ring.constants()
    constants["kOutputColPitch"] = backward.input_gradient.strides[3]
    shared_bytes = ring.shared_bytes(covering.sum_bytes(backward, ring.threads))
    tiling = ring.arguments((batch, channels, rows.size, cols.size), splits, shared_bytes)
    tiling += pack_strides(backward.input_gradient)
    launch = Plan(
        KERNEL,
        constants,
        blocks=ring.slabs * splits,
        threads=ring.threads,
        shared_bytes=shared_bytes,
        arguments=pack_call(forward) + padded(tiling, MAP_BYTES),
        paths=ring.paths(splits) | paths_taken(bias=backward.wanted.bias),
        tile=f"patch {tile.patch}, {tile.team}",
        tensor_maps=ring.maps,
        written=patches.written(backward),
    )
    return Split(launch, splits)


def _reach(cover: Cover, count: int) -> int:
    """How many outputs the inputs of this many patches reach"""
    last = (count * cover.inputs - 1 + cover.axis.padding[0]) // cover.axis.stride
    return last - cover.lead + 1
