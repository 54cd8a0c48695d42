"""The constants of kernels/banded_product.cuh: how a filter becomes a banded matrix."""

import math
from typing import NamedTuple

from sepconv.problem import Axis
from sepconv.tiling.arithmetic import ceil_div, even_share, round_up

WARP_PATCHES = 16
CHUNK_COLS = 8  # of a patch, and of each part of its window
MAX_CHUNKS = 12
MAX_BAND_WORDS = 40  # a block of tap rows stays in registers
MAX_TAP_ROWS = 24  # of a filter that is applied in one block
# Short blocks skip more padding, but a narrow filter has too little work in them.
BLOCK_ROWS, NARROW_BLOCK_ROWS = 8, 17
NARROW_WIDTHS = (8, 16)  # each is a build of its own, whose window leaves out the padding


class Band(NamedTuple):
    lead: int  # how far a patch's window starts before its first output's column
    chunks: int

    @property
    def alignment(self) -> int:
        """The most columns that one copy into the window may take."""
        return math.gcd(self.lead, CHUNK_COLS)


def choose_band(cols: Axis) -> Band:
    """The shortest window that holds every input of a patch, and of those the best aligned."""
    before = cols.padding[0]
    after = cols.span(CHUNK_COLS) - before
    for width in NARROW_WIDTHS:
        if max(cols.size, cols.outputs) <= width:
            before, after = min(before, (width - CHUNK_COLS) * cols.stride), min(after, width)
            break
    leads = [round_up(before, multiple) for multiple in (8, 4, 2)]
    bands = [Band(lead, max(1, ceil_div(lead + after, CHUNK_COLS))) for lead in leads]
    return min(bands, key=lambda band: band.chunks)


def tap_rows(rows: Axis, band: Band) -> int:
    """The rows of taps that are applied together."""
    if rows.taps <= min(MAX_TAP_ROWS, MAX_BAND_WORDS // band.chunks):
        return rows.taps
    most = NARROW_BLOCK_ROWS if band.chunks <= 2 else BLOCK_ROWS
    return even_share(rows.taps, min(MAX_BAND_WORDS // band.chunks, most))


def filter_cells(rows: Axis, cols: Axis, block: int) -> int:
    return (rows.taps + (0 if block == rows.taps else block - 1)) * (cols.taps + 1)
