"""The layouts of kernels/box.cuh: where a box of a 16-bit tensor lies in shared memory."""

import math
from typing import NamedTuple

from sepconv.arguments import pack_grid, pack_ints
from sepconv.plan import Constants
from sepconv.problem import VECTOR_BYTES, View
from sepconv.tiling.arithmetic import ceil_div, round_up

ELEMENT_BYTES = 2
BANK_BYTES = 128  # one pass over the banks of shared memory
# What shares the arithmetic of an item: channels in NCHW, and channels and rows in NHWC
PLANAR_GROUP = 8
NHWC_GROUP, NHWC_ROWS = 4, 4
SKEWED_CHANNELS = 8


class Extent(NamedTuple):
    images: int
    channels: int
    rows: int
    cols: int


class Access(NamedTuple):
    """How a box meets global memory."""

    channels_last: bool
    group: int
    lanes: int
    cols: int
    is_ragged: bool

    def constants(self, prefix: str) -> Constants:
        return {
            f"k{prefix}Group": self.group,
            f"k{prefix}Lanes": self.lanes,
            f"k{prefix}IsRagged": self.is_ragged,
        }


def choose_access(view: View, channels: int, col_alignment: int, is_output: bool) -> Access:
    if view.is_channels_dense:
        lanes = math.gcd(view.vector_along(1, ELEMENT_BYTES), channels)
        group = lanes if is_output else max(lanes, math.gcd(channels, NHWC_GROUP))
        return Access(True, group, lanes, 2, view.shape[1] % group != 0)
    cols = math.gcd(view.vector_along(3, ELEMENT_BYTES), col_alignment)
    group = math.gcd(channels, PLANAR_GROUP)
    return Access(False, group, 1, cols, view.shape[1] % group != 0)


class Layout(NamedTuple):
    access: Access
    extent: Extent  # the most that is moved
    row_pitch: int
    image_pitch: int
    channel_pitch: int
    start: int = 0

    @property
    def skew(self) -> int:
        """In NHWC a warp moves several runs of channels at once."""
        runs = ceil_div(self.extent.channels, SKEWED_CHANNELS)
        return round_up(BANK_BYTES // runs, VECTOR_BYTES) % BANK_BYTES

    @property
    def end(self) -> int:
        channels = self.extent.channels
        return (
            self.start
            + channels * self.channel_pitch
            + (channels - 1) // SKEWED_CHANNELS * self.skew
        )

    def with_slots(self, size: int) -> "Layout":
        """An odd number of vectors puts neighbouring channels on different banks."""
        return self._replace(channel_pitch=size | VECTOR_BYTES)

    def pack(self, is_output: bool) -> bytes:
        images, channels, rows, cols = self.extent
        # Single columns are loaded in pairs, to fill a word.
        item_cols = self.access.cols if is_output else max(self.access.cols, 2)
        rows = ceil_div(rows, NHWC_ROWS) if self.access.channels_last else rows
        items = pack_grid(images, channels // self.access.group, rows, ceil_div(cols, item_cols))
        pitches = (self.channel_pitch, self.skew, self.image_pitch, self.row_pitch)
        return items + pack_ints(self.access.cols, self.start, *pitches)

    def reach(self, view: View) -> int:
        """A bound on the bytes from the box's corner to any address that a thread accesses."""
        images, channels, rows, cols = self.extent
        sizes = (images, channels, rows, cols + 2)
        steps = (stride * (size > 1) for size, stride in zip(sizes, view.strides, strict=True))
        return ELEMENT_BYTES * sum(map(math.prod, zip(sizes, steps, strict=True)))


def lay_out(
    access: Access, extent: Extent, row_cols: int, patch_cols: int, patch_step: int
) -> Layout:
    """Pads rows and images so that eight consecutive patches lie on different banks.

    Patches are numbered by column, then image, then row. `patch_cols` counts the 16-byte chunks
    that a row of them advances by, and `patch_step` the rows from one row of them to the next.
    """
    chunks_per_pass = BANK_BYTES // VECTOR_BYTES
    least = ceil_div(row_cols * ELEMENT_BYTES, VECTOR_BYTES)

    def conflicts(pitch: int) -> int:
        starts = range(
            0, ceil_div(chunks_per_pass, patch_cols) * patch_step * pitch, patch_step * pitch
        )
        banks = [
            (start + i) % chunks_per_pass
            for start in starts
            for i in range(min(patch_cols, chunks_per_pass))
        ]
        return -len(set(banks[:chunks_per_pass]))

    is_stacked = extent.images == 1 and extent.rows > patch_step
    pitch = min(range(least, least + 1 + least // 4), key=conflicts) if is_stacked else least
    image = extent.rows * pitch
    if extent.images > 1 and image >= chunks_per_pass:
        image += (patch_cols - image) % chunks_per_pass
    return Layout(
        access, extent, *(VECTOR_BYTES * n for n in (pitch, image, extent.images * image))
    )
