"""Launches of kernels/register_depthwise_flat.cu."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from sepconv.arguments import MAX_AXIS, pack_call, pack_divisor, pack_ints, problem_constants
from sepconv.plan import DeviceLimits, Kernel, Plan, paths_taken
from sepconv.problem import VECTOR_BYTES, Problem
from sepconv.tiling.arithmetic import WARP_SIZE, ceil_div, even_share, round_up
from sepconv.tiling.axis import fit_length, is_dilated
from sepconv.tiling.patch import (
    FEW_TAPS,
    MANY_TAPS,
    MAX_BLOCK_TAPS,
    WIDE_FILTER_PATCH,
    Patch,
    covers,
    has_tap_blocks,
    patch_constants,
    patch_paths,
    suits_28_cols,
)

KERNEL = Kernel(
    "register_depthwise_flat",
    "register_depthwise_flat.cu",
    "RegisterDepthwiseFlat",
    paths=(
        *("vector_loads", "vector_stores", "tap_blocks", "spaced_rows", "spaced_cols", "clipped"),
        *("bands", "several_planes", "staged_output", "direct_output", "multiplier"),
    ),
    tuned=True,
)
MAX_THREADS = 128
MIN_BLOCKS = 4  # for each multiprocessor, where the problem has that much work
LARGE_PATCH_INPUTS = 49  # half as many of these fill a block's share of shared memory
SMALL_PATCH_INPUTS = 20  # in 16 bits, too little work to repay the start of a block


class Tile(NamedTuple):
    patch: Patch
    planes: int  # of the input
    band_rows: int  # all of the output's rows, if there are several planes
    threads: int
    stages_output: bool
    name: str


def applies(problem: Problem) -> bool:
    assert problem.depthwise is not None
    height, width = problem.input.shape[2:]
    out_elements = problem.multiplier * math.prod(problem.output.shape[2:])
    return (
        problem.input.with_batch(1).is_dense_nchw
        and problem.output.is_dense_nchw
        and problem.depthwise.weight.is_dense_nchw
        and max(height * width, out_elements) <= MAX_AXIS  # offsets within a block are 32-bit
    )


def choose_patch(problem: Problem) -> Patch:
    """The image size picks one of a few patches, which bounds the builds of a layer."""
    assert problem.depthwise is not None
    rows, cols, taps = problem.depthwise.rows, problem.depthwise.cols, problem.depthwise.taps
    width = problem.output.shape[3]
    vector = problem.input.vector_along(3, problem.element_bytes)
    height = 1 if rows.taps == 1 else fit_length(rows, (7, 4) if taps <= FEW_TAPS else (7, 8))

    if cols.stride > 1:  # outputs share few inputs, and more threads keep more loads in flight
        is_tall = taps > FEW_TAPS or is_dilated(rows)
        return Patch(height if is_tall else min(height, 4), 2, vector=4)
    if rows.taps == 1 and not covers(problem, 7, 7):
        # An odd step between threads spreads single loads over the banks.
        return Patch(1, 13, vector=1) if vector == 1 else Patch(1, 32 // problem.element_bytes)
    if is_dilated(rows) or is_dilated(cols):
        return Patch(height, 3, vector=1) if vector < 4 else Patch(height, max(4, vector))
    if cols.taps > FEW_TAPS and rows.taps > 1:
        is_wide = vector > 1 and suits_28_cols(width)
        return Patch(1, 28, vector=4) if is_wide else WIDE_FILTER_PATCH

    # A patch that spans its plane skips the padding, and its outputs are one run.
    if covers(problem, 4, 4):
        return Patch(4, 4, vector=1, clips=True)
    if covers(problem, 7, 7):
        return Patch(7 if problem.element_bytes == 2 else 4, 7, vector=1, clips=True)
    if vector == 1:
        return Patch(4 if taps <= FEW_TAPS else 7, 5, vector=1)
    if 8 < width <= 14 and vector == 2 and rows.taps <= FEW_TAPS:
        return Patch(2, 14, vector=2, clips=True)
    if vector == 8 and taps <= MANY_TAPS and cols.taps > 1:
        return Patch(2 if taps <= FEW_TAPS else 4, 8)
    return Patch(7 if vector == 2 else height, 4)


def choose_tile(problem: Problem, device: DeviceLimits) -> Tile | None:
    """None if the problem is not flat, or if one band of it would crowd out other blocks."""
    if not applies(problem):
        return None
    assert problem.depthwise is not None
    rows, cols, taps = problem.depthwise.rows, problem.depthwise.cols, problem.depthwise.taps
    patch = choose_patch(problem).fitted(problem)
    # Staging turns ragged stores into whole vectors, at a cost in instructions.
    is_light = taps <= MANY_TAPS or (patch.cols > 4 and (taps <= MAX_BLOCK_TAPS or patch.clips))
    stages = is_light and patch.store_vector(problem) < patch.cols

    # Small blocks overlap one's copy with another's arithmetic. Large ones idle fewer threads.
    patch_inputs = patch.rows * rows.stride * patch.cols * cols.stride
    if patch_inputs >= LARGE_PATCH_INPUTS or (patch.clips and taps > MAX_BLOCK_TAPS):
        patches = MAX_THREADS // 2
    elif patch_inputs <= SMALL_PATCH_INPUTS and problem.element_bytes == 2:
        patches = 2 * MAX_THREADS
    elif is_dilated(rows):
        patches = MAX_THREADS if taps > MANY_TAPS else 2 * MAX_THREADS
    elif taps > MANY_TAPS and rows.taps > 1 and not patch.clips:
        patches = 2 * MAX_THREADS
    else:
        patches = MAX_THREADS // 2 if rows.taps == 1 else MAX_THREADS
    return _fit_block(problem, device, patch, patches, stages)


def candidates(problem: Problem, device: DeviceLimits) -> Iterator[Plan]:
    if not applies(problem):
        return
    shapes = ((4, 2), (7, 2), (4, 4), (7, 4), (2, 8), (4, 7))
    for patch, patches, stages in itertools.product(
        (choose_patch(problem), *(Patch(*shape) for shape in shapes)), (64, 256), (False, True)
    ):
        if tile := _fit_block(problem, device, patch.fitted(problem), patches, stages):
            yield plan(problem, device, tile)


def _fit_block(
    problem: Problem, device: DeviceLimits, patch: Patch, most: int, stages: bool
) -> Tile | None:
    stages = stages and problem.multiplier == 1  # a band of several planes is not one run
    name = f"patch {patch}, {most} a block" + ", staged output" * stages
    outputs = problem.output.elements // (MIN_BLOCKS * device.multiprocessors)
    patches = min(most, max(WARP_SIZE, outputs // (patch.rows * patch.cols)))
    while True:
        tile = Tile(patch, *_fill_block(problem, patch, patches), stages, name)
        if sum(buffer_bytes(problem, tile)) <= device.shared_bytes_for(MIN_BLOCKS):
            return tile
        if patches == 1:
            return None
        patches //= 2


def _fill_block(problem: Problem, patch: Patch, patches: int) -> tuple[int, int, int]:
    """The planes, rows and threads for up to this many patches, and at least one row of them."""
    height, multiplier = problem.output.shape[2], problem.multiplier
    patch_rows, patch_cols = patch.counts(problem)
    planes = even_share(problem.input.shape[1], patches // (multiplier * patch_rows * patch_cols))
    row_spacing = patch.spacings(problem)[0]
    group_rows, group_patches = patch.rows * row_spacing, multiplier * row_spacing * patch_cols
    groups = even_share(ceil_div(height, group_rows), patches // group_patches)
    band_rows = height if planes > 1 else min(height, groups * group_rows)
    count = planes * multiplier * math.prod(patch.counts(problem, band_rows))
    return planes, band_rows, round_up(even_share(count, MAX_THREADS), WARP_SIZE)


def buffer_bytes(problem: Problem, tile: Tile) -> tuple[int, int, int]:
    """The shared memory for input, output and taps."""
    assert problem.depthwise is not None
    rows, cols = problem.depthwise.rows, problem.depthwise.cols
    in_rows = (tile.planes - 1) * rows.size + min(rows.size, rows.span(tile.band_rows))
    outputs = tile.planes * tile.band_rows * cols.outputs
    taps = tile.planes * problem.multiplier * rows.taps * cols.taps
    skewed = partial(run_bytes, element_bytes=problem.element_bytes)
    return skewed(in_rows * cols.size), skewed(outputs) if tile.stages_output else 0, skewed(taps)


def run_bytes(elements: int, element_bytes: int) -> int:
    """The buffer for a FlatRun, which may start anywhere within a vector."""
    return round_up(elements * element_bytes, VECTOR_BYTES) + VECTOR_BYTES


def plan(problem: Problem, device: DeviceLimits, tile: Tile) -> Plan:
    batch, channels = problem.input.shape[:2]
    bands, groups = (
        ceil_div(problem.output.shape[2], tile.band_rows),
        ceil_div(channels, tile.planes),
    )
    input_bytes, output_bytes, taps_bytes = buffer_bytes(problem, tile)
    patches = tile.patch.counts(problem, tile.band_rows)
    tiling = b"".join(map(pack_divisor, (bands, groups, *patches))) + pack_ints(
        channels, tile.planes, tile.band_rows, input_bytes, input_bytes + output_bytes
    )
    constants = problem_constants(problem) | patch_constants(problem, tile.patch)
    constants |= {
        "kMultiplier": problem.multiplier,
        "kMaxThreads": MAX_THREADS,
        # Zero lets the compiler trade registers for occupancy.
        "kMinBlocks": int((has_tap_blocks(constants) or tile.patch.clips) and not device.is_hopper),
        "kStagesOutput": tile.stages_output,
    }
    return Plan(
        KERNEL,
        constants,
        blocks=batch * groups * bands,
        threads=tile.threads,
        shared_bytes=input_bytes + output_bytes + taps_bytes,
        arguments=pack_call(problem) + tiling,
        paths=patch_paths(constants)
        | paths_taken(
            multiplier=problem.multiplier > 1,
            bands=bands > 1,
            several_planes=tile.planes > 1,
            staged_output=tile.stages_output,
            direct_output=not tile.stages_output,
        ),
        tile=tile.name,
    )
