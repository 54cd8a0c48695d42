"""How long a block product takes, well enough to rank tiles and routes.

A launch has five limits: one block's chain of steps, and each multiprocessor's instruction issue,
tensor cores, L2 cache and memory. They overlap imperfectly, so the estimate is a soft maximum.
The costs are fitted to timings of many tiles and layers on an H100. docs/kernels.md has the error.
"""

from typing import NamedTuple

from sepconv.plan import DeviceLimits
from sepconv.problem import VECTOR_BYTES, Problem
from sepconv.tiling.arithmetic import SCHEDULERS, SECTOR_BYTES, WARP_SIZE, ceil_div
from sepconv.tiling.products.block import (
    GROUP_THREADS,
    MAX_CHUNK_WORDS,
    ROW_BYTES,
    WORD_BYTES,
    Block,
)
from sepconv.tiling.products.launch import keeps_weights, weight_map, weight_vector

CYCLES_PER_US = 1755
LINE_BYTES = 128
L1_STEP_BYTES = 33 * 1024  # the L1 cache is what shared memory leaves, in steps of about this
SOFTNESS = 2.63  # the power of the soft maximum

# In instructions of one thread
TAP = 1.16
LOAD = 1.49
PATCH = 77.4
ACTIVATION_STEP = 0.927
ACTIVATION_STEPS = {None: 0, "relu": 1, "relu6": 1, "hardswish": 2, "silu": 5, "gelu": 25}
COPY = 14.4
CHUNK = 84.0
FRAGMENT_WORD = 1.98
ROUNDED_WORD = 2.33
TILE = 102
STORE = 18.8
CUDA_CORE_PRODUCT = 0.31
CUDA_CORE_LOAD = 2.04

# In cycles
LAUNCH = 2320
BARRIERS = 198
LATENCY = 829
BLOCKING_COPY = 850  # for a batch of 16 two-byte copies
TENSOR_CORE_PRODUCT = 1.17  # for 1024 products of words
WARPS_SLOWDOWN = 2  # mma.sync's, which reads the weights once for every warp

# In bytes, for one multiprocessor
L2_PER_CYCLE = 108
MEMORY_PER_CYCLE = 13.9
# What the two ends of a run of bytes waste
L2_READ_RUN = 103
L2_BULK_ROW = 274
L2_WRITTEN_RUN = 61.2
MEMORY_READ_RUN = 20.6
MEMORY_CUT_ROW = 18.2  # of outputs
MEMORY_CUT_SECTOR = 21.4
MEMORY_RAGGED_ROW = 80.1  # for 128 pixels at work, whose half-written sectors wait in the L2 cache

# Shares of another cost
STALLS = 0.166  # in the patches of a warp that has its scheduler to itself
FEW_WARPS = 0.482  # likewise, in all of its instructions
EXPOSED_PRODUCT = 0.429  # that a block waits for
SPLIT_LINES = 1.03  # more L2 traffic where a chunk's rows lie across lines
SMALL_L1 = 0.754  # likewise, for narrow copies
TINY_L1 = 2.14
NARROW_CHUNKS = 0.344  # more memory traffic where a chunk is half a line
CROWDING = 0.0132  # memory bandwidth lost for each chunk on its way
LAST_WAVE_MEMORY = 0.406  # what idle blocks leave, and the others cannot use
LAST_WAVE_ISSUE = 0.289
FIRST_WAIT = 1.68
FIRST_COPIES = 0.189
LAST_STORES = 0.248


class Work(NamedTuple):
    """What a source does for one chunk of one tile."""

    tiles: int
    pixels: int  # of a tile that are outputs
    shared_bytes: int  # for all of its stages
    input_bytes: int
    copy_bytes: int  # of one piece; 0 for a bulk copy
    read_run: int  # bytes of a plane that lie together; 0 where channels are neighbours
    written_run: int  # pixels
    cuts_rows: bool = False  # of the output
    bulk_row: int = 0  # bytes of a plane that a bulk copy takes at a time
    patches: int = 0  # counted once for each thread that shares one
    patch_instructions: float = 0

    @property
    def copies(self) -> float:
        """The pieces that threads copy"""
        return self.copy_bytes and self.input_bytes / self.copy_bytes


def patch_instructions(problem: Problem, outputs: int, loads: int) -> float:
    """`loads` counts conversions too."""
    assert problem.depthwise is not None
    finish = ACTIVATION_STEP * ACTIVATION_STEPS[problem.depthwise.activation]
    return PATCH + outputs * (TAP * problem.depthwise.taps + finish) + LOAD * loads


def soft_maximum(*times: float) -> float:
    return float(sum(time**SOFTNESS for time in times) ** (1 / SOFTNESS))


class Estimator:
    """Holds what all tiles of one block share."""

    def __init__(self, problem: Problem, device: DeviceLimits, block: Block) -> None:
        assert problem.pointwise is not None
        self._problem, self._device, self._block, layer = problem, device, block, block.layer
        self._warps = block.product_threads / GROUP_THREADS  # of a block, on each scheduler
        self._wave = block.wave(device)
        self._product_instructions, self._tensor_cycles = _product(problem, block)

        pieces = (
            block.channels * block.chunk_channels / weight_vector(problem) / block.product_threads
        )
        self._weight_instructions = 0 if weight_map(problem, block) else COPY * pieces
        is_rounded = layer.size == WORD_BYTES and block.engine != "cuda_cores"
        self._rounding = ROUNDED_WORD * block.warp_tiles * block.chunk_words * is_rounded
        finish = ACTIVATION_STEP * ACTIVATION_STEPS[problem.pointwise.activation]
        self._finish_instructions = TILE + block.sums * (finish + STORE / layer.store_vector)
        splits_lines = block.chunks > 1 and layer.splits(LINE_BYTES)
        self._lines = 1 + SPLIT_LINES * splits_lines

    def microseconds(self, work: Work) -> float:
        block, device, warps = self._block, self._device, self._warps
        block_tiles = ceil_div(work.tiles, self._wave)
        multiprocessor_tiles = ceil_div(work.tiles * block.channel_tiles, device.multiprocessors)
        together = min(block.resident, multiprocessor_tiles)
        weights = 1 / block_tiles if keeps_weights(block, device, work.shared_bytes) else 1

        copies = work.copies / block.product_threads
        own = self._product_instructions + copies * COPY + weights * self._weight_instructions
        if self._problem.depthwise or work.copy_bytes:
            own += self._rounding
        chunk, finish = warps * own, warps * self._finish_instructions
        patches = ceil_div(work.patches, WARP_SIZE) / SCHEDULERS * work.patch_instructions
        issue = (block.chunks * (patches + chunk) + finish) * (1 + FEW_WARPS / (warps * together))
        issue *= 1 + LAST_WAVE_ISSUE * (block_tiles * together / multiprocessor_tiles - 1)

        weight_bytes = weights * block.channels * ROW_BYTES * self._lines
        transfer = (self._read_bytes(work) + weight_bytes) / L2_PER_CYCLE
        output_bytes = work.pixels * block.channels * block.layer.size
        l2 = block.chunks * transfer + output_bytes * self._write_factor(work) / L2_PER_CYCLE

        wait = LATENCY + together * transfer
        chain = block.chunks * self._step(work, chunk, copies, wait) + finish
        limits = (issue, block.chunks * self._tensor_cycles, l2)
        idle = block_tiles * min(self._wave, work.tiles) / work.tiles - 1
        memory = self._memory_cycles(work) * (1 + LAST_WAVE_MEMORY * idle)
        body = soft_maximum(
            block_tiles * chain, *(multiprocessor_tiles * it for it in limits), memory
        )
        first_copies = FIRST_COPIES * min(block.depth, block_tiles * block.chunks) * chunk
        ends = together * (first_copies + LAST_STORES * output_bytes / MEMORY_PER_CYCLE)
        return (LAUNCH + FIRST_WAIT * wait + ends + body) / CYCLES_PER_US

    def _step(self, work: Work, chunk: float, copies: float, wait: float) -> float:
        """The cycles from one of a block's chunks to the next."""
        block = self._block
        rounds = ceil_div(work.patches, GROUP_THREADS)
        rounds_stalled = STALLS * ceil_div(work.patches, block.product_threads)
        step = BARRIERS + chunk + (rounds + rounds_stalled) * work.patch_instructions
        step += EXPOSED_PRODUCT * self._tensor_cycles
        if work.copy_bytes == 2:
            step += BLOCKING_COPY * -(-copies // 16)
        if block.depth == 1:
            return step + wait
        # A window's buffer is held for half of the step.
        return soft_maximum(step, wait / (block.depth - bool(self._problem.depthwise) / 2))

    def _read_bytes(self, work: Work) -> float:
        if work.bulk_row:
            return work.input_bytes * (1 + L2_BULK_ROW / work.bulk_row)
        factor = 1 + L2_READ_RUN / work.read_run if work.read_run else self._lines
        if 0 < work.copy_bytes < VECTOR_BYTES:
            block, device = self._block, self._device
            own = block.shared_bytes(keeps_weights(block, device, work.shared_bytes))
            spare = device.multiprocessor_shared_bytes - block.resident * (own + work.shared_bytes)
            factor += SMALL_L1 * (spare < 2 * L1_STEP_BYTES) + TINY_L1 * (spare < L1_STEP_BYTES)
        return work.input_bytes * factor

    def _write_factor(self, work: Work) -> float:
        layer = self._block.layer
        if layer.stores_pixels:
            return 1
        ragged = 2 if layer.store_vector == 1 else 1
        return 1 + ragged * L2_WRITTEN_RUN / (work.written_run * layer.size)

    def _memory_cycles(self, work: Work) -> float:
        block, layer = self._block, self._block.layer
        read = written = 1.0
        if work.read_run:
            read += MEMORY_READ_RUN / work.read_run
        elif block.chunks > 1:
            read += NARROW_CHUNKS * (MAX_CHUNK_WORDS / block.chunk_words - 1)
        if work.cuts_rows and not layer.stores_pixels:
            run = work.written_run * layer.size
            waste = MEMORY_CUT_ROW + MEMORY_CUT_SECTOR * (run % SECTOR_BYTES > 0)
            if self._problem.output.shape[3] * layer.size % SECTOR_BYTES:
                waste += MEMORY_RAGGED_ROW * block.resident * work.pixels / 128
            written += waste / run
        elements = read * self._problem.input.elements + written * self._problem.output.elements
        rate = MEMORY_PER_CYCLE / (1 + CROWDING * block.resident * block.depth)
        return elements * layer.size / self._device.multiprocessors / rate


def _product(problem: Problem, block: Block) -> tuple[float, float]:
    """A thread's instructions and the tensor cores' cycles, for one chunk."""
    instructions = CHUNK + FRAGMENT_WORD * block.warp_tiles * block.chunk_words
    if block.engine != "cuda_cores":
        slowdown = WARPS_SLOWDOWN if block.engine == "warps" else 1
        words = block.pixels * block.channels * block.chunk_words
        return instructions, TENSOR_CORE_PRODUCT * slowdown * words / 1024
    pixels, channels = 2 * block.warp_tiles, block.group_channels / 4  # of a thread
    is_planar = not (problem.depthwise or block.layer.stores_pixels)
    loads = channels + pixels * (2 if is_planar else 1)
    per_channel = CUDA_CORE_PRODUCT * block.sums + CUDA_CORE_LOAD * loads
    return instructions + block.chunk_channels * per_channel, 0
