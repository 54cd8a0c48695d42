"""Launches of kernels/register_depthwise_flat.cu."""

from typing import NamedTuple

from sepconv.arguments import MAX_AXIS, pack_call, pack_divisor, pack_ints, problem_constants
from sepconv.plan import DeviceLimits, Kernel, Plan, paths_taken
from sepconv.problem import VECTOR_BYTES, Problem
from sepconv.tiling.arithmetic import WARP_SIZE, ceil_div, even_share, round_up
from sepconv.tiling.patch import PATCH_PATHS, Patch, patch_constants, patch_paths

KERNEL = Kernel(
    "register_depthwise_flat",
    "register_depthwise_flat.cu",
    "RegisterDepthwiseFlat",
    paths=(*PATCH_PATHS, "bands", "several_planes", "staged_output", "direct_output"),
    tuned=True,
)
MAX_THREADS = 256


class Tile(NamedTuple):
    patch: Patch
    planes: int
    band_rows: int  # all of the output's rows, if there are several planes
    threads: int
    stages_output: bool
    resident_blocks: int = 2  # of MAX_THREADS each, which caps the registers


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
    if not applies(problem):
        return None
    tile = fill_block(
        problem, Patch(4, 2).fitted(problem), 512, 256, problem.output.shape[3] % 4 != 0
    )
    return tile if sum(buffer_bytes(problem, tile)) <= device.shared_bytes_for(2) else None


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
        "kMinBlocks": tile.resident_blocks,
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
