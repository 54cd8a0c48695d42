"""Launches of kernels/tensorcore_depthwise.cu."""

import itertools
import math
from collections.abc import Iterator

from sepconv.arguments import filter_constants, problem_constants
from sepconv.plan import DeviceLimits, Kernel, Plan, paths_taken
from sepconv.problem import VECTOR_BYTES, Problem
from sepconv.tiling import banded, box_tiling
from sepconv.tiling.arithmetic import WARP_SIZE, ceil_div, even_share, round_up
from sepconv.tiling.axis import fit_length, is_dilated
from sepconv.tiling.banded import CHUNK_COLS, WARP_PATCHES
from sepconv.tiling.box import ELEMENT_BYTES, Extent
from sepconv.tiling.box_tiling import MAX_WARPS, Buffers, Tile, is_sequences
from sepconv.tiling.patch import MANY_TAPS

KERNEL = Kernel(
    "tensorcore_depthwise",
    "tensorcore_depthwise.cu",
    "TensorcoreDepthwise",
    paths=(*box_tiling.PATHS, "several_rounds", "shared_channels"),
    tuned=True,
)
LOW_SPAN = 3  # rows of a filter; a box one patch high then has little halo
WHOLE_ROW_COLS = 2 * WARP_PATCHES * CHUNK_COLS  # the outputs of two warps, side by side
SHORT_SPAN = 9  # rows of a filter; up to here one warp's patches are mostly not halo
HUGE_TAPS = 400  # the filters then take as much shared memory as the planes
TALL_PATCH_ROWS = 14
LIGHT_REGISTERS, HEAVY_REGISTERS = 64, 80  # of sums, bands and addresses


def choose_tile(problem: Problem) -> Tile:
    assert problem.depthwise is not None
    rows, cols, taps = problem.depthwise.rows, problem.depthwise.cols, problem.depthwise.taps
    is_nhwc = problem.channels_last or problem.input.is_channels_dense
    if is_sequences(problem):
        return Tile(4, 32, 1, MAX_WARPS) if is_nhwc else Tile(4, 8, 2, MAX_WARPS)

    patch_rows = fit_length(rows, (7, 8))
    is_tall = rows.span() > SHORT_SPAN or is_dilated(rows)  # so a low box would be mostly halo
    if is_nhwc:  # more channels make longer runs of global memory, but leave less room for each
        return Tile(patch_rows, 8 if taps > HUGE_TAPS else 16 if is_tall else 32, 4, MAX_WARPS)
    if is_dilated(rows):
        return Tile(patch_rows, 8, 4, 4)
    if rows.taps > banded.MAX_TAP_ROWS and patch_rows == 7 and rows.outputs > 3 * TALL_PATCH_ROWS:
        return Tile(TALL_PATCH_ROWS, 2, 4, 4)  # each band that is loaded serves twice the rows
    if is_tall:
        return Tile(patch_rows, 8 if taps <= MANY_TAPS else 4, 4, MAX_WARPS)
    if rows.stride * cols.stride > 1:
        return Tile(patch_rows, 2, 1, 4)
    if rows.taps == 1:
        return Tile(patch_rows, 4, 1, 2)
    if rows.taps <= LOW_SPAN and WHOLE_ROW_COLS // 2 < cols.outputs <= WHOLE_ROW_COLS:
        return Tile(patch_rows, 8, 2, 4)  # two warps take whole rows, which suits global memory
    plane_patches = ceil_div(rows.outputs, patch_rows) * ceil_div(cols.outputs, CHUNK_COLS)
    idles_a_warp = plane_patches < WARP_PATCHES and WARP_PATCHES % plane_patches > WARP_PATCHES // 4
    return Tile(patch_rows, 8, 2 if idles_a_warp else 1, 4)


def candidates(problem: Problem, device: DeviceLimits) -> Iterator[Plan]:
    rule = choose_tile(problem)
    heights = {rule.patch_rows, 4}
    channels = (8, 16, 32) if problem.channels_last else (2, 4, 8)
    for tile in itertools.product(sorted(heights), channels, (1, 4), (4, MAX_WARPS)):
        yield plan(problem, device, Tile(*tile))


def plan(problem: Problem, device: DeviceLimits, tile: Tile) -> Plan:
    if is_sequences(problem):
        problem = problem.with_images_as_rows()
    assert problem.depthwise is not None
    tile = box_tiling.fit_tile(problem, tile)
    buffers = box_tiling.fit_buffers(problem, device, tile, _place)
    if buffers.end > device.block_shared_bytes:  # its offsets might not even fit the arguments
        return Plan(KERNEL, {}, 1, WARP_SIZE, buffers.end, b"")
    tap_rows = banded.tap_rows(problem.depthwise.rows, banded.choose_band(problem.depthwise.cols))
    sharers = _count_sharers(problem, tile, buffers.box)
    constants = problem_constants(problem) | filter_constants(problem)
    constants |= box_tiling.box_constants(problem, tile, buffers, tap_rows) | {
        "kMaxThreads": MAX_WARPS * WARP_SIZE,
        "kMinBlocks": _launch_bound(problem, device, tile),
    }
    return Plan(
        KERNEL,
        constants,
        blocks=math.prod(box_tiling.count_boxes(problem, buffers)),
        threads=sharers * buffers.round_channels * WARP_SIZE,
        shared_bytes=buffers.end,
        arguments=box_tiling.pack_arguments(problem, tile, buffers, stores_output=True),
        paths=box_tiling.box_paths(problem, tile, buffers, tap_rows)
        | paths_taken(
            several_rounds=buffers.output.extent.channels > buffers.round_channels,
            shared_channels=sharers > 1,
        ),
        tile=str(tile),
    )


def _launch_bound(problem: Problem, device: DeviceLimits, tile: Tile) -> int:
    """The most blocks of all warps whose share of the registers holds the kernel."""
    assert problem.depthwise is not None
    rows, band = problem.depthwise.rows, banded.choose_band(problem.depthwise.cols)
    tap_rows = banded.tap_rows(rows, band)
    registers = 4 * tile.patch_rows + (tap_rows + 2) * band.chunks
    if tap_rows == rows.taps:  # each input row's address is kept too
        registers += (tile.patch_rows - 1) * rows.stride + tap_rows
        is_light = registers <= LIGHT_REGISTERS and band.chunks <= 4 and not problem.channels_last
        if is_light and device.is_hopper:
            return 3
    elif rows.stride > 1:
        return 1
    most = HEAVY_REGISTERS - problem.channels_last  # an NHWC build at the limit spills
    return 2 if registers <= most and device.architecture < 100 else 1


def _count_sharers(problem: Problem, tile: Tile, box: Extent) -> int:
    """The warps that share a channel."""
    return ceil_div(box_tiling.count_box_patches(problem, tile, box), WARP_PATCHES)


def _place(problem: Problem, tile: Tile, box: Extent) -> Buffers:
    assert problem.depthwise is not None
    rows, cols = problem.depthwise.rows, problem.depthwise.cols
    input, output, zeros = box_tiling.lay_out_box(problem, tile, box, stores_output=True)
    if problem.multiplier == 1:
        size = max(input.channel_pitch, output.channel_pitch)
        input, output = input.with_slots(size), output.with_slots(size)
    else:
        output = output.with_slots(output.channel_pitch)
        input = input._replace(start=output.end)

    channels = output.extent.channels
    round_channels = even_share(channels, tile.warps // _count_sharers(problem, tile, box))
    biases = input.end
    filters = biases + round_up(4 * channels, VECTOR_BYTES)
    tap_rows = banded.tap_rows(rows, banded.choose_band(cols))
    cells = channels * banded.filter_cells(rows, cols, tap_rows)
    end = filters + round_up(cells * ELEMENT_BYTES, VECTOR_BYTES)
    return Buffers(input, output, round_channels, zeros, biases, filters, end)
