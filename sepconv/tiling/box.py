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

    def constants(self, prefix: str) -> Constants:
        return {f"k{prefix}Group": self.group, f"k{prefix}Lanes": self.lanes}


def choose_access(view: View, channels: int, col_alignment: int, is_output: bool) -> Access:
    if view.strides[3] != 1 and view.strides[1] == 1:
        lanes = math.gcd(view.vector_along(1, ELEMENT_BYTES), channels)
        group = lanes if is_output else max(lanes, math.gcd(channels, NHWC_GROUP))
        return Access(True, group, lanes, 2)
    cols = math.gcd(view.vector_along(3, ELEMENT_BYTES), col_alignment)
    return Access(False, math.gcd(channels, PLANAR_GROUP), 1, cols)


class Layout(NamedTuple):
    access: Access
    extent: Extent  # the most that is moved
    row_pitch: int
    image_pitch: int
    spare_bytes: int = 0  # at the end of each slot

    @property
    def channel_pitch(self) -> int:
        return self.extent.images * self.image_pitch + self.spare_bytes

    @property
    def group_pitch(self) -> int:
        """In NHWC a warp moves several groups at once, so they start on different banks."""
        size, groups = self.access.group * self.channel_pitch, self.groups
        if not self.access.channels_last or groups == 1:
            return size
        skew = round_up(BANK_BYTES // min(groups, BANK_BYTES), VECTOR_BYTES)
        return size + (skew - size) % BANK_BYTES

    @property
    def groups(self) -> int:
        return self.extent.channels // self.access.group

    def slot(self, channel: int) -> int:
        group, place = divmod(channel, self.access.group)
        return group * self.group_pitch + place * self.channel_pitch

    def pack(self, start: int, is_output: bool) -> bytes:
        images, _, rows, cols = self.extent
        # Single columns are loaded in pairs, to fill a word.
        item_cols = self.access.cols if is_output else max(self.access.cols, 2)
        rows = ceil_div(rows, NHWC_ROWS) if self.access.channels_last else rows
        items = pack_grid(images, self.groups, rows, ceil_div(cols, item_cols))
        pitches = (self.group_pitch, self.channel_pitch, self.image_pitch, self.row_pitch)
        return items + pack_ints(self.access.cols, start, *pitches)

    def reach(self, view: View) -> int:
        """A bound on the bytes from the box's corner to any address that a thread computes."""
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
        banks = [(start + i) % chunks_per_pass for start in starts for i in range(patch_cols)]
        return -len(set(banks[:chunks_per_pass]))

    is_stacked = extent.images == 1 and extent.rows > patch_step
    pitch = min(range(least, least + 1 + least // 4), key=conflicts) if is_stacked else least
    image = extent.rows * pitch
    if extent.images > 1 and image >= chunks_per_pass:
        image += (patch_cols - image) % chunks_per_pass
    return Layout(access, extent, pitch * VECTOR_BYTES, image * VECTOR_BYTES)
