"""How long a block product takes, well enough to rank tiles and routes.

A launch has five limits: one block's chain of steps, and each multiprocessor's instruction issue,
tensor cores, L2 cache and memory. They overlap imperfectly, so the estimate is a soft maximum.
The costs are fitted to timings of many tiles and layers on an H100. docs/kernels.md has the error.
"""

from typing import NamedTuple

from sepconv.plan import DeviceLimits
from sepconv.problem import Problem
from sepconv.tiling.arithmetic import WARP_SIZE, ceil_div
from sepconv.tiling.products.block import GROUP_THREADS, ROW_BYTES, WORD_BYTES, Block
from sepconv.tiling.products.launch import keeps_weights, weight_vector

CYCLES_PER_US = 1755
SCHEDULERS = 4
SOFTNESS = 2.81  # the power of the soft maximum

# In instructions of one thread
TAP = 1.06
LOAD = 1.29
INTERMEDIATE = 2.12
PATCH = 86.3
ACTIVATION_STEP = 1.83
ACTIVATION_STEPS = {None: 0, "relu": 1, "relu6": 1, "hardswish": 2, "silu": 5, "gelu": 25}
COPY = 19.9
CHUNK = 79.0
ROUNDING = 5.31
STAGED_OUTPUT = 6.05
STORE = 10.7
CUDA_CORE_PRODUCT = 1.3

# In cycles
LAUNCH = 7550
BARRIERS = 202
LONE_INSTRUCTION = 1.48  # of a warp that has its scheduler to itself
LATENCY = 1050
BLOCKING_COPY = 696  # for a batch of 16 two-byte copies
TENSOR_CORE_PRODUCT = 1.05  # for 1024 products of words
EXPOSED_PRODUCT = 0.727  # the share of it that a block waits for
EXPOSED_LATENCY = 0.618  # likewise, with a single chunk on its way
WARPS_SLOWDOWN = 2  # mma.sync's, which reads the weights once for every warp

# In bytes, for one multiprocessor
L2_PER_CYCLE = 62.2
MEMORY_PER_CYCLE = 13.6
CROWDING = 0.00994  # the share of that lost for each chunk on its way
READ_RUN = 36.5  # what the ends of a run of bytes waste
WRITTEN_RUN = 272
PIXEL_STORE_WASTE = 0.5  # as a share of the outputs


class Work(NamedTuple):
    """What a source does for one chunk of one tile."""

    tiles: int
    pixels: int  # of a tile that are outputs
    shared_bytes: int  # for all of its stages
    input_bytes: int
    copy_bytes: int  # of one piece; 0 for a bulk copy
    read_run: int  # bytes; 0 where channels are neighbours
    written_run: int  # pixels
    patches: int = 0  # counted once for each thread that shares one
    patch_instructions: float = 0


def patch_instructions(problem: Problem, outputs: int, loads: int) -> float:
    """`loads` counts conversions too."""
    assert problem.depthwise is not None
    finish = INTERMEDIATE + ACTIVATION_STEP * ACTIVATION_STEPS[problem.depthwise.activation]
    return PATCH + outputs * (TAP * problem.depthwise.taps + finish) + LOAD * loads


def soft_maximum(*times: float) -> float:
    return float(sum(time**SOFTNESS for time in times) ** (1 / SOFTNESS))


class Estimator:
    """Holds what all tiles of one block share."""

    def __init__(self, problem: Problem, device: DeviceLimits, block: Block) -> None:
        assert problem.pointwise is not None
        self._block, self._device, layer = block, device, block.layer
        self._has_depthwise = problem.depthwise is not None
        self._warps = block.threads / (WARP_SIZE * SCHEDULERS)  # of a block, on each scheduler
        self._wave = block.wave(device)

        products = block.pixels * block.channels * block.chunk_words
        self._chunk_instructions, self._tensor_cycles = CHUNK, 0.0
        if block.engine == "cuda_cores":
            products *= WORD_BYTES // layer.size
            self._chunk_instructions += CUDA_CORE_PRODUCT * products / block.threads
        else:
            slowdown = WARPS_SLOWDOWN if block.engine == "warps" else 1
            self._tensor_cycles = TENSOR_CORE_PRODUCT * slowdown * products / 1024

        vector = weight_vector(problem)
        is_bulk = block.copies_in_bulk and vector * layer.size == 16
        pieces = 0 if is_bulk else block.channels * block.chunk_channels / vector / block.threads
        is_rounded = layer.size == 4 and block.engine != "cuda_cores"
        self._weight_instructions = pieces * COPY * (4 if is_rounded else 1)
        self._rounding = ROUNDING * block.warp_tiles * block.chunk_words / 2 * is_rounded

        finish = ACTIVATION_STEP * ACTIVATION_STEPS[problem.pointwise.activation]
        finish += STORE / layer.store_vector + STAGED_OUTPUT * (block.output_bytes > 0)
        self._finish_instructions = block.sums * finish

        crowding = 1 + CROWDING * block.resident * block.depth
        self._memory = problem.bytes_moved / device.multiprocessors / MEMORY_PER_CYCLE * crowding

    def microseconds(self, work: Work) -> float:
        block, warps, chunks = self._block, self._warps, self._block.chunks
        block_tiles = ceil_div(work.tiles, self._wave)
        multiprocessor_tiles = ceil_div(
            work.tiles * block.channel_tiles, self._device.multiprocessors
        )
        weights = 1 / block_tiles if keeps_weights(block, self._device, work.shared_bytes) else 1

        copies = work.copy_bytes and work.input_bytes / work.copy_bytes / block.threads
        shared_work = self._chunk_instructions + copies * COPY + weights * self._weight_instructions
        if self._has_depthwise or work.copy_bytes:
            shared_work += self._rounding
        patch_work = ceil_div(work.patches, WARP_SIZE) / SCHEDULERS * work.patch_instructions
        issue = chunks * (patch_work + warps * shared_work) + warps * self._finish_instructions

        read = work.input_bytes * (1 + (work.read_run and READ_RUN / work.read_run))
        transfer = (read + weights * block.channels * ROW_BYTES) / L2_PER_CYCLE
        l2 = chunks * transfer + self._written_bytes(work) / L2_PER_CYCLE

        wait = LATENCY + min(block.resident, multiprocessor_tiles) * transfer
        step = self._step(work, shared_work, copies)
        if block.depth == 1:
            step += EXPOSED_LATENCY * wait
        else:
            step = soft_maximum(step, wait / (block.depth - self._has_depthwise / 2))
        chain = chunks * step + self._finish_instructions * max(LONE_INSTRUCTION, warps)

        limits = (multiprocessor_tiles * it for it in (issue, chunks * self._tensor_cycles, l2))
        return (LAUNCH + soft_maximum(block_tiles * chain, *limits, self._memory)) / CYCLES_PER_US

    def _step(self, work: Work, shared_work: float, copies: float) -> float:
        """The cycles that a block needs for a chunk that has arrived."""
        of_thread = ceil_div(work.patches, self._block.threads) * work.patch_instructions
        of_scheduler = ceil_div(work.patches, GROUP_THREADS) * work.patch_instructions
        issue = max(
            LONE_INSTRUCTION * (of_thread + shared_work), of_scheduler + self._warps * shared_work
        )
        blocked = BLOCKING_COPY * -(-copies // 16) if work.copy_bytes == 2 else 0
        return BARRIERS + issue + EXPOSED_PRODUCT * self._tensor_cycles + blocked

    def _written_bytes(self, work: Work) -> float:
        layer = self._block.layer
        if layer.stores_pixels:
            waste = PIXEL_STORE_WASTE
        else:
            ragged = 2 if layer.store_vector == 1 else 1
            waste = ragged * WRITTEN_RUN / (work.written_run * layer.size)
        return work.pixels * self._block.channels * layer.size * (1 + waste)
