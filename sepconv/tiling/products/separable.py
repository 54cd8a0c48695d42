"""Tiles and launches of kernels/fused_separable.cu."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from sepconv.arguments import index_type, pack_grid, pack_ints, problem_constants
from sepconv.plan import DeviceLimits, Kernel, Plan, paths_taken
from sepconv.problem import Problem
from sepconv.tensor_map import BOX_ALIGNMENT
from sepconv.tiling.arithmetic import ceil_div, even_share, round_up
from sepconv.tiling.patch import MAX_VECTOR, Patch, has_tap_blocks, patch_constants, tap_block
from sepconv.tiling.products import launch, relay
from sepconv.tiling.products.block import (
    MAX_CHUNK_WORDS,
    STEP_WORDS,
    WORD_BYTES,
    Block,
    Engine,
    Layer,
    blocks,
    chunk_sizes,
    modest_block,
)
from sepconv.tiling.products.estimate import Work, patch_instructions
from sepconv.tiling.products.typical import THIN_SIDE
from sepconv.tiling.products.window import Box, Window

PATHS = (
    *launch.PATHS,
    "pixel_window",
    "planar_window",
    "no_window",
    "vector_copies",
    "several_images",
    "tap_blocks",
)
# Rows and columns. Planes are most often a multiple of 4 or of 7.
PATCHES = ((4, 4), (2, 4), (7, 2))
NARROW_PLANE_PATCH = (7, 1)
WIDE_ROW_PATCH = (2, 8)  # a whole vector of 16-bit columns
SPREAD_PATCH = (2, 2)  # for a call that cannot fill the GPU
MAX_TAPS_HELD = 27  # a tap block competes with the sums for registers
PATCH_REGISTERS = 24  # besides its outputs and taps
MIN_SPLIT_CHANNELS = 192  # a narrower tile of output channels repeats too much depthwise work
SHORTLIST = 6


class Tile(NamedTuple):
    block: Block
    patch: Patch

    def __str__(self) -> str:
        return f"{self.block}, patch {self.patch.rows}x{self.patch.cols}"


def ranked(typical: Problem, device: DeviceLimits, engine: Engine) -> list[tuple[float, Tile]]:
    """The tiles whose windows fit, with their estimated microseconds, fastest first."""
    assert typical.depthwise is not None
    layer = Layer.of(typical)
    is_small = typical.output.elements // layer.out_channels < device.multiprocessors * 32
    words = chunk_sizes(layer, MAX_CHUNK_WORDS)
    if typical.depthwise.rows.stride > 1:  # which makes the window large
        words |= chunk_sizes(layer, MAX_CHUNK_WORDS // 2)
    if layer.words % MAX_CHUNK_WORDS and layer.words % (3 * STEP_WORDS) == 0:
        words.add(3 * STEP_WORDS)
    shapes = list(blocks(layer, engine, device, words, 1 if is_small else MIN_SPLIT_CHANNELS))
    patches = _patches(typical, is_small)

    def timed(tiles: Iterator[Tile]) -> list[tuple[float, Tile]]:
        times = (
            (microseconds(typical, device, tile), tile)
            for tile in tiles
            if _has_registers(typical, device, tile)
        )
        return sorted(it for it in times if it[0] < math.inf)

    tiles = (Tile(block, patch) for block in shapes for patch in patches)
    ranking = timed(tiles)
    other_depths = (
        tile._replace(block=tile.block._replace(depth=depth))
        for _, tile in ranking[:SHORTLIST]
        for depth in (1, 3)
    )
    relays = (Tile(block, patch) for block in relay.blocks(typical, engine) for patch in patches)
    return sorted(ranking + timed(other_depths) + timed(relays))


def microseconds(problem: Problem, device: DeviceLimits, tile: Tile) -> float:
    """Infinite if the tile does not fit."""
    best = _best_box(problem, device, _adapted(problem, tile))
    return best[0] if best else math.inf


def modest_tile(problem: Problem, engine: Engine) -> Tile:
    """For a layer that fits no other. If even this window is too large, nothing is staged."""
    return Tile(modest_block(problem, engine), _patch(problem, *SPREAD_PATCH))


def fits(problem: Problem, device: DeviceLimits, tile: Tile) -> bool:
    """Whether the tile's smallest box fits in shared memory, which no batch size changes."""
    tile = _adapted(problem, tile)
    window = Window(problem, *tile)
    return _fits(tile.block, window, Box(1, *tile.patch[:2]), tile.block.room(device))


def plan(kernel: Kernel, problem: Problem, device: DeviceLimits, tile: Tile) -> Plan:
    block, patch = tile = _adapted(problem, tile)
    best = _best_box(problem, device, tile)
    if best is None:
        patch = patch._replace(lanes=1)
    box = best[1] if best else Box(1, 4 * patch.rows, 4 * patch.cols)
    counts, window = box.counts(problem), Window(problem, block, patch)
    constants = problem_constants(problem) | patch_constants(problem, patch) | window.constants()
    if best:  # so that layers with other numbers of channels share the build
        constants["kColPitch"] = 0
    constants |= {
        "Index": index_type(math.prod(counts)),
        "kPlanarInputs": False,
        "kBulkInputs": False,
        "kStagesWindow": best is not None,
    }
    arguments = pack_grid(counts[0], 1, *counts[1:])
    arguments += pack_grid(box.images, 1, box.rows // patch.rows, box.cols // patch.cols)
    arguments += pack_grid(box.images, 1, box.rows, box.cols)
    arguments += window.arguments(box) if best else Window.NO_ARGUMENTS
    tensor_map = window.tensor_map(box) if best else None
    is_copied = best is not None and tensor_map is None
    source = launch.Source(
        tiles=block.tiles(math.prod(counts)),
        intermediate_bytes=_intermediate_bytes(block, box),
        stages=_count_windows(block),
        stage_bytes=window.stage_bytes(box) if best else 0,
        copy_bytes=window.copy_bytes,
        tensor_map=tensor_map,
        constants=constants,
        arguments=arguments + pack_ints(problem.output.shape[0], box.images),
        paths=paths_taken(
            pixel_window=is_copied and not problem.input.is_planar,
            planar_window=is_copied and problem.input.is_planar,
            no_window=best is None,
            vector_copies=is_copied and constants["kCopyVector"] != 1,
            several_images=box.images > 1,
            tap_blocks=has_tap_blocks(constants),
        ),
    )
    return replace(launch.plan(kernel, problem, device, block, source), tile=str(tile))


def _patches(problem: Problem, is_small: bool) -> list[Patch]:
    height, width = problem.output.shape[2:]
    shapes = [it for it in PATCHES if it[0] != 7 or height % 7 == 0]
    if problem.input.is_planar and width % 4 == 0:  # narrow patches would make narrow copies
        shapes = [it for it in shapes if it[1] == 4]
    if problem.input.is_planar and width % 8 == 0 and problem.element_bytes == 2:
        shapes.append(WIDE_ROW_PATCH)
    if height == NARROW_PLANE_PATCH[0]:
        shapes.append(NARROW_PLANE_PATCH)
    if is_small:
        shapes = [SPREAD_PATCH, PATCHES[1]]
    if height == 1:
        shapes.append(WIDE_ROW_PATCH)
    if min(height, width) <= THIN_SIDE:
        shapes = [(min(rows, height), min(cols, width)) for rows, cols in shapes]
    return list(dict.fromkeys(_patch(problem, *shape) for shape in shapes))


def _patch(problem: Problem, rows: int, cols: int) -> Patch:
    """A thread takes a word of channels where they lie together, or else vectors of columns."""
    lanes, vector = (
        (1, MAX_VECTOR) if problem.input.is_planar else (WORD_BYTES // problem.element_bytes, 1)
    )
    patch = Patch(rows, cols, lanes, vector, interleaves=False, max_taps=MAX_TAPS_HELD)
    return patch.fitted(problem)


def _adapted(problem: Problem, tile: Tile) -> Tile:
    """A typical call's tile, for a call whose tensors may be aligned otherwise."""
    return Tile(tile.block.adapted(problem, tile.patch.cols), _patch(problem, *tile.patch[:2]))


def _has_registers(problem: Problem, device: DeviceLimits, tile: Tile) -> bool:
    block, patch = tile
    tap_rows, tap_cols = tap_block(problem, patch)
    values = patch.rows * patch.cols + min(patch.rows, tap_rows) * tap_cols
    needed = max(values * patch.lanes, 40) + PATCH_REGISTERS
    if block.is_relay:
        return needed <= block.relay_registers(holds_inputs=True)[1]
    sums = block.sums if block.chunks > 1 else 0  # with one chunk, they come after the patch
    return sums + needed <= block.registers(device)


def _intermediate_bytes(block: Block, box: Box) -> int:
    return round_up(math.prod(box) * block.input_pitch, BOX_ALIGNMENT)


def _count_windows(block: Block) -> int:
    """Without a relay, a window is free before the product starts."""
    return block.depth + block.is_relay


def _shared_bytes(block: Block, window: Window, box: Box) -> int:
    intermediates = launch.count_intermediates(block) * _intermediate_bytes(block, box)
    return intermediates + _count_windows(block) * window.stage_bytes(box)


def _fits(block: Block, window: Window, box: Box, room: int) -> bool:
    return _shared_bytes(block, window, box) <= room and window.allows(box)


def _best_box(problem: Problem, device: DeviceLimits, tile: Tile) -> tuple[float, Box] | None:
    """Boxes are launch arguments, so each call gets its own."""
    assert problem.depthwise is not None
    block, patch = tile
    window, estimator = Window(problem, block, patch), relay.estimator(problem, device, block)
    outputs, patch_threads = patch.rows * patch.cols, block.chunk_channels // patch.lanes
    instructions = patch_instructions(problem, outputs * patch.lanes, window.patch_loads())
    width = problem.output.shape[3]

    def time_with(box: Box) -> float:
        work = Work(
            tiles=math.prod(box.counts(problem)),
            pixels=math.prod(box),
            shared_bytes=_shared_bytes(block, window, box),
            input_bytes=window.input_bytes(box),
            copy_bytes=window.copy_bytes,
            read_run=window.read_run(box),
            written_run=box.cols * (box.rows if box.cols >= width else 1),
            cuts_rows=box.cols < width,
            bulk_row=window.bulk_row(box),
            patches=math.prod(box) // outputs * patch_threads,
            patch_instructions=instructions,
        )
        return estimator.microseconds(work)

    return min(((time_with(it), it) for it in _boxes(problem, device, tile, window)), default=None)


def _boxes(problem: Problem, device: DeviceLimits, tile: Tile, window: Window) -> Iterator[Box]:
    """For each even split of the width, the largest box whose windows fit."""
    block, patch = tile
    batch, _, height, width = problem.output.shape
    down, across = ceil_div(height, patch.rows), ceil_div(width, patch.cols)
    wave, room = block.wave(device), block.room(device)
    # A small call is spread over the GPU, down to one patch for each thread.
    at_once = ceil_div(block.product_threads * patch.lanes, block.chunk_channels)
    spread = max(at_once, 2 * batch * down * across // wave)
    patches = min(block.pixels // (patch.rows * patch.cols), spread)

    widths = {even_share(across, patches // rows) for rows in range(1, patches + 1)}
    for cols in widths:
        for most in range(patches // cols, 0, -1):
            rows = even_share(down, most)
            box = Box(1, rows * patch.rows, cols * patch.cols)
            if most >= 2 * rows:  # images share a box while that leaves no multiprocessor idle
                spare = ceil_div(math.prod(box.counts(problem)), wave)
                box = box._replace(images=even_share(batch, min(most // rows, spare)))
            if _fits(block, window, box, room):
                yield box
                break
