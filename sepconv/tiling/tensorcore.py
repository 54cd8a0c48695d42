"""Launches of kernels/tensorcore_depthwise.cu."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from sepconv.arguments import (
    filter_constants,
    pack_call,
    pack_divisor,
    pack_grid,
    pack_ints,
    problem_constants,
)
from sepconv.plan import DeviceLimits, Kernel, Plan, paths_taken
from sepconv.problem import VECTOR_BYTES, Problem
from sepconv.tiling import banded
from sepconv.tiling.arithmetic import WARP_SIZE, ceil_div, even_share, power_of_two_above, round_up
from sepconv.tiling.axis import count_patches, fit_length, is_dilated, shares_inputs, spacing
from sepconv.tiling.banded import CHUNK_COLS, WARP_PATCHES
from sepconv.tiling.box import ELEMENT_BYTES, Extent, Layout, choose_access, lay_out
from sepconv.tiling.patch import MANY_TAPS

KERNEL = Kernel(
    "tensorcore_depthwise",
    "tensorcore_depthwise.cu",
    "TensorcoreDepthwise",
    paths=(
        *("row_copies", "row_gather", "channel_vectors", "tap_blocks", "half_chunk", "spaced_rows"),
        *("bands", "column_tiles", "several_images", "several_rounds", "shared_channels"),
    ),
    tuned=True,
)
MAX_WARPS = 8
SHORT_SPAN = 9  # rows of a filter; up to here one warp's patches are mostly not halo
HUGE_TAPS = 400  # the filters then take as much shared memory as the planes
TALL_PATCH_ROWS = 14
LIGHT_REGISTERS, HEAVY_REGISTERS = 64, 80  # of sums, bands and addresses


class Tile(NamedTuple):
    patch_rows: int
    channels: int  # of the input, in one box
    patch_warps: int  # that share a channel, at most
    warps: int

    def __str__(self) -> str:
        return "{} rows, {} channels, {} of {} warps each".format(*self)


class Buffers(NamedTuple):
    """A box in shared memory: the slots of its channels, then their biases and filters."""

    input: Layout
    output: Layout
    round_channels: int
    zeros: int  # within each slot
    biases: int
    filters: int
    end: int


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
    rows, cols = problem.depthwise.rows, problem.depthwise.cols
    # Patches that interleave must all lie in one box.
    if not shares_inputs(rows) or _row_spacing(problem, tile) > MAX_WARPS * WARP_PATCHES:
        tile = tile._replace(patch_rows=1)
    band, row_spacing = banded.choose_band(cols), _row_spacing(problem, tile)
    buffers = _fit_buffers(problem, device, tile)
    if buffers.end > device.block_shared_bytes:  # its offsets might not even fit the arguments
        return Plan(KERNEL, {}, 1, WARP_SIZE, buffers.end, b"")
    input, output = buffers.input, buffers.output
    box = output.extent._replace(channels=input.extent.channels)
    batch, in_channels = problem.input.shape[:2]
    boxes = list(map(ceil_div, (batch, in_channels, rows.outputs, cols.outputs), box))
    patch_cols = ceil_div(box.cols, CHUNK_COLS)
    patches = _count_patches(problem, tile, box)
    sharers = ceil_div(patches, WARP_PATCHES)

    tiling = pack_grid(*boxes) + input.pack(False) + output.pack(True)
    tiling += pack_ints(box.images, box.channels, box.rows, patch_cols * CHUNK_COLS)
    tiling += b"".join(map(pack_divisor, (patch_cols, box.images, buffers.round_channels)))
    tiling += pack_ints(patches, batch, in_channels, _window_cols(problem, patch_cols), band.lead)
    tiling += pack_ints(buffers.zeros, buffers.biases, buffers.filters, buffers.end)
    reach = max(input.reach(problem.input), output.reach(problem.output))
    constants = (
        problem_constants(problem) | filter_constants(problem) | input.access.constants("Input")
    )
    constants |= output.access.constants("Output") | {
        "Offset": "int" if reach < 2**31 else "i64",
        "kChannelsLast": output.access.channels_last,
        "kInputChannelsLast": input.access.channels_last,
        "kPatchRows": tile.patch_rows,
        "kRowSpacing": row_spacing,
        "kMultiplier": problem.multiplier,
        "kChunks": band.chunks,
        "kTapRows": banded.tap_rows(rows, band),
        "kMaxThreads": MAX_WARPS * WARP_SIZE,
        "kMinBlocks": _launch_bound(problem, device, tile),
    }
    return Plan(
        KERNEL,
        constants,
        blocks=math.prod(boxes),
        threads=sharers * buffers.round_channels * WARP_SIZE,
        shared_bytes=buffers.end,
        arguments=pack_call(problem) + tiling,
        paths=paths_taken(
            row_copies=not input.access.channels_last and input.access.cols > 1,
            row_gather=input.access.cols == 1,
            channel_vectors=input.access.lanes > 1 and output.access.lanes > 1,
            tap_blocks=constants["kTapRows"] != rows.taps,
            half_chunk=band.chunks % 2 == 1,
            spaced_rows=row_spacing > 1,
            bands=boxes[2] > 1,
            column_tiles=boxes[3] > 1,
            several_images=box.images > 1,
            several_rounds=output.extent.channels > buffers.round_channels,
            shared_channels=sharers > 1,
        ),
        tile=str(tile),
    )


def _fit_buffers(problem: Problem, device: DeviceLimits, tile: Tile) -> Buffers:
    """The largest box, within the tile, that leaves room and work for other blocks."""
    assert problem.depthwise is not None
    all_patches = problem.output.elements // (tile.patch_rows * CHUNK_COLS * problem.multiplier)
    per_block = all_patches // (2 * device.multiprocessors * tile.channels)
    patches = min(
        tile.patch_warps * WARP_PATCHES, max(WARP_PATCHES, power_of_two_above(per_block + 1))
    )
    while patches:
        buffers = _place(problem, tile, _choose_box(problem, tile, patches))
        if buffers.end <= device.shared_bytes_for(2 if patches > WARP_PATCHES else 1):
            return buffers
        patches //= 2
    if tile.channels == 1:
        return buffers  # the plan will name the limit
    return _fit_buffers(problem, device, tile._replace(channels=tile.channels // 2))


def _choose_box(problem: Problem, tile: Tile, patches: int) -> Extent:
    """The outputs of up to this many patches, in the shape that stages and computes least."""
    assert problem.depthwise is not None
    rows, cols = problem.depthwise.rows, problem.depthwise.cols
    batch, _, height, width = problem.output.shape
    row_spacing = _row_spacing(problem, tile)
    group_rows = tile.patch_rows * row_spacing
    channels = min(tile.channels, power_of_two_above(problem.input.shape[1]))

    def shaped(most_cols: int) -> Extent:
        patch_cols = even_share(ceil_div(width, CHUNK_COLS), min(most_cols, patches // row_spacing))
        groups = even_share(ceil_div(height, group_rows), patches // (patch_cols * row_spacing))
        box_rows = min(height, groups * group_rows)
        per_image = patch_cols * count_patches(box_rows, tile.patch_rows, row_spacing)
        images = even_share(batch, patches // per_image)
        return Extent(images, channels, box_rows, min(width, patch_cols * CHUNK_COLS))

    def work(box: Extent) -> int:
        count = _count_patches(problem, tile, box)
        computed = round_up(count, WARP_PATCHES) * tile.patch_rows * CHUNK_COLS
        staged = min(rows.size, rows.span(box.rows)) * min(cols.size, cols.span(box.cols))
        boxes = ceil_div(height, box.rows) * ceil_div(width, box.cols) * ceil_div(batch, box.images)
        return boxes * (computed + box.images * staged)

    return min((shaped(max(1, patches >> halvings)) for halvings in range(6)), key=work)


def is_sequences(problem: Problem) -> bool:
    """Whether each image is one row. A patch then spans several, which share the work on a band."""
    assert problem.depthwise is not None
    return problem.depthwise.rows.padded_size == 1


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


def _row_spacing(problem: Problem, tile: Tile) -> int:
    assert problem.depthwise is not None
    return spacing(problem.depthwise.rows, tile.patch_rows)


def _count_patches(problem: Problem, tile: Tile, box: Extent) -> int:
    rows = count_patches(box.rows, tile.patch_rows, _row_spacing(problem, tile))
    return box.images * rows * ceil_div(box.cols, CHUNK_COLS)


def _window_cols(problem: Problem, patch_cols: int) -> int:
    assert problem.depthwise is not None
    cols = problem.depthwise.cols
    return ((patch_cols - 1) * cols.stride + banded.choose_band(cols).chunks) * CHUNK_COLS


def _place(problem: Problem, tile: Tile, box: Extent) -> Buffers:
    assert problem.depthwise is not None
    rows, cols = problem.depthwise.rows, problem.depthwise.cols
    band, patch_cols = banded.choose_band(cols), ceil_div(box.cols, CHUNK_COLS)
    row_cols = window = _window_cols(problem, patch_cols)
    if box.cols == cols.outputs:  # one row's right padding is the next one's left padding
        row_cols = min(window, cols.size + max(band.lead, cols.padding[1]))
    staged = box._replace(rows=min(rows.size, rows.span(box.rows)), cols=min(cols.size, window))
    results = box._replace(channels=box.channels * problem.multiplier)
    step = tile.patch_rows if _row_spacing(problem, tile) == 1 else 1
    reading = choose_access(problem.input, staged.channels, band.alignment, is_output=False)
    writing = choose_access(problem.output, results.channels, CHUNK_COLS, is_output=True)
    input = lay_out(reading, staged, row_cols, patch_cols * cols.stride, step * rows.stride)
    output = lay_out(writing, results, patch_cols * CHUNK_COLS, patch_cols, step)

    # Zeros that stand in for the rows of padding. The last row's windows may run into them.
    zeros = input.channel_pitch
    spare_cols = max(band.chunks * CHUNK_COLS, round_up(window - row_cols, CHUNK_COLS))
    input = input.with_slots(zeros + spare_cols * ELEMENT_BYTES)
    if problem.multiplier == 1:
        size = max(input.channel_pitch, output.channel_pitch)
        input, output = input.with_slots(size), output.with_slots(size)
    else:
        output = output.with_slots(output.channel_pitch)
        input = input._replace(start=output.end)

    sharers = ceil_div(_count_patches(problem, tile, box), WARP_PATCHES)
    round_channels = even_share(results.channels, tile.warps // sharers)
    biases = input.end
    filters = biases + round_up(4 * results.channels, VECTOR_BYTES)
    cells = results.channels * banded.filter_cells(rows, cols, banded.tap_rows(rows, band))
    end = filters + round_up(cells * ELEMENT_BYTES, VECTOR_BYTES)
    return Buffers(input, output, round_channels, zeros, biases, filters, end)
