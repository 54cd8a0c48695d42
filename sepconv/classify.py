"""A general convolution's options, and which of our operators computes it."""

from collections.abc import Sequence
from typing import Any, Literal

from sepconv.padding import read_padding
from sepconv.request import Options, per_axis

NO_PADDING = ((0, 0), "same", "valid")  # for a 1x1 filter


def options_of(axes: int, stride: Any, padding: Any, dilation: Any, *activations: Any) -> Options:
    return Options(
        per_axis("stride", stride, axes),
        read_padding(padding, axes),
        per_axis("dilation", dilation, axes),
        *activations,
    )


def operator_of(
    channels: int, groups: int, filter_size: Sequence[int], options: Options
) -> Literal["depthwise", "pointwise"] | None:
    """A plain 1x1 filter over one channel is both, and counts as pointwise."""
    if (
        groups == 1
        and tuple(filter_size) == options.stride == options.dilation == (1, 1)
        and options.padding in NO_PADDING
    ):
        return "pointwise"
    return "depthwise" if groups == channels else None
