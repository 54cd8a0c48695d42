"""The constants of kernels/axis.cuh: how patches cover the height or the width."""

import math
from collections.abc import Sequence

from sepconv.problem import Axis
from sepconv.tiling.arithmetic import ceil_div, round_up

MAX_SHARING_STRIDE = 4  # further apart, neighbouring outputs have too few inputs in common
MAX_SHARING_DILATION = 1024  # keeps the reach of a patch far within 32 bits
DILATED_LENGTHS = (3, 5)  # a dilation leaves each of the interleaved patches a short way to go
PATCH_OVERHEAD = 2  # what such a patch costs beyond its outputs, in outputs


def shares_inputs(axis: Axis) -> bool:
    """Whether a patch of several outputs along this axis is of any use."""
    return axis.stride <= MAX_SHARING_STRIDE and axis.dilation <= MAX_SHARING_DILATION


def spacing(axis: Axis, outputs: int) -> int:
    """How far apart the outputs of a patch lie, so that they share inputs."""
    if outputs == 1 or axis.taps == 1:
        return 1
    return axis.dilation // math.gcd(axis.dilation, axis.stride)


def count_patches(size: int, outputs: int, spacing: int) -> int:
    """Patches that cover `size` outputs."""
    groups, rest = divmod(size, outputs * spacing)
    return groups * spacing + min(rest, spacing)


def is_dilated(axis: Axis) -> bool:
    """Whether its patches interleave."""
    return spacing(axis, 2) > 1


def fit_length(axis: Axis, lengths: Sequence[int]) -> int:
    """The patch length that leaves the fewest outputs idle, and the first of those that tie.

    Every length is a build of its own, so there must be few of them.
    """
    if not shares_inputs(axis):
        return 1
    size = ceil_div(axis.outputs, spacing(axis, 2))
    if is_dilated(axis):
        return min(DILATED_LENGTHS, key=lambda it: ceil_div(size, it) * (it + PATCH_OVERHEAD))
    return min(lengths, key=lambda length: round_up(size, length))
