"""The constants of kernels/box_tiling.cuh: the boxes and patches of the tensor-core kernels."""

from collections.abc import Callable
from typing import NamedTuple

from sepconv.arguments import pack_call, pack_divisor, pack_grid, pack_ints
from sepconv.plan import Constants, DeviceLimits, paths_taken
from sepconv.problem import Problem
from sepconv.tiling import banded
from sepconv.tiling.arithmetic import ceil_div, even_share, power_of_two_at_least, round_up
from sepconv.tiling.axis import count_patches, shares_inputs, spacing
from sepconv.tiling.banded import CHUNK_COLS, WARP_PATCHES
from sepconv.tiling.box import ELEMENT_BYTES, Extent, Layout, choose_access, lay_out

MAX_WARPS = 8
CUT_ROW_COST = 16  # in elements: each piece of an NCHW row is a separate run of global memory
PATHS = (
    *("row_copies", "row_gather", "channel_vectors", "tap_blocks", "half_chunk", "spaced_rows"),
    *("bands", "column_tiles", "several_images"),
)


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

    @property
    def box(self) -> Extent:
        """Its outputs, but its input channels."""
        return self.output.extent._replace(channels=self.input.extent.channels)


Placer = Callable[[Problem, Tile, Extent], Buffers]


def is_sequences(problem: Problem) -> bool:
    """Whether each image is one row. A patch then spans several, which share the work on a band."""
    assert problem.depthwise is not None
    return problem.depthwise.rows.padded_size == 1


def fit_tile(problem: Problem, tile: Tile) -> Tile:
    """Patches that interleave must all lie in one box."""
    assert problem.depthwise is not None
    is_scattered = _row_spacing(problem, tile) > MAX_WARPS * WARP_PATCHES
    is_useless = not shares_inputs(problem.depthwise.rows)
    return tile._replace(patch_rows=1) if is_useless or is_scattered else tile


def fit_buffers(
    problem: Problem, device: DeviceLimits, tile: Tile, place: Placer, resident: int = 2
) -> Buffers:
    """The largest box, within the tile, that leaves room and work for other blocks."""
    assert problem.depthwise is not None
    all_patches = problem.output.elements // (tile.patch_rows * CHUNK_COLS * problem.multiplier)
    per_block = all_patches // (2 * device.multiprocessors * tile.channels)
    patches = min(
        tile.patch_warps * WARP_PATCHES, max(WARP_PATCHES, power_of_two_at_least(per_block + 1))
    )
    while patches:
        buffers = place(problem, tile, _choose_box(problem, tile, patches))
        if buffers.end <= device.shared_bytes_for(resident if patches > WARP_PATCHES else 1):
            return buffers
        patches //= 2
    if tile.channels == 1:
        return buffers  # the plan will name the limit
    return fit_buffers(problem, device, tile._replace(channels=tile.channels // 2), place, resident)


def _choose_box(problem: Problem, tile: Tile, patches: int) -> Extent:
    """The outputs of up to this many patches, in the shape that is cheapest to move and compute."""
    assert problem.depthwise is not None
    rows, cols = problem.depthwise.rows, problem.depthwise.cols
    batch, _, height, width = problem.output.shape
    row_spacing = _row_spacing(problem, tile)
    group_rows = tile.patch_rows * row_spacing
    channels = min(tile.channels, power_of_two_at_least(problem.input.shape[1]))

    def shaped(most_cols: int) -> Extent:
        patch_cols = even_share(ceil_div(width, CHUNK_COLS), min(most_cols, patches // row_spacing))
        groups = even_share(ceil_div(height, group_rows), patches // (patch_cols * row_spacing))
        box_rows = min(height, groups * group_rows)
        per_image = patch_cols * count_patches(box_rows, tile.patch_rows, row_spacing)
        images = even_share(batch, patches // per_image)
        return Extent(images, channels, box_rows, min(width, patch_cols * CHUNK_COLS))

    def work(box: Extent) -> int:
        count = count_box_patches(problem, tile, box)
        computed = round_up(count, WARP_PATCHES) * tile.patch_rows * CHUNK_COLS
        input_rows = min(rows.size, rows.span(box.rows))
        staged = input_rows * min(cols.size, cols.span(box.cols))
        if box.cols < width and not problem.channels_last:
            staged += CUT_ROW_COST * (input_rows + box.rows)
        boxes = ceil_div(height, box.rows) * ceil_div(width, box.cols) * ceil_div(batch, box.images)
        return boxes * (computed + box.images * staged)

    return min((shaped(max(1, patches >> halvings)) for halvings in range(6)), key=work)


def _row_spacing(problem: Problem, tile: Tile) -> int:
    assert problem.depthwise is not None
    return spacing(problem.depthwise.rows, tile.patch_rows)


def count_box_patches(problem: Problem, tile: Tile, box: Extent) -> int:
    rows = count_patches(box.rows, tile.patch_rows, _row_spacing(problem, tile))
    return box.images * rows * ceil_div(box.cols, CHUNK_COLS)


def _window_cols(problem: Problem, patch_cols: int) -> int:
    assert problem.depthwise is not None
    cols = problem.depthwise.cols
    return ((patch_cols - 1) * cols.stride + banded.choose_band(cols).chunks) * CHUNK_COLS


def lay_out_box(
    problem: Problem, tile: Tile, box: Extent, stores_output: bool
) -> tuple[Layout, Layout, int]:
    """The input's slots, the output's planes, and where an input slot has its zeros."""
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
    writing = choose_access(problem.output, results.channels, CHUNK_COLS, stores_output)
    input = lay_out(reading, staged, row_cols, patch_cols * cols.stride, step * rows.stride)
    output = lay_out(writing, results, patch_cols * CHUNK_COLS, patch_cols, step)

    # Zeros that stand in for the rows of padding. The last row's windows may run into them.
    zeros = input.channel_pitch
    spare_cols = max(band.chunks * CHUNK_COLS, round_up(window - row_cols, CHUNK_COLS))
    input = input.with_slots(zeros + spare_cols * ELEMENT_BYTES)
    return input, output, zeros


def count_boxes(problem: Problem, buffers: Buffers) -> list[int]:
    """Along the images, the input's channels, the rows and the columns."""
    sizes = (*problem.input.shape[:2], *problem.output.shape[2:])
    return list(map(ceil_div, sizes, buffers.box))


def pack_arguments(problem: Problem, tile: Tile, buffers: Buffers, stores_output: bool) -> bytes:
    assert problem.depthwise is not None
    box, lead = buffers.box, banded.choose_band(problem.depthwise.cols).lead
    patch_cols = ceil_div(box.cols, CHUNK_COLS)
    tiling = pack_grid(*count_boxes(problem, buffers))
    tiling += buffers.input.pack(False) + buffers.output.pack(stores_output)
    tiling += pack_ints(box.images, box.channels, box.rows, patch_cols * CHUNK_COLS)
    tiling += b"".join(map(pack_divisor, (patch_cols, box.images, buffers.round_channels)))
    tiling += pack_ints(count_box_patches(problem, tile, box), *problem.input.shape[:2])
    tiling += pack_ints(_window_cols(problem, patch_cols), lead)
    tiling += pack_ints(buffers.zeros, buffers.biases, buffers.filters, buffers.end)
    return pack_call(problem) + tiling


def box_constants(problem: Problem, tile: Tile, buffers: Buffers, tap_rows: int) -> Constants:
    assert problem.depthwise is not None
    input, output = buffers.input, buffers.output
    reach = max(input.reach(problem.input), output.reach(problem.output))
    return (input.access.constants("Input") | output.access.constants("Output")) | {
        "Offset": "int" if reach < 2**31 else "i64",
        "kChannelsLast": output.access.channels_last,
        "kInputChannelsLast": input.access.channels_last,
        "kPatchRows": tile.patch_rows,
        "kRowSpacing": _row_spacing(problem, tile),
        "kMultiplier": problem.multiplier,
        "kChunks": banded.choose_band(problem.depthwise.cols).chunks,
        "kTapRows": tap_rows,
    }


def box_paths(problem: Problem, tile: Tile, buffers: Buffers, tap_rows: int) -> frozenset[str]:
    assert problem.depthwise is not None
    reading, boxes = buffers.input.access, count_boxes(problem, buffers)
    return paths_taken(
        row_copies=not reading.channels_last and reading.cols > 1,
        row_gather=reading.cols == 1,
        channel_vectors=reading.lanes > 1 and buffers.output.access.lanes > 1,
        tap_blocks=tap_rows != problem.depthwise.rows.taps,
        half_chunk=banded.choose_band(problem.depthwise.cols).chunks % 2 == 1,
        spaced_rows=_row_spacing(problem, tile) > 1,
        bands=boxes[2] > 1,
        column_tiles=boxes[3] > 1,
        several_images=buffers.box.images > 1,
    )
