"""Which of our operators computes a general convolution."""

from collections.abc import Sequence
from typing import Literal

from sepconv.request import Options

_NO_PADDING = ((0, 0), "same", "valid")  # for a 1x1 filter


def operator_of(
    channels: int, groups: int, filter_size: Sequence[int], options: Options
) -> Literal["depthwise", "pointwise"] | None:
    """A plain 1x1 filter over one channel is both, and counts as pointwise."""
    if (
        groups == 1
        and tuple(filter_size) == options.stride == options.dilation == (1, 1)
        and options.padding in _NO_PADDING
    ):
        return "pointwise"
    return "depthwise" if groups == channels else None
