"""The launch of a block product, whatever its source."""

import math
from typing import NamedTuple

from sepconv.arguments import pack_call, pack_divisor, pack_ints, padded, problem_constants
from sepconv.plan import Constants, DeviceLimits, Kernel, Plan, paths_taken
from sepconv.problem import VECTOR_BYTES, Problem
from sepconv.tensor_map import MAP_BYTES, MapAxis, TensorMap, map_tensor
from sepconv.tiling.products.block import ROW_BYTES, Block
from sepconv.tiling.waves import count_blocks

PATHS = (
    "one_chunk",
    "kept_weights",
    "streamed_weights",
    "narrow_weights",
    "channel_tiles",
    "several_tiles_per_block",
    "vector_stores",
    "pixel_stores",
    "plane_stores",
    "vector_residual",
    "cuda_cores",
)
TENSOR_CORE_PATHS = ("warps",)
HOPPER_PATHS = ("warpgroups", "bulk_weights", "bulk_inputs", "relay")


class Source(NamedTuple):
    """What the kernel's Source adds to a launch. In shared memory, intermediates precede stages."""

    tiles: int
    intermediate_bytes: int
    stages: int
    stage_bytes: int
    copy_bytes: int  # of one piece
    tensor_map: TensorMap | None
    constants: Constants
    arguments: bytes
    paths: frozenset[str]


def plan(
    kernel: Kernel, problem: Problem, device: DeviceLimits, block: Block, source: Source
) -> Plan:
    wave = block.wave(device)
    pixel_blocks = min(source.tiles, wave) if block.is_relay else count_blocks(source.tiles, wave)

    intermediates = count_intermediates(block) * source.intermediate_bytes
    source_bytes = intermediates + source.stages * source.stage_bytes
    keeps = keeps_weights(block, device, source_bytes)
    own_bytes = block.shared_bytes(keeps)
    weights = weight_map(problem, block)
    # The block's own come last, since it is the block and not a depthwise patch that stores.
    constants = problem_constants(problem) | source.constants | _constants(problem, block)
    constants |= {"kBulkSource": source.tensor_map is not None, "kBulkWeights": weights is not None}
    constants["kStages"] = source.stages
    if block.is_relay:
        registers = block.relay_registers(bool(problem.depthwise) or source.copy_bytes == 2)
        constants["kProductRegisters"], constants["kCopyRegisters"] = registers

    tiling = bytes(2 * MAP_BYTES) + source.tiles.to_bytes(8, "little")
    tiling += pack_divisor(block.channel_tiles)
    tiling += pack_ints(
        keeps, source.stage_bytes, source.intermediate_bytes, own_bytes, own_bytes + intermediates
    )
    tiling = padded(padded(tiling) + source.arguments, MAP_BYTES)
    paths = paths_taken(
        one_chunk=block.chunks == 1,
        kept_weights=block.chunks > 1 and keeps,
        streamed_weights=not keeps,
        narrow_weights=constants["kWeightVector"] != VECTOR_BYTES // problem.element_bytes,
        bulk_weights=weights is not None,
        bulk_inputs=source.tensor_map is not None,
        relay=block.is_relay,
        channel_tiles=block.channel_tiles > 1,
        several_tiles_per_block=pixel_blocks < source.tiles,
        vector_stores=block.output_bytes == 0,
        pixel_stores=block.layer.stores_pixels and block.output_bytes > 0,
        plane_stores=not block.layer.stores_pixels,
        vector_residual=constants["kResidualVector"] != 1,
    )
    return Plan(
        kernel,
        constants,
        blocks=pixel_blocks * block.channel_tiles,
        threads=block.threads,
        shared_bytes=own_bytes + source_bytes,
        arguments=pack_call(problem) + tiling,
        paths=paths | source.paths | {block.engine},
        is_paired=block.paired_blocks > 1,
        tensor_maps=tuple(filter(None, (source.tensor_map, weights))),
    )


def count_intermediates(block: Block) -> int:
    return block.depth + 1 if block.is_relay else 1


def keeps_weights(block: Block, device: DeviceLimits, source_bytes: int) -> bool:
    return block.chunks <= block.depth + 1 or source_bytes <= block.room(device, keeps_weights=True)


def weight_vector(problem: Problem) -> int:
    assert problem.pointwise is not None
    return problem.pointwise.weight.vector_along(1, problem.element_bytes)


def weight_map(problem: Problem, block: Block) -> TensorMap | None:
    """Its axes put the rows in the order of ProductShape::column_of()."""
    assert problem.pointwise is not None
    if not block.copies_in_bulk:
        return None
    weight, run = problem.pointwise.weight, block.layer.run
    (rows, channels, *_), (row, channel, *_) = weight.shape, weight.strides
    # Runs of two need no shuffle, and so allow an odd number of rows.
    pair, run = (2, run) if run > 2 else (1, 1)
    axes = [
        MapAxis(channels, channel, ROW_BYTES // problem.element_bytes),
        MapAxis(pair, row, pair),
        MapAxis(rows // run, run * row, block.group_channels // run),
        MapAxis(run // pair, pair * row, run // pair),
    ]
    return map_tensor("pointwise_weight", problem, weight, axes, as_factor=True)


def _constants(problem: Problem, block: Block) -> Constants:
    assert problem.pointwise is not None
    layer, residual = block.layer, problem.pointwise.residual
    axis = 1 if layer.stores_pixels else 3
    residual_vector = residual.vector_along(axis, layer.size) if residual else 1
    return {
        "kCopyGroups": block.copy_groups,
        "kCopyTurns": 1 if problem.depthwise else max(1, block.copy_groups),
        "kPairedBlocks": block.paired_blocks,
        "kChannelsLast": layer.stores_pixels,
        "kTensorCores": block.engine != "cuda_cores",
        "kWarpgroups": block.engine == "warpgroups",
        "kPixelGroups": block.pixel_groups,
        "kChannelGroups": block.channel_groups,
        "kWarpTiles": block.warp_tiles,
        "kGroupChannels": block.group_channels,
        "kChunkWords": block.chunk_words,
        "kSingleChunk": block.chunks == 1,
        "kDepth": block.depth,
        "kWeightVector": weight_vector(problem),
        "kOutputBytes": block.output_bytes,
        "kStoreVector": layer.store_vector,
        "kResidualVector": math.gcd(residual_vector, layer.store_vector),
        "kMinBlocks": block.resident,
    }
