"""Launches of kernels/register_depthwise_flat.cu."""

from typing import NamedTuple

from sepconv.arguments import MAX_AXIS, pack_call, pack_divisor, pack_ints, problem_constants
from sepconv.plan import DeviceLimits, Kernel, Plan, paths_taken
from sepconv.problem import VECTOR_BYTES, Problem
from sepconv.tiling.arithmetic import WARP_SIZE, ceil_div, even_share, round_up
from sepconv.tiling.patch import (
    MANY_TAPS,
    PATCH_PATHS,
    Patch,
    launch_bound,
    patch_constants,
    patch_paths,
    row_patch,
    store_vector,
)

KERNEL = Kernel(
    "register_depthwise_flat",
    "register_depthwise_flat.cu",
    "RegisterDepthwiseFlat",
    paths=(*PATCH_PATHS, "bands", "several_planes", "staged_output", "direct_output"),
    tuned=True,
)
MAX_THREADS = 128
MIN_BLOCKS = 4  # for each multiprocessor, where the problem has that much work


class Tile(NamedTuple):
    patch: Patch
    planes: int
    band_rows: int  # all of the output's rows, if there are several planes
    threads: int
    stages_output: bool


def applies(problem: Problem) -> bool:
    batch, channels, height, width = problem.input.shape
    out_height, out_width = problem.output.shape[2:]
    return (
        problem.input.is_dense_nchw
        and problem.output.is_dense_nchw
        and problem.multiplier == 1
        and max(batch * channels, height * width, out_height * out_width) <= MAX_AXIS
    )


def choose_tile(problem: Problem, device: DeviceLimits) -> Tile | None:
    """None if the problem is not flat, or if one band of it would crowd out other blocks."""
    if not applies(problem):
        return None
    assert problem.depthwise is not None
    patch = row_patch(problem)
    # Staging turns ragged stores into whole vectors, at a cost in instructions.
    stages = store_vector(problem, patch) < patch.cols and problem.depthwise.taps < MANY_TAPS
    # One patch for each thread: small blocks overlap one's copy with another's arithmetic.
    outputs = problem.output.elements // (MIN_BLOCKS * device.multiprocessors)
    patches = min(MAX_THREADS, max(WARP_SIZE, outputs // (patch.rows * patch.cols)))
    while patches:
        tile = fill_block(problem, patch, patches, MAX_THREADS, stages)
        if sum(buffer_bytes(problem, tile)) <= device.shared_bytes_for(MIN_BLOCKS):
            return tile
        patches //= 2
    return None


def fill_block(problem: Problem, patch: Patch, patches: int, threads: int, stages: bool) -> Tile:
    """The tile that gives a block up to this many patches, and at least one row of them."""
    batch, channels, height, width = problem.output.shape
    patch_rows, patch_cols = ceil_div(height, patch.rows), ceil_div(width, patch.cols)
    planes = max(1, min(batch * channels, patches // (patch_rows * patch_cols)))
    band = even_share(patch_rows, patches // patch_cols)
    threads = round_up(even_share(planes * band * patch_cols, threads), WARP_SIZE)
    return Tile(patch, planes, min(height, band * patch.rows), threads, stages)


def buffer_bytes(problem: Problem, tile: Tile) -> tuple[int, int, int]:
    """The shared memory for input, output and taps."""
    assert problem.depthwise is not None
    rows, cols = problem.depthwise.rows, problem.depthwise.cols

    def skewed(elements: int) -> int:
        return round_up(elements * problem.element_bytes, VECTOR_BYTES) + VECTOR_BYTES

    in_rows = (tile.planes - 1) * rows.size + min(rows.size, rows.span(tile.band_rows))
    outputs = tile.planes * tile.band_rows * cols.outputs
    taps = tile.planes * rows.taps * cols.taps
    return skewed(in_rows * cols.size), skewed(outputs) if tile.stages_output else 0, 4 * taps


def plan(problem: Problem, tile: Tile) -> Plan:
    batch, channels, height, width = problem.output.shape
    bands = ceil_div(height, tile.band_rows)
    input_bytes, output_bytes, taps_bytes = buffer_bytes(problem, tile)
    patches = (ceil_div(tile.band_rows, tile.patch.rows), ceil_div(width, tile.patch.cols))
    tiling = b"".join(map(pack_divisor, (bands, channels, *patches))) + pack_ints(
        batch * channels, tile.planes, tile.band_rows, input_bytes, input_bytes + output_bytes
    )
    constants = problem_constants(problem) | patch_constants(problem, tile.patch)
    constants |= {
        "kMaxThreads": MAX_THREADS,
        "kMinBlocks": launch_bound(problem),
        "kStagesOutput": tile.stages_output,
    }
    return Plan(
        KERNEL,
        constants,
        blocks=ceil_div(batch * channels, tile.planes) * bands,
        threads=tile.threads,
        shared_bytes=input_bytes + output_bytes + taps_bytes,
        arguments=pack_call(problem) + tiling,
        paths=paths_taken(
            **patch_paths(problem, constants),
            bands=bands > 1,
            several_planes=tile.planes > 1,
            staged_output=tile.stages_output,
            direct_output=not tile.stages_output,
        ),
    )
