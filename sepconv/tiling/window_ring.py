"""The slabs, boxes and stages of kernels/window_ring.cuh."""

import math
from collections.abc import Callable
from typing import NamedTuple

from sepconv.arguments import MAX_AXIS, pack_divisor, pack_grid, pack_ints, padded
from sepconv.plan import Constants, DeviceLimits, paths_taken
from sepconv.problem import VECTOR_BYTES, Axis, Problem, View
from sepconv.tensor_map import BOX_ALIGNMENT, MAP_BYTES, MapAxis, TensorMap, map_tensor
from sepconv.tiling.arithmetic import SCHEDULERS, WARP_SIZE, ceil_div, even_share, round_up
from sepconv.tiling.patch import FEW_TAPS
from sepconv.tiling.slab import tap_pitch, taps_bytes

PATHS = ("strided", "several_slabs", "several_images", "several_boxes")
FILTER_SIDES = range(3, 8)
MAX_STRIDE = 2
MIN_CHANNELS = 32  # a narrower pixel is too short a run for a bulk copy
SLAB_THREADS = range(16, 41)
PART_WARP_COST = 1.08  # of a slab that is not one warp
SHAPE_COSTS = {(7, 4): 1, (5, 5): 1.02, (4, 4): 1.08}  # of a pixel; small patches have more halo
COUNTER_BYTES = 8
# In cycles
MULTIPLY_ADD = 2  # of a warp, with its share of all other instructions
PIXEL_COPY = 6


class Team(NamedTuple):
    """What a build allows a block."""

    threads: int
    resident: int  # blocks on a multiprocessor
    stages: int

    def __str__(self) -> str:
        return "{} threads, {} resident, {} stages".format(*self)


class Source(NamedTuple):
    """A tensor whose windows are staged."""

    operand: str
    view: View
    extent: Callable[[int, int], tuple[int, int]]  # under this many patches down and across


class Box(NamedTuple):
    """In patches"""

    images: int
    rows: int
    cols: int


class Patches(NamedTuple):
    grid: Box
    lanes: int
    multiply_adds: int  # of one


class Ring(NamedTuple):
    problem: Problem
    team: Team
    patches: Patches
    slab_threads: int
    box: Box
    maps: tuple[TensorMap, ...]

    @property
    def slabs(self) -> int:
        return ceil_div(self.problem.input.shape[1], self.slab_threads * self.patches.lanes)

    @property
    def counts(self) -> Box:
        return Box(*map(ceil_div, self.patches.grid, self.box))

    @property
    def boxes(self) -> int:
        return math.prod(self.counts)

    @property
    def threads(self) -> int:
        return math.prod(self.box) * self.slab_threads

    def cycles(self, device: DeviceLimits) -> float:
        """Good enough to rank boxes. Their arithmetic and their copies overlap imperfectly."""
        warps = max(SCHEDULERS, ceil_div(self.threads, WARP_SIZE)) + 1  # one for the barrier
        arithmetic = warps / SCHEDULERS * self.patches.multiply_adds * MULTIPLY_ADD
        copies = PIXEL_COPY * sum(math.prod(it.box[1:]) for it in self.maps)
        rounds = ceil_div(self.boxes * self.slabs, device.multiprocessors)
        return rounds * math.hypot(arithmetic, copies)

    def shared_bytes(self, reused: int = 0) -> int:
        """After its last box, the kernel may take the first `reused` for something else."""
        stages_end = self._first_stage + self.team.stages * self._stage_bytes
        return max(stages_end, round_up(reused, COUNTER_BYTES)) + self.team.stages * COUNTER_BYTES

    def constants(self) -> Constants:
        return {
            "kSlabThreads": self.slab_threads,
            "kTapPitch": tap_pitch(self.slab_threads, self.patches.lanes),
            "kStages": self.team.stages,
            "kMaxThreads": self.team.threads,
            "kMinBlocks": self.team.resident,
        }

    def paths(self, splits: int) -> frozenset[str]:
        assert self.problem.depthwise is not None
        return paths_taken(
            strided=self.problem.depthwise.is_strided,
            several_slabs=self.slabs > 1,
            several_images=self.box.images > 1,
            several_boxes=self.boxes > splits * self.team.stages,
        )

    def arguments(self, end: tuple[int, ...], splits: int, shared_bytes: int) -> bytes:
        """Room for the maps, then a RingLayout and each RingWindow. Patches stop at `end`."""
        grids = (pack_grid(it.images, 1, it.rows, it.cols) for it in (self.counts, self.box))
        counters = shared_bytes - self.team.stages * COUNTER_BYTES
        layout = b"".join(grids) + pack_ints(*end) + pack_divisor(self.slabs)
        layout += pack_ints(splits, self.box.images, self._stage_bytes, self._first_stage, counters)
        packed, offset = bytes(len(self.maps) * MAP_BYTES) + padded(layout), 0
        for it in self.maps:
            packed += pack_ints(offset, _bytes(it), math.prod(it.box[:3]), math.prod(it.box[:2]))
            offset += round_up(_bytes(it), BOX_ALIGNMENT)
        return packed

    @property
    def _first_stage(self) -> int:
        filters = taps_bytes(self.problem, self.slab_threads, self.patches.lanes)
        return round_up(filters, BOX_ALIGNMENT)

    @property
    def _stage_bytes(self) -> int:
        return sum(round_up(_bytes(it), BOX_ALIGNMENT) for it in self.maps)


def applies(problem: Problem, device: DeviceLimits) -> bool:
    """Smaller filters are at the memory floor without it, and larger ones mostly halo."""
    assert problem.depthwise is not None

    def suits(axis: Axis) -> bool:
        return axis.taps in FILTER_SIDES and axis.stride <= MAX_STRIDE and axis.dilation == 1

    stage, views = problem.depthwise, (problem.input, problem.output)
    return (
        device.has_warpgroups
        and stage.taps > FEW_TAPS
        and suits(stage.rows)
        and suits(stage.cols)
        and problem.multiplier == 1
        and problem.input.shape[1] >= MIN_CHANNELS
        and all(it.has_whole_vectors(1, problem.element_bytes) for it in views)
    )


def best_shape(height: int, width: int) -> tuple[int, int]:
    """The patch that covers this plane at the least cost"""

    def cost(shape: tuple[int, int]) -> float:
        return round_up(height, shape[0]) * round_up(width, shape[1]) * SHAPE_COSTS[shape]

    return min(SHAPE_COSTS, key=cost)


def lay_out(
    problem: Problem, device: DeviceLimits, team: Team, patches: Patches, *sources: Source
) -> Ring | None:
    """With the fastest box, if any fits."""
    slab_threads = _choose_slab(problem, team, patches.lanes)
    rings = []
    for box in _boxes(patches.grid, team.threads // slab_threads):
        maps = [_map(problem, it, box, slab_threads * patches.lanes) for it in sources]
        ring = Ring(problem, team, patches, slab_threads, box, tuple(filter(None, maps)))
        fits = ring.shared_bytes() <= device.shared_bytes_for(team.resident)
        if all(maps) and fits and ring.boxes <= MAX_AXIS:
            rings.append(ring)
    return min(rings, key=lambda it: it.cycles(device), default=None)


def _choose_slab(problem: Problem, team: Team, lanes: int) -> int:
    """The width that leaves the fewest threads idle. A bulk copy takes whole vectors."""
    needed = problem.input.shape[1] // lanes

    def cost(threads: int) -> float:
        busy = team.threads // threads * threads
        in_warps = round_up(busy, WARP_SIZE) / busy
        return (
            round_up(needed, threads) * in_warps * (1 if threads == WARP_SIZE else PART_WARP_COST)
        )

    vector = VECTOR_BYTES // (lanes * problem.element_bytes)
    return min((it for it in reversed(SLAB_THREADS) if it % vector == 0), key=cost)


def _boxes(grid: Box, most: int) -> list[Box]:
    return sorted(
        {
            Box(*map(even_share, grid, (images, rows, cols)))
            for cols in range(1, most + 1)
            for rows in range(1, most // cols + 1)
            for images in range(1, most // (rows * cols) + 1)
        }
    )


def _map(problem: Problem, source: Source, box: Box, channels: int) -> TensorMap | None:
    view, extents = source.view, (box.images, channels, *source.extent(box.rows, box.cols))
    axes = [MapAxis(view.shape[i], view.strides[i], extents[i]) for i in (1, 3, 2, 0)]
    return map_tensor(source.operand, problem, view, axes, as_factor=False)


def _bytes(tensor_map: TensorMap) -> int:
    return math.prod(tensor_map.box) * tensor_map.strides[0]
