"""Launches of kernels/register_depthwise_ring.cu."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from sepconv.arguments import filter_constants, pack_call, padded, problem_constants
from sepconv.plan import DeviceLimits, Kernel, Plan
from sepconv.problem import Problem
from sepconv.tensor_map import MAP_BYTES
from sepconv.tiling import window_ring
from sepconv.tiling.patch import MANY_TAPS, Patch, covers, patch_constants
from sepconv.tiling.waves import count_blocks
from sepconv.tiling.window_ring import Box, Patches, Source, Team, best_shape

KERNEL = Kernel(
    "register_depthwise_ring",
    "register_depthwise_ring.cu",
    "RegisterDepthwiseRing",
    paths=window_ring.PATHS,
    tuned=True,
)
LARGE_TEAM, SMALL_TEAM = Team(256, 2, 2), Team(128, 3, 2)
BRIEF_TEAM = Team(128, 4, 1)  # each block takes one box, which suits a call that memory limits


class Tile(NamedTuple):
    patch: Patch
    team: Team


def applies(problem: Problem, device: DeviceLimits) -> bool:
    return problem.channels_last and window_ring.applies(problem, device)


def choose_tile(problem: Problem) -> Tile:
    assert problem.depthwise is not None
    is_half, is_large = problem.element_bytes == 2, problem.depthwise.taps > MANY_TAPS
    # Two channels fill a 32-bit access in the 16-bit types, but they double the taps in registers.
    lanes = 2 if is_half and not is_large else 1
    narrow, shape = Patch(7, 2, lanes, clips=True), best_shape(*problem.output.shape[2:])
    if problem.depthwise.is_strided:
        return Tile(narrow, BRIEF_TEAM)
    is_tiny = shape == (7, 4) and covers(problem, 7, 7)
    if is_tiny and lanes > 1:
        return Tile(narrow, SMALL_TEAM)
    team = LARGE_TEAM if is_half or is_large else BRIEF_TEAM
    return Tile(Patch(*shape, lanes, clips=is_tiny), team)


def candidates(problem: Problem, device: DeviceLimits) -> Iterator[Plan]:
    rule = choose_tile(problem).patch
    patches = [rule._replace(rows=rows, cols=cols) for rows, cols in ((7, 2), (7, 4), (4, 4))]
    for tile in itertools.product(patches, (LARGE_TEAM, SMALL_TEAM, BRIEF_TEAM)):
        if launch := plan(problem, device, Tile(*tile)):
            yield launch


def plan(problem: Problem, device: DeviceLimits, tile: Tile) -> Plan | None:
    """None if no window fits."""
    assert problem.depthwise is not None
    stage, (patch, team) = problem.depthwise, tile

    def window(down: int, across: int) -> tuple[int, int]:
        return stage.rows.span(down * patch.rows), stage.cols.span(across * patch.cols)

    grid = Box(problem.input.shape[0], *patch.counts(problem))
    patches = Patches(grid, patch.lanes, patch.rows * patch.cols * patch.lanes * stage.taps)
    inputs = Source("input", problem.input, window)
    ring = window_ring.lay_out(problem, device, team, patches, inputs)
    if ring is None:
        return None
    wave = max(1, team.resident * device.multiprocessors // ring.slabs)
    splits = ring.boxes if team.stages == 1 else count_blocks(ring.boxes, wave)
    constants = problem_constants(problem) | patch_constants(problem, patch) | ring.constants()
    constants |= filter_constants(problem) | {"kOutputColPitch": problem.output.strides[3]}
    tiling = ring.arguments(problem.output.shape, splits, ring.shared_bytes())
    return Plan(
        KERNEL,
        constants,
        blocks=ring.slabs * splits,
        threads=ring.threads,
        shared_bytes=ring.shared_bytes(),
        arguments=pack_call(problem) + padded(tiling, MAP_BYTES),
        paths=ring.paths(splits),
        tile=f"patch {patch}, {team}",
        tensor_maps=ring.maps,
    )
