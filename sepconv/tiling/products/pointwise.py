"""Tiles and launches of kernels/pointwise.cu."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from sepconv.arguments import MAX_AXIS, index_type, pack_grid
from sepconv.plan import Constants, DeviceLimits, Kernel, Plan, paths_taken
from sepconv.problem import Problem, View
from sepconv.tensor_map import MapAxis, TensorMap, map_tensor
from sepconv.tiling.arithmetic import ceil_div
from sepconv.tiling.products import launch, relay
from sepconv.tiling.products.block import (
    MAX_CHUNK_WORDS,
    ROW_BYTES,
    Block,
    Engine,
    Layer,
    blocks,
    chunk_sizes,
)
from sepconv.tiling.products.estimate import Work

PATHS = (*launch.PATHS, "pixel_copies", "uneven_pixels", "plane_copies", "vector_copies")
DEPTHS, RELAY_DEPTHS = (2, 3, 4), (5, 4, 3, 2)
PLANAR_SKEW = 8  # pixels


def ranked(typical: Problem, device: DeviceLimits, engine: Engine) -> list[tuple[float, Block]]:
    """The blocks that fit, with their estimated microseconds, fastest first."""
    problem = _with_planes_as_rows(typical)
    layer = Layer.of(problem)
    shapes = blocks(layer, engine, device, chunk_sizes(layer, MAX_CHUNK_WORDS), 1)

    def fitting(shape: Block, depths: Sequence[int]) -> Iterator[tuple[float, Block]]:
        for block in (shape._replace(depth=depth) for depth in depths):
            if (time := _microseconds(problem, device, block)) < math.inf:
                yield time, block

    ranking = [it for shape in shapes for it in fitting(shape, DEPTHS)]
    for shape in relay.blocks(problem, engine):
        ranking += islice(fitting(shape, RELAY_DEPTHS), 1)  # the deepest ring that fits
    return sorted(ranking)


def microseconds(problem: Problem, device: DeviceLimits, block: Block) -> float:
    """Infinite if the block does not fit."""
    return _microseconds(_with_planes_as_rows(problem), device, block)


def plan(kernel: Kernel, problem: Problem, device: DeviceLimits, block: Block) -> Plan:
    problem = _with_planes_as_rows(problem)
    block = block.adapted(problem)
    batch, _, height, width = problem.output.shape
    is_planar, vector = _copies(problem)
    tensor_map = _input_map(problem, block)
    constants: Constants = {
        "Index": index_type(batch * height * width),
        "kPlanarInputs": is_planar,
        "kBulkInputs": tensor_map is not None,
        "kEvenPixels": _has_even_pixels(problem.input),
        "kCopyVector": vector,
    }
    source = launch.Source(
        tiles=block.tiles(ceil_div(batch * height * width, block.pixels)),
        intermediate_bytes=0,
        stages=block.depth + 1,
        stage_bytes=_stage_bytes(block, is_planar, tensor_map is not None),
        copy_bytes=vector * problem.element_bytes,
        tensor_map=tensor_map,
        constants=constants,
        arguments=pack_grid(batch, 1, height, width),
        paths=paths_taken(
            pixel_copies=not (is_planar or tensor_map),
            uneven_pixels=not (is_planar or _has_even_pixels(problem.input)),
            plane_copies=is_planar,
            vector_copies=vector > 1 and not tensor_map,
        ),
    )
    return replace(launch.plan(kernel, problem, device, block, source), tile=str(block))


def _microseconds(problem: Problem, device: DeviceLimits, block: Block) -> float:
    work = _work(problem, block)
    if work.shared_bytes > block.room(device):
        return math.inf
    return relay.estimator(problem, device, block).microseconds(work)


def _work(problem: Problem, block: Block) -> Work:
    size, pixels = block.layer.size, problem.output.elements // block.layer.out_channels
    is_planar, vector = _copies(problem)
    is_bulk = _input_map(problem, block) is not None
    return Work(
        tiles=ceil_div(pixels, block.pixels),
        pixels=block.pixels,
        shared_bytes=(block.depth + 1) * _stage_bytes(block, is_planar, is_bulk),
        input_bytes=block.pixels * block.chunk_channels * size,
        copy_bytes=0 if is_bulk else vector * size,
        read_run=block.pixels * size if is_planar else 0,
        written_run=block.pixels,
    )


def _copies(problem: Problem) -> tuple[bool, int]:
    """Whether the input is copied plane by plane, and the elements in one piece."""
    is_planar = problem.input.is_planar
    return is_planar, problem.input.vector_along(3 if is_planar else 1, problem.element_bytes)


def _stage_bytes(block: Block, is_planar: bool, is_bulk: bool) -> int:
    if is_planar:
        return block.chunk_channels * (block.pixels + PLANAR_SKEW) * block.layer.size
    return block.pixels * (ROW_BYTES if is_bulk else block.input_pitch)


def _input_map(problem: Problem, block: Block) -> TensorMap | None:
    input = problem.input
    fills_rows = block.chunk_words == MAX_CHUNK_WORDS  # as the swizzle needs
    if not (block.copies_in_bulk and fills_rows and _has_even_pixels(input)):
        return None
    axes = [
        MapAxis(input.shape[1], input.strides[1], block.chunk_channels),
        MapAxis(input.elements // input.shape[1], input.strides[3], block.pixels),
    ]
    return map_tensor("input", problem, input, axes, as_factor=True)


def _has_even_pixels(input: View) -> bool:
    """Whether channels are neighbours, and all pixels of all images lie a column stride apart."""
    (_, _, height, width), (image, channel, _, col) = input.shape, input.strides
    return channel == 1 and height == 1 and image == width * col


def _with_planes_as_rows(problem: Problem) -> Problem:
    """A lone pointwise stage has no use for rows, and one long row allows wider vectors."""
    pointwise, output = problem.pointwise, problem.output.as_one_row()
    assert pointwise is not None and output is not None
    input = problem.input.as_one_row()
    residual = pointwise.residual and pointwise.residual.as_one_row()
    if input is None or (pointwise.residual and not residual) or output.shape[3] > MAX_AXIS:
        return problem
    if input.shape[3] == 1:  # the next pixel is the next image's
        input = replace(input, strides=(*input.strides[:3], input.strides[0]))
    pointwise = replace(pointwise, residual=residual)
    return replace(problem, input=input, pointwise=pointwise, given_output=output)
