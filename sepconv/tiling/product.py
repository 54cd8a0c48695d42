"""Launches of the kernels built on kernels/block_product.cuh."""

import math
from dataclasses import replace
from typing import NamedTuple

from sepconv.arguments import (
    MAX_AXIS,
    index_type,
    pack_call,
    pack_divisor,
    pack_grid,
    problem_constants,
)
from sepconv.plan import Constants, DeviceLimits, Kernel, Plan, paths_taken
from sepconv.problem import Problem
from sepconv.tiling.arithmetic import (
    WARP_SIZE,
    ceil_div,
    even_share,
    power_of_two_above,
    round_up,
)
from sepconv.tiling.patch import FEW_TAPS, Patch, patch_constants, patch_paths

# The shape of kernels/warp_product.cuh
TILE_CHANNELS = 16
WARP_PIXELS = 32
STEP_WORDS = 8
SKEW_WORDS = 4
RUN_PIXELS = 4

MAX_WARP_TILES = 4  # 64 sums a thread
MAX_CHANNEL_TILES = 16  # 256 output channels a block
CHUNK_WORDS = 32
LONG_CHUNK_WORDS = 64  # where it saves the second chunk, or many warps share it
MAX_FUSED_BLOCK_TAPS = 27  # a tap block competes with the sums for registers
# Warps along the channels: (warps along the pixels, blocks on a multiprocessor)
BLOCKS = {1: (4, 4), 2: (4, 2), 4: (2, 2)}  # 128 registers a thread
ROOMY_BLOCKS = {1: (4, 3), 2: (3, 2), 4: (3, 1)}  # 168
# More tiles a block would save staging weights, but long-lived blocks drift apart until the halo
# that one has read is no longer in the L2 cache for its neighbour.
BLOCK_TILES = 4

PATHS = (
    "vector_loads",
    "vector_stores",
    "vector_weights",
    "one_chunk",
    "kept_weights",
    "streamed_weights",
    "channel_tiles",
    "several_tiles_per_block",
    "dense_channels",
    "prefetches",
)


class Tile(NamedTuple):
    patch: Patch
    warp_tiles: int  # of 16 output channels
    channel_warps: int
    pixel_warps: int
    chunk_words: int
    items_in_flight: int
    resident_blocks: int  # on each multiprocessor
    block_tiles: int  # roughly how many tiles of pixels one block works through
    prefetches: bool

    @property
    def channels(self) -> int:
        return self.channel_warps * self.warp_tiles * TILE_CHANNELS

    @property
    def pixels(self) -> int:
        return self.pixel_warps * WARP_PIXELS


def can_use_tensor_cores(problem: Problem, device: DeviceLimits) -> bool:
    assert problem.pointwise is not None
    return device.has_tensor_cores and (problem.element_bytes == 2 or problem.pointwise.tf32)


def words_of(problem: Problem, tensor_cores: bool) -> int:
    """The length of the sum, in operand words."""
    return ceil_div(problem.intermediate.shape[1], _word_channels(problem, tensor_cores))


def _word_channels(problem: Problem, tensor_cores: bool) -> int:
    return 2 if tensor_cores and problem.element_bytes == 2 else 1


def choose_tile(problem: Problem, device: DeviceLimits, tensor_cores: bool) -> Tile:
    """One block covers as many output channels as it can, so that its inputs are staged once."""
    tiles = even_share(ceil_div(problem.output.shape[1], TILE_CHANNELS), MAX_CHANNEL_TILES)
    channel_warps = power_of_two_above(ceil_div(tiles, MAX_WARP_TILES))
    warp_tiles = ceil_div(tiles, channel_warps)

    words = words_of(problem, tensor_cores)
    takes_long_chunks = channel_warps > 2 or (channel_warps > 1 and words <= LONG_CHUNK_WORDS)
    most_words = LONG_CHUNK_WORDS if takes_long_chunks else CHUNK_WORDS
    has_one_chunk = words <= most_words

    # With several chunks, the sums stay in registers while each chunk is staged.
    is_crowded = not has_one_chunk and warp_tiles > MAX_WARP_TILES // 2
    shapes = ROOMY_BLOCKS if _needs_room(problem, device, tensor_cores, is_crowded) else BLOCKS
    pixel_warps, blocks = shapes[channel_warps]

    # Where stores outweigh loads, a block spends most of its time with no load in flight. A lone
    # pointwise stage issues all of its loads at once, so it takes more stores to starve it.
    expansion = problem.output.shape[1] / problem.intermediate.shape[1]
    prefetches = has_one_chunk and expansion > (1 if problem.depthwise else 2)
    patch, in_flight = _choose_items(problem, tensor_cores, is_crowded, prefetches)
    chunk_words = round_up(even_share(words, most_words), STEP_WORDS)
    warps = (warp_tiles, channel_warps, pixel_warps)
    tile = Tile(patch, *warps, chunk_words, in_flight, blocks, BLOCK_TILES, prefetches)
    while sum(_buffer_bytes(tile)) > device.block_shared_bytes:
        tile = tile._replace(chunk_words=round_up(tile.chunk_words // 2, STEP_WORDS))
    return tile


def _needs_room(
    problem: Problem, device: DeviceLimits, tensor_cores: bool, is_crowded: bool
) -> bool:
    """Whether 128 registers would spill. From sm_100 on, the same code takes more of them."""
    if device.architecture >= 100:
        return is_crowded or not tensor_cores
    is_tf32 = tensor_cores and problem.element_bytes == 4
    return is_crowded and problem.depthwise is not None and not is_tf32


def _choose_items(
    problem: Problem, tensor_cores: bool, is_crowded: bool, prefetches: bool
) -> tuple[Patch, int]:
    """What a thread stages at a time, and how many of those it may load at once."""
    word_channels = _word_channels(problem, tensor_cores)
    if problem.depthwise is None:
        return Patch(1, RUN_PIXELS), 8 // word_channels if is_crowded else 8
    # A word of two channels takes two patches, so each has half the rows.
    most_rows = RUN_PIXELS // word_channels
    rows = min(most_rows, power_of_two_above(problem.output.shape[2]))
    is_small = problem.depthwise.taps <= FEW_TAPS and problem.depthwise.rows.stride == 1
    has_room = word_channels == 1 or problem.output.shape[1] > MAX_WARP_TILES * TILE_CHANNELS
    in_flight = 2 if prefetches and is_small and has_room and not problem.channels_last else 1
    return Patch(rows, RUN_PIXELS, interleaves=False).fitted(problem), in_flight


def _buffer_bytes(tile: Tile) -> tuple[int, int]:
    """The shared memory for one chunk of inputs, and for one of weights."""
    words = tile.chunk_words
    return 4 * words * (tile.pixels + SKEW_WORDS), 4 * tile.channels * (words + SKEW_WORDS)


def plan(
    kernel: Kernel, problem: Problem, device: DeviceLimits, tile: Tile, tensor_cores: bool
) -> Plan:
    problem = _with_planes_as_rows(problem)
    output = problem.output
    batch, out_channels, height, width = output.shape
    patch = tile.patch
    patches = (batch, 1, ceil_div(height, patch.rows), ceil_div(width, patch.cols))
    pixel_tiles = ceil_div(math.prod(patches), tile.pixels // (patch.rows * patch.cols))
    channel_tiles = ceil_div(out_channels, tile.channels)
    wave = max(1, device.multiprocessors * tile.resident_blocks // channel_tiles)
    pixel_blocks = min(pixel_tiles, wave * max(1, pixel_tiles // (wave * tile.block_tiles)))

    chunks = ceil_div(words_of(problem, tensor_cores), tile.chunk_words)
    input_bytes, chunk_bytes = _buffer_bytes(tile)
    budget = device.shared_bytes_for(tile.resident_blocks)
    keeps_weights = chunks == 1 or input_bytes + chunks * chunk_bytes <= budget

    store_vector = math.gcd(output.vector_along(3, problem.element_bytes), patch.cols, RUN_PIXELS)
    assert problem.pointwise is not None
    weight_vector = min(
        problem.pointwise.weight.vector_along(1, problem.element_bytes),
        4 * _word_channels(problem, tensor_cores),
    )
    dense_channels = problem.input.strides[1] == 1 and not problem.input.is_dense_along(3)
    constants = problem_constants(problem) | _source_constants(problem, patch)
    constants |= {
        "Index": index_type(math.prod(patches)),
        "kChannelsLast": output.strides[1] == 1,
        "kTensorCores": tensor_cores,
        "kWarpTiles": tile.warp_tiles,
        "kChannelWarps": tile.channel_warps,
        "kPixelWarps": tile.pixel_warps,
        "kChunkWords": tile.chunk_words,
        "kSingleChunk": chunks == 1,
        "kKeepsWeights": keeps_weights,
        "kDenseChannels": dense_channels,
        "kItemsInFlight": tile.items_in_flight,
        "kStoreVector": store_vector,
        "kWeightVector": weight_vector,
        "kPrefetches": tile.prefetches,
        "kMinBlocks": tile.resident_blocks,
    }
    paths = dict.fromkeys(patch_paths(constants) if problem.depthwise else (), True)
    paths |= {
        "vector_loads": constants["kLoadVector"] != 1,
        "vector_stores": store_vector > 1,
        "vector_weights": weight_vector > 1,
        "one_chunk": chunks == 1,
        "kept_weights": chunks > 1 and keeps_weights,
        "streamed_weights": not keeps_weights,
        "channel_tiles": channel_tiles > 1,
        "several_tiles_per_block": pixel_blocks < pixel_tiles,
        "dense_channels": dense_channels,
        "prefetches": tile.prefetches and pixel_blocks < pixel_tiles,
    }
    return Plan(
        kernel,
        constants,
        blocks=pixel_blocks * channel_tiles,
        threads=tile.channel_warps * tile.pixel_warps * WARP_SIZE,
        shared_bytes=input_bytes + chunk_bytes * (chunks if keeps_weights else 1),
        arguments=pack_call(problem) + pack_grid(*patches) + pack_divisor(channel_tiles),
        paths=paths_taken(**paths),
    )


def _source_constants(problem: Problem, patch: Patch) -> Constants:
    if problem.depthwise:
        # In NHWC a thread keeps to one word of channels, and holds the taps of all of them.
        filters = 4 // problem.element_bytes if problem.channels_last else 1
        patch = patch._replace(max_taps=MAX_FUSED_BLOCK_TAPS // filters)
        return patch_constants(problem, patch)
    return {
        "kPatchRows": 1,
        "kPatchCols": patch.cols,
        "kColPitch": int(problem.input.is_dense_along(3)),
        "kLoadVector": math.gcd(problem.input.vector_along(3, problem.element_bytes), patch.cols),
    }


def _with_planes_as_rows(problem: Problem) -> Problem:
    """A lone pointwise stage has no use for rows, and one long row allows wider vectors."""
    pointwise, output = problem.pointwise, problem.output.as_one_row()
    assert pointwise is not None and output is not None
    input = problem.input.as_one_row()
    residual = pointwise.residual and pointwise.residual.as_one_row()
    keeps_rows = (
        input is None or (pointwise.residual and not residual) or output.shape[3] > MAX_AXIS
    )
    if problem.depthwise or keeps_rows:
        return problem
    assert input is not None
    pointwise = replace(pointwise, residual=residual)
    return replace(problem, input=input, pointwise=pointwise, given_output=output)
