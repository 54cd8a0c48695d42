"""The shape of a block, as in kernels/product_shape.cuh, and the shapes worth considering."""

import itertools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from sepconv.plan import DeviceLimits
from sepconv.problem import VECTOR_BYTES, Problem
from sepconv.tiling.arithmetic import WARP_SIZE, ceil_div, even_share, round_up

GROUP_THREADS = 128
GROUP_PIXELS = 64
WORD_BYTES = 4
STEP_WORDS = 8
ROW_BYTES = 128  # of weights, in a chunk
MAX_CHUNK_WORDS = ROW_BYTES // WORD_BYTES
SWIZZLE_BYTES = 8 * ROW_BYTES
ALL_COUNTERS_BYTES = 128
# The sizes of kernels/product_store.cuh
SLICE_CHANNELS = 16
MAX_PLANE_VECTOR = 4
WARP_OUTPUT_BYTES = 8 * (128 + VECTOR_BYTES)

REGISTERS = 65536  # of a multiprocessor
MAX_REGISTERS = 255  # of a thread
ADDRESS_REGISTERS = 40  # besides the sums and the fragments
FRAGMENT_REGISTERS = 12  # for a tile of pixels; a warpgroup product holds a whole chunk's
COPY_REGISTERS = 40  # for a relay's thread that holds nothing of what it copies
RELAY_ADDRESS_REGISTERS = 32  # for a thread that only multiplies and stores
MARGIN_REGISTERS = 32  # the counts are Hopper's, and other GPUs take more
# (groups along the pixels, groups along the channels, tiles of 16 pixels a warp)
ARRANGEMENTS = ((1, 1, 1), (1, 1, 2), (2, 1, 1), (2, 1, 2), (4, 1, 1), (1, 2, 1), (1, 2, 2))
GROUP_CHANNELS = (32, 64, 96, 128, 192, 256)  # at most
# Threads on a multiprocessor. Copies run ahead, so more would only cost registers.
RESIDENT_THREADS = (256, 384, 512)

Engine = Literal["warpgroups", "warps", "cuda_cores"]  # wgmma, mma.sync, or neither


class Layer(NamedTuple):
    """What the product's shape depends on."""

    size: int  # of an element
    words: int  # the length of the sum
    out_channels: int
    stores_pixels: bool  # NHWC, or a plane of one pixel
    store_vector: int

    @staticmethod
    def of(problem: Problem) -> "Layer":
        output, size = problem.output, problem.element_bytes
        words = ceil_div(problem.intermediate.shape[1] * size, WORD_BYTES)
        if not output.is_planar:
            return Layer(size, words, output.shape[1], True, output.vector_along(1, size))
        vector = min(output.vector_along(3, size), MAX_PLANE_VECTOR)
        return Layer(size, words, output.shape[1], False, vector)

    def splits(self, unit_bytes: int) -> bool:
        """Whether some dense rows of its inputs and weights start within such a unit of memory."""
        return self.words * WORD_BYTES % unit_bytes > 0

    @property
    def run(self) -> int:
        """The neighbouring output channels that a thread holds."""
        return max(2, self.store_vector) if self.stores_pixels else 2


class Block(NamedTuple):
    layer: Layer
    engine: Engine
    pixel_groups: int
    channel_groups: int
    warp_tiles: int
    group_channels: int
    chunk_words: int
    resident: int  # blocks on each multiprocessor
    depth: int = 2  # chunks on their way
    copy_groups: int = 0  # further groups, which make it a kernels/relay_product.cuh
    paired_blocks: int = 1  # 2 if neighbouring blocks share their copies of the weights

    def __str__(self) -> str:
        relay = f", {self.copy_groups} copying" + ", paired" * (self.paired_blocks > 1)
        return (
            f"{self.pixel_groups}x{self.channel_groups} groups of "
            f"{self.warp_tiles * GROUP_PIXELS}x{self.group_channels}, "
            f"{self.depth} chunks of {self.chunk_words}, {self.resident} resident"
        ) + (relay if self.is_relay else "")

    def adapted(self, problem: Problem, box_cols: int = MAX_PLANE_VECTOR) -> "Block":
        """This block with the stores that suit a call, whose output may lie in another way."""
        layer = Layer.of(problem)
        # A vector must stay within a thread's channels, or within a row of its box.
        room = self.group_channels // 4 if layer.stores_pixels else box_cols
        return self._replace(layer=layer._replace(store_vector=math.gcd(layer.store_vector, room)))

    @property
    def copies_in_bulk(self) -> bool:
        """Where the tensors allow it. The GPUs with warpgroup products have bulk copies too."""
        return self.engine == "warpgroups"

    @property
    def is_relay(self) -> bool:
        return self.copy_groups > 0

    @property
    def product_threads(self) -> int:
        return self.pixel_groups * self.channel_groups * GROUP_THREADS

    @property
    def threads(self) -> int:
        return self.product_threads + self.copy_groups * GROUP_THREADS

    @property
    def pixels(self) -> int:
        return self.pixel_groups * self.warp_tiles * GROUP_PIXELS

    @property
    def channels(self) -> int:
        return self.channel_groups * self.group_channels

    @property
    def channel_tiles(self) -> int:
        return ceil_div(self.layer.out_channels, self.channels)

    @property
    def chunks(self) -> int:
        return ceil_div(self.layer.words, self.chunk_words)

    @property
    def chunk_channels(self) -> int:
        return self.chunk_words * WORD_BYTES // self.layer.size

    @property
    def input_pitch(self) -> int:
        """The bytes from one pixel's inputs to the next's, unless they are planar or swizzled."""
        return self.chunk_words * WORD_BYTES + VECTOR_BYTES

    @property
    def sums(self) -> int:
        """Of a thread"""
        return self.warp_tiles * self.group_channels // 2

    @property
    def output_bytes(self) -> int:
        """The shared memory that outputs pass through."""
        if not self.layer.stores_pixels:
            teams = self.pixel_groups if self.is_relay else 1
            return self.channel_groups * SLICE_CHANNELS * (self.pixels + 4 * teams) * WORD_BYTES
        is_direct = self.layer.store_vector * self.layer.size == VECTOR_BYTES
        return 0 if is_direct else self.product_threads // WARP_SIZE * WARP_OUTPUT_BYTES

    def shared_bytes(self, keeps_weights: bool) -> int:
        """What the product needs besides its source's."""
        chunks = self.chunks if keeps_weights else min(self.chunks, self.depth + 1)
        rest = ALL_COUNTERS_BYTES + self.channels * WORD_BYTES + self.output_bytes
        return round_up(rest, SWIZZLE_BYTES) + chunks * self.channels * ROW_BYTES

    def room(self, device: DeviceLimits, keeps_weights: bool = False) -> int:
        """The shared memory that is left for its source."""
        return device.shared_bytes_for(self.resident) - self.shared_bytes(keeps_weights)

    def registers(self, device: DeviceLimits) -> int:
        """What a thread can count on."""
        share = min(MAX_REGISTERS, REGISTERS // (self.product_threads * self.resident) // 8 * 8)
        return share if device.is_hopper else share - MARGIN_REGISTERS

    def relay_registers(self, holds_inputs: bool) -> tuple[int, int]:
        """For a thread that multiplies and one that copies. They trade what the launch gave."""
        multiplying, copying = self.product_threads // GROUP_THREADS, self.copy_groups
        at_launch = REGISTERS // self.threads // 8 * 8
        total = at_launch * (multiplying + copying)
        if holds_inputs:
            fragments = self.warp_tiles * self.chunk_words // 2
            product = max(at_launch, round_up(self.sums + fragments + RELAY_ADDRESS_REGISTERS, 8))
            return product, min(at_launch, (total - multiplying * product) // copying // 8 * 8)
        return (total - copying * COPY_REGISTERS) // multiplying // 8 * 8, COPY_REGISTERS

    def wave(self, device: DeviceLimits) -> int:
        """The tiles of pixels that the GPU works on at once."""
        sets = device.multiprocessors * self.resident // (self.channel_tiles * self.paired_blocks)
        return max(1, sets) * self.paired_blocks

    def tiles(self, needed: int) -> int:
        """The blocks of a pair keep in step, so the last tile may be an empty one."""
        return round_up(needed, self.paired_blocks)


def best_engine(problem: Problem, device: DeviceLimits) -> Engine:
    assert problem.pointwise is not None
    if not device.has_tensor_cores or (problem.element_bytes == 4 and not problem.pointwise.tf32):
        return "cuda_cores"
    return "warpgroups" if device.has_warpgroups else "warps"


def modest_block(problem: Problem, engine: Engine) -> Block:
    """For a layer that fits no other"""
    return Block(Layer.of(problem), engine, 1, 1, 1, 64, STEP_WORDS, resident=2, depth=1)


def chunk_sizes(layer: Layer, *most_words: int) -> set[int]:
    return {round_up(even_share(layer.words, most), STEP_WORDS) for most in most_words}


def blocks(
    layer: Layer, engine: Engine, device: DeviceLimits, chunk_words: set[int], least_channels: int
) -> Iterator[Block]:
    """The shapes whose sums fit in registers. None splits a layer below `least_channels`."""
    step = max(16, 4 * layer.run)
    for pixel_groups, channel_groups, warp_tiles in ARRANGEMENTS:
        shares = (even_share(layer.out_channels, most * channel_groups) for most in GROUP_CHANNELS)
        widths = {round_up(ceil_div(share, channel_groups), step) for share in shares}
        threads = pixel_groups * channel_groups * GROUP_THREADS
        for width, words, resident in itertools.product(
            sorted(widths), sorted(chunk_words), {max(1, it // threads) for it in RESIDENT_THREADS}
        ):
            arrangement = (pixel_groups, channel_groups, warp_tiles)
            block = Block(layer, engine, *arrangement, width, words, resident)
            fragments = warp_tiles * (words // 2 if engine == "warpgroups" else FRAGMENT_REGISTERS)
            if (
                block.sums + fragments + ADDRESS_REGISTERS <= block.registers(device)
                and block.channels - width < layer.out_channels
                and block.channels >= min(layer.out_channels, least_channels)
            ):
                yield block
