"""Launches of kernels/tiled_depthwise.cu.

The image's size only picks one of a few shapes, and the layer decides the rest of the tile. So a
layer needs at most one build for each shape, however its images vary.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from sepconv.arguments import pack_call, pack_grid, problem_constants
from sepconv.plan import Kernel, Plan, paths_taken
from sepconv.problem import VECTOR_BYTES, Axis, Problem
from sepconv.tiling.arithmetic import (
    SECTOR_BYTES,
    WARP_SIZE,
    ceil_div,
    even_share,
    largest_divisor,
    round_up,
)
from sepconv.tiling.axis import MAX_SHARING_DILATION, count_patches

KERNEL = Kernel(
    "tiled_depthwise",
    "tiled_depthwise.cu",
    "TiledDepthwise",
    paths=(
        "several_tiles",
        "tap_blocks",
        "channels_last",
        "vector_loads",
        "channel_vectors",
        "spaced_rows",
        "spaced_cols",
    ),
    tuned=True,
)


class Shape(NamedTuple):
    """A box's plane, as threads down and across, and the rows that each of them owns."""

    down: int
    thread_rows: int
    cols: int


# Planes are mostly 7 or 8 times a power of two. A warp lies along the dense axis, so NCHW boxes
# are wide, and NHWC boxes leave most of their threads for the channels.
NCHW_SHAPES = (
    *(Shape(1, 1, 64), Shape(1, 4, 64), Shape(1, 4, 4), Shape(2, 10, 20)),
    *(Shape(1, 7, 7), Shape(2, 7, 14), Shape(4, 7, 28), Shape(4, 7, 56)),
    *(Shape(1, 8, 8), Shape(2, 8, 16), Shape(4, 8, 32), Shape(4, 8, 64)),
)
NHWC_SHAPES = (
    *(Shape(1, 1, 32), Shape(1, 4, 4), Shape(2, 5, 10)),
    *(Shape(1, 7, 7), Shape(1, 7, 14), Shape(2, 7, 14)),
    *(Shape(1, 8, 8), Shape(1, 8, 16), Shape(2, 8, 32)),
)
THREADS = 256
RESIDENT_THREADS = 512  # on a multiprocessor, which leaves 128 registers for each
MAX_LANES = 4  # with eight rows, 32 sums a thread
TALL_TAP_ROWS = 9  # a taller filter holds so many inputs in registers that it takes half the lanes
SHARED_BYTES = 48 * 1024  # fits every supported GPU
ROOMY_SHARED_BYTES = 24 * 1024  # a larger block is halved, so that more of them overlap
MAX_TAP_ROWS = 64  # a column of taps is unrolled
MAX_RUN_ROWS, MAX_RUN_BYTES = 18, 160  # a run of loads waits in registers

# Rough instruction counts. They only rank the shapes.
BYTE_COST, TAP_COST, MULTIPLY_ADD_COST, THREAD_COST = 4, 12, 2, 100


@dataclass(frozen=True)
class Side:
    """The rows or the columns of a box."""

    axis: Axis
    outputs: int
    taps: int  # applied from one halo
    step: int  # between its outputs

    @property
    def tap_reach(self) -> int:
        return (self.taps - 1) * self.axis.dilation // self.step

    @property
    def output_reach(self) -> int:
        return (self.outputs - 1) * self.axis.stride

    @property
    def halo(self) -> int:
        return self.output_reach + self.tap_reach + 1

    @property
    def boxes(self) -> int:
        return count_patches(self.axis.outputs, self.outputs, self.step)

    def with_fewer_taps(self) -> "Side":
        # No more taps than bytes can fit, and the bound keeps the search for a divisor short.
        return replace(self, taps=largest_divisor(self.axis.taps, min(self.taps - 1, SHARED_BYTES)))


@dataclass(frozen=True)
class Tile:
    rows: Side
    cols: Side
    channels: int
    thread_rows: int
    lanes: int

    @property
    def name(self) -> str:
        box = f"{self.channels}x{self.rows.outputs}x{self.cols.outputs}"
        return f"box {box}, thread {self.lanes}x{self.thread_rows}"

    @property
    def threads(self) -> int:
        outputs = self.channels * self.rows.outputs * self.cols.outputs
        return outputs // (self.lanes * self.thread_rows)

    @property
    def taps(self) -> int:
        return self.rows.taps * self.cols.taps

    def shared_bytes(self, element_bytes: int) -> int:
        halo = self.channels * self.rows.halo * self.cols.halo * element_bytes
        return round_up(halo, VECTOR_BYTES) + 4 * (self.channels + self.lanes) * self.taps


def choose_tile(problem: Problem) -> Tile:
    return _fit(problem, _ranked_shapes(problem)[0])


def candidate_tiles(problem: Problem) -> list[Tile]:
    """The most promising shapes, and the first two of them with other threads and lanes."""

    def tiles() -> Iterator[Tile]:
        shapes = _ranked_shapes(problem)
        yield from (_fit(problem, shape) for shape in shapes[:4])
        for shape in shapes[:2]:
            yield _fit(problem, shape, THREADS // 2)
            yield _fit(problem, shape, 2 * THREADS)
            yield _fit(problem, shape, lanes=MAX_LANES // 2)
            yield _fit(problem, Shape(2 * shape.down, ceil_div(shape.thread_rows, 2), shape.cols))

    return list({tile.name: tile for tile in tiles()}.values())


def _ranked_shapes(problem: Problem) -> list[Shape]:
    shapes = NHWC_SHAPES if problem.channels_last else NCHW_SHAPES
    return sorted(shapes, key=lambda shape: _cost(problem, _fit(problem, shape)))


def _cost(problem: Problem, tile: Tile) -> float:
    """The work for one image, idle threads and inputs that neighbouring boxes reload included."""
    assert problem.depthwise is not None
    channel_boxes = ceil_div(problem.output.shape[1], tile.channels)
    dense_run, dense_boxes = (
        (tile.channels, channel_boxes)
        if problem.channels_last
        else (tile.cols.halo, tile.cols.boxes)
    )
    run_bytes = dense_run * problem.element_bytes + (SECTOR_BYTES if dense_boxes > 1 else 0)
    halo_bytes = tile.channels * tile.rows.halo * tile.cols.halo / dense_run * run_bytes
    threads = round_up(tile.threads, WARP_SIZE)
    per_tap_block = (
        BYTE_COST * halo_bytes
        + TAP_COST * tile.taps * tile.channels
        + MULTIPLY_ADD_COST * tile.taps * threads * tile.thread_rows * tile.lanes
        + THREAD_COST * max(threads, THREADS // 2)
    )
    tap_blocks = problem.depthwise.taps // tile.taps
    return channel_boxes * tile.rows.boxes * tile.cols.boxes * tap_blocks * per_tap_block


def _fit(problem: Problem, shape: Shape, threads: int = THREADS, lanes: int = MAX_LANES) -> Tile:
    """The layer's tile of this shape. Nothing here may depend on the batch or the image's size."""
    assert problem.depthwise is not None
    rows, cols = problem.depthwise.rows, problem.depthwise.cols
    channels, element_bytes = problem.output.shape[1], problem.element_bytes
    if rows.taps > TALL_TAP_ROWS:
        lanes //= 2
    lanes = math.gcd(lanes, channels) if problem.channels_last else 1
    vector = max(lanes, _load_vector(problem))

    def channel_share(most: int) -> int:
        # Whole sectors where there is room, so that two blocks do not fetch the same one
        sector = SECTOR_BYTES // element_bytes
        unit = sector if problem.channels_last and sector <= most < channels else vector
        return unit * even_share(ceil_div(channels, unit), most // unit)

    # A strided filter needs more of the halo for each output.
    thread_rows = ceil_div(shape.thread_rows, min(rows.stride, 2))
    tap_rows = largest_divisor(rows.taps, MAX_TAP_ROWS)
    tile = Tile(
        Side(rows, shape.down * thread_rows, tap_rows, _spacing(rows)),
        # Spaced columns would scatter every access of an NCHW tensor.
        Side(cols, shape.cols, cols.taps, _spacing(cols) if problem.channels_last else 1),
        channel_share(threads // (shape.down * shape.cols) * lanes),
        thread_rows,
        lanes,
    )
    if tile.shared_bytes(element_bytes) > ROOMY_SHARED_BYTES * threads // THREADS:
        narrower = replace(tile, channels=channel_share(tile.channels // 2))
        if 3 * narrower.threads > threads:
            tile = narrower
    while tile.shared_bytes(element_bytes) > SHARED_BYTES:
        tile = _shrunk(tile, channel_share(tile.channels // 2))
    return tile


def _shrunk(tile: Tile, fewer_channels: int) -> Tile:
    rows, cols = tile.rows, tile.cols
    # Columns of taps share no reads, so they are the cheapest thing to part.
    if cols.tap_reach > cols.output_reach:
        return replace(tile, cols=cols.with_fewer_taps())
    if fewer_channels < tile.channels:
        return replace(tile, channels=fewer_channels)
    if cols.halo >= rows.halo:
        return replace(tile, cols=replace(cols, outputs=ceil_div(cols.outputs, 2)))
    if rows.tap_reach > rows.output_reach:
        return replace(tile, rows=rows.with_fewer_taps())
    outputs = ceil_div(rows.outputs, 2)
    thread_rows = largest_divisor(outputs, tile.thread_rows)
    return replace(tile, rows=replace(rows, outputs=outputs), thread_rows=thread_rows)


def _spacing(axis: Axis) -> int:
    return axis.dilation if axis.taps > 1 and axis.dilation <= MAX_SHARING_DILATION else 1


def _load_vector(problem: Problem) -> int:
    """How many neighbouring channels one load can stage."""
    if not problem.channels_last or problem.multiplier != 1:
        return 1
    # The image stride counts even in a batch of one, or the batch would change the build.
    return math.gcd(problem.input.vector_along(1, problem.element_bytes), problem.input.strides[0])


def plan(problem: Problem, tile: Tile) -> Plan:
    batch, channels = problem.output.shape[:2]
    rows, cols, vector = tile.rows, tile.cols, _load_vector(problem)
    boxes = (batch, ceil_div(channels, tile.channels), rows.boxes, cols.boxes)

    # Columns of the halo are cut into enough runs to give most threads one.
    runs = max(1, tile.threads // (tile.channels // vector * cols.halo))
    longest_run = min(MAX_RUN_ROWS, MAX_RUN_BYTES // (vector * problem.element_bytes))
    run_rows = even_share(rows.halo, min(ceil_div(rows.halo, runs), longest_run))
    constants = problem_constants(problem) | {
        "kTileChannels": tile.channels,
        "kTileRows": rows.outputs,
        "kTileCols": cols.outputs,
        "kRowStep": rows.step,
        "kColStep": cols.step,
        "kThreadRows": tile.thread_rows,
        "kLanes": tile.lanes,
        "kTapRows": rows.taps,
        "kTapCols": cols.taps,
        "kLoadVector": vector,
        "kRunRows": run_rows,
        "kMinBlocks": max(1, RESIDENT_THREADS // round_up(tile.threads, WARP_SIZE)),
    }
    return Plan(
        KERNEL,
        constants,
        blocks=math.prod(boxes),
        threads=tile.threads,
        shared_bytes=tile.shared_bytes(problem.element_bytes),
        arguments=pack_call(problem) + pack_grid(*boxes),
        paths=paths_taken(
            several_tiles=rows.boxes > 1 and cols.boxes > 1,
            tap_blocks=(rows.taps, cols.taps) != (rows.axis.taps, cols.axis.taps),
            channels_last=problem.channels_last,
            vector_loads=vector > 1,
            channel_vectors=tile.lanes > 1,
            spaced_rows=rows.step > 1,
            spaced_cols=cols.step > 1,
        ),
        tile=tile.name,
    )
