"""The blocks of kernels/relay_product.cuh, and how long they take on the scale of estimate.py.

Their groups work side by side, so a chunk takes about as long as the slowest of the tensor cores,
the L2 cache and the groups that copy. A tile's stores are hardly hidden. The costs are fitted to
timings on an H200, whose multiprocessors are the H100's.
"""

from collections.abc import Iterator

from sepconv.plan import DeviceLimits
from sepconv.problem import Problem
from sepconv.tiling.arithmetic import SECTOR_BYTES, ceil_div, even_share, round_up
from sepconv.tiling.products.block import (
    GROUP_THREADS,
    MAX_CHUNK_WORDS,
    ROW_BYTES,
    WORD_BYTES,
    Block,
    Engine,
    Layer,
)
from sepconv.tiling.products.estimate import (
    CYCLES_PER_US,
    LINE_BYTES,
    Estimator,
    Work,
    soft_maximum,
)
from sepconv.tiling.products.launch import keeps_weights, weight_map

# Memory is the limit on narrower layers, and several resident blocks keep it busier.
FEWEST_INPUTS, FEWEST_OUTPUTS = 96, 129
ARRANGEMENT = (2, 1, 1)  # one of block.ARRANGEMENTS
GROUP_CHANNELS = (128, 192, 256)  # at most
CHANNEL_STEP = 32
THREE_GROUP_CHANNELS = 192  # the most whose sums fit the registers
MARGIN = 1.06  # both estimates err, and the plain block has been timed on more layers

# In cycles
LAUNCH = 4250
PAIR_LAUNCH = 1630
HAND_OVER = 111
COPY = 21.4
BLOCKING_COPIES = 492
WINDOW = 186
WINDOW_COPY = 32.9
TILE = 462

# In bytes, for one multiprocessor
L2_PER_CYCLE = 99.2
STORES_PER_CYCLE = 37.3

# Shares of another cost
TENSOR_CORES = 0.846
PATCHES = 1.07
CONTENTION = 0.569  # of the products' time, which the depthwise stage loses
FINISH = 0.912
LAST_STORES = 0.345
SPLIT_LINES = 0.044  # more L2 traffic where a chunk's rows lie across lines
SPLIT_SECTORS = 1.21  # or even start within a sector


def blocks(problem: Problem, engine: Engine) -> Iterator[Block]:
    """Their depth is left to the source."""
    layer = Layer.of(problem)
    is_wide = (
        problem.intermediate.shape[1] >= FEWEST_INPUTS and layer.out_channels >= FEWEST_OUTPUTS
    )
    if engine != "warpgroups" or not is_wide:
        return
    shares = {even_share(layer.out_channels, most) for most in GROUP_CHANNELS}
    for width in sorted({round_up(share, CHANNEL_STEP) for share in shares}):
        block = Block(
            layer, engine, *ARRANGEMENT, width, MAX_CHUNK_WORDS, resident=1, copy_groups=1
        )
        if weight_map(problem, block):
            yield from _computing(problem, block) if problem.depthwise else _copying(problem, block)


def _computing(problem: Problem, block: Block) -> list[Block]:
    """It cannot afford a depthwise stage for each tile of channels, or NCHW's costlier windows."""
    pays = block.channel_tiles == 1 and not problem.input.is_planar
    return [block._replace(copy_groups=2)] if pays else []


def _copying(problem: Problem, block: Block) -> list[Block]:
    input, size = problem.input, problem.element_bytes
    has_blocking_copies = input.vector_along(3 if input.is_planar else 1, size) * size < WORD_BYTES
    if input.is_planar:
        return [block._replace(copy_groups=1 + has_blocking_copies)]
    shapes = [block]
    # Blocking copies pass through registers, which a third group would take.
    if block.group_channels <= THREE_GROUP_CHANNELS and not has_blocking_copies:
        shapes.append(block._replace(pixel_groups=3))
    # Such rows double the L2 cache's work. On any others, a pair gains nothing.
    paired_blocks = 2 if block.layer.splits(SECTOR_BYTES) else 1
    return [shape._replace(paired_blocks=paired_blocks) for shape in shapes]


def estimator(problem: Problem, device: DeviceLimits, block: Block) -> Estimator:
    return (RelayEstimator if block.is_relay else Estimator)(problem, device, block)


class RelayEstimator(Estimator):
    def microseconds(self, work: Work) -> float:
        block = self._block
        tiles = ceil_div(work.tiles, self._wave)
        step = HAND_OVER + soft_maximum(
            TENSOR_CORES * self._tensor_cycles, self._transfer(work, tiles), self._supply(work)
        )
        output_bytes = work.pixels * block.channels * block.layer.size
        stores = output_bytes * self._write_factor(work) / STORES_PER_CYCLE
        finish = TILE + soft_maximum(FINISH * self._warps * self._finish_instructions, stores)
        body = soft_maximum(tiles * (block.chunks * step + finish), self._memory_cycles(work))
        launch = LAUNCH + PAIR_LAUNCH * (block.paired_blocks > 1)
        return MARGIN * (launch + body + LAST_STORES * finish) / CYCLES_PER_US

    def _transfer(self, work: Work, tiles: int) -> float:
        block = self._block
        waste = 1 + SPLIT_LINES * block.layer.splits(LINE_BYTES)
        waste += SPLIT_SECTORS * block.layer.splits(SECTOR_BYTES)
        sharers = tiles if keeps_weights(block, self._device, work.shared_bytes) else 1
        weights = block.channels * ROW_BYTES * waste / (sharers * block.paired_blocks)
        inputs = self._read_bytes(work) if work.read_run else work.input_bytes * waste
        return (inputs + weights) / L2_PER_CYCLE

    def _supply(self, work: Work) -> float:
        copies = work.copies / GROUP_THREADS
        blocking = BLOCKING_COPIES * (work.copy_bytes == 2)
        if not work.patches:
            return (COPY * copies + blocking) / self._block.copy_groups
        patches = PATCHES * ceil_div(work.patches, GROUP_THREADS) * work.patch_instructions
        return WINDOW + WINDOW_COPY * copies + blocking + patches + CONTENTION * self._tensor_cycles
