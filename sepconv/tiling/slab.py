"""Launches of kernels/register_depthwise_slab.cu."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from sepconv.arguments import (
    MAX_AXIS,
    filter_constants,
    pack_call,
    pack_divisor,
    pack_grid,
    pack_ints,
    problem_constants,
)
from sepconv.plan import DeviceLimits, Kernel, Plan, paths_taken
from sepconv.problem import Problem
from sepconv.tiling.arithmetic import SECTOR_BYTES, WARP_SIZE, ceil_div, even_share, round_up
from sepconv.tiling.axis import fit_length, is_dilated
from sepconv.tiling.patch import (
    MANY_TAPS,
    MAX_BLOCK_TAPS,
    WIDE_FILTER_PATCH,
    Patch,
    covers,
    has_tap_blocks,
    max_lanes,
    patch_constants,
    patch_paths,
)

KERNEL = Kernel(
    "register_depthwise_slab",
    "register_depthwise_slab.cu",
    "RegisterDepthwiseSlab",
    paths=(
        *("vector_loads", "vector_stores", "channel_vectors", "tap_blocks", "spaced_rows"),
        *("spaced_cols", "clipped", "several_slabs", "several_passes"),
    ),
    tuned=True,
)
THREADS = 256
RESIDENT_BLOCKS = 2
FULL_SLAB_TAPS = 100  # the filters of a whole warp of channels would take too long to stage
STAGING_COST = 0.25  # as a share of one pass over a block's patches


class Tile(NamedTuple):
    patch: Patch
    passes: int = 0  # patches for each thread; zero leaves it to the size of the launch


def applies(problem: Problem, device: DeviceLimits) -> bool:
    assert problem.depthwise is not None
    batch, channels, height, width = problem.output.shape
    return (
        (problem.channels_last or (channels > 1 and problem.input.is_channels_dense))
        and batch * height * width <= MAX_AXIS
        and taps_bytes(problem, 1, 2) <= device.shared_bytes_for(RESIDENT_BLOCKS)
    )


def choose_patch(problem: Problem) -> Patch:
    assert problem.depthwise is not None
    rows, cols, taps = problem.depthwise.rows, problem.depthwise.cols, problem.depthwise.taps
    # Two channels fill a 32-bit access in the 16-bit types, but they double the taps in registers.
    pairs = min(2, max_lanes(problem)) if taps <= MANY_TAPS else 1
    is_half, is_strided = problem.element_bytes == 2, problem.depthwise.is_strided
    lanes = pairs if is_half else 1
    if rows.taps == 1 and cols.outputs <= 8 and not is_strided:
        patch = Patch(2, 8, lanes, clips=True)
    elif rows.taps == 1:
        patch = Patch(1, 16, lanes if cols.stride == 1 else 1)
    elif cols.taps == 1:
        patch = Patch(fit_length(rows, (8,)), 2, lanes)
    elif is_dilated(rows) or is_dilated(cols):
        patch = Patch(fit_length(rows, (4,)), 3, pairs)
    elif not is_strided and cols.taps > 7:
        patch = WIDE_FILTER_PATCH
    elif not is_strided and (taps > MAX_BLOCK_TAPS or (is_half and covers(problem, 7, 7))):
        patch = Patch(7, 7, clips=True)
    elif is_strided or lanes > 1:
        is_square = fit_length(rows, (4, 7)) == 4
        patch = Patch(4, 4, lanes) if is_square else Patch(7, 2, lanes, clips=True)
    else:
        patch = Patch(fit_length(rows, (7, 8)), 4, clips=True)
    return patch.fitted(problem)


def candidates(problem: Problem, device: DeviceLimits) -> Iterator[Plan]:
    lanes = min(2, max_lanes(problem))
    shapes = {(4, 4, 1), (7, 4, 1), (8, 4, 1), (2, 4, 1), (4, 4, lanes), (7, 2, lanes)}
    patches = [choose_patch(problem), *(Patch(*it).fitted(problem) for it in sorted(shapes))]
    for tile in itertools.product(patches, (1, 2, 4)):
        yield plan(problem, device, Tile(*tile))


def plan(problem: Problem, device: DeviceLimits, tile: Tile) -> Plan:
    batch, channels = problem.output.shape[:2]
    patch = tile.patch
    slab_threads = _slab_threads(problem, device, patch.lanes)
    slabs = ceil_div(channels, slab_threads * patch.lanes)
    patches, per_pass = (batch, 1, *patch.counts(problem)), THREADS // slab_threads

    def blocks(passes: int) -> int:
        return slabs * ceil_div(math.prod(patches), per_pass * passes)

    def duration(passes: int) -> float:
        waves = ceil_div(blocks(passes), RESIDENT_BLOCKS * device.multiprocessors)
        return waves * (passes + STAGING_COST)

    passes = tile.passes or min((1, 2), key=duration)
    constants = problem_constants(problem) | patch_constants(problem, patch)
    constants |= filter_constants(problem)
    is_heavy = has_tap_blocks(constants) or constants["kColStride"] != 1
    constants |= {
        "kOutputColPitch": problem.output.strides[3],
        "kSlabThreads": slab_threads,
        "kTapPitch": tap_pitch(slab_threads, patch.lanes),
        "kMaxThreads": THREADS,
        "kMinBlocks": 1 if is_heavy and not device.is_hopper else RESIDENT_BLOCKS,
    }
    tiling = pack_grid(*patches) + pack_divisor(slabs) + pack_ints(per_pass * passes)
    return Plan(
        KERNEL,
        constants,
        blocks=blocks(passes),
        threads=per_pass * slab_threads,
        shared_bytes=taps_bytes(problem, slab_threads, patch.lanes),
        arguments=pack_call(problem) + tiling,
        paths=patch_paths(constants)
        | paths_taken(
            several_slabs=slabs > 1, several_passes=passes > 1 and math.prod(patches) > per_pass
        ),
        tile=f"patch {patch}, {tile.passes or 'any'} passes",
    )


def _slab_threads(problem: Problem, device: DeviceLimits, lanes: int) -> int:
    assert problem.depthwise is not None
    most = WARP_SIZE if problem.depthwise.taps <= FULL_SLAB_TAPS else WARP_SIZE // 2
    while most > 1 and taps_bytes(problem, most, lanes) > device.shared_bytes_for(RESIDENT_BLOCKS):
        most //= 2
    return share_channels(problem.output.shape[1], lanes, problem.element_bytes, most)


def share_channels(channels: int, lanes: int, element_bytes: int, most: int) -> int:
    """The threads of a slab: an even share, in whole sectors of memory where it can be."""
    threads, sector = channels // lanes, SECTOR_BYTES // (element_bytes * lanes)
    return min(threads, most, round_up(even_share(threads, most), sector))


def tap_pitch(slab_threads: int, lanes: int) -> int:
    return (slab_threads | 1) * lanes  # odd, so that staging spreads over the banks


def taps_bytes(problem: Problem, slab_threads: int, lanes: int) -> int:
    assert problem.depthwise is not None
    return 4 * tap_pitch(slab_threads, lanes) * problem.depthwise.taps
