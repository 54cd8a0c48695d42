"""A call as the user made it: its tensors and its options."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, SupportsIndex

from torch import Tensor, nn

PLAIN_TENSORS = (Tensor, nn.Parameter)  # any other type may override what operators do
Pair = tuple[int, int]
PairLike = SupportsIndex | Sequence[SupportsIndex]
Sides = tuple[Pair, ...]  # (before, after) for each axis
Padding = tuple[Any, ...] | str  # an integer for each axis, Sides, "same" or "valid"


class Operands(NamedTuple):
    """In the order of the pointers in kernels/call.cuh. The weights present decide the stages."""

    input: Tensor
    depthwise_weight: Tensor | None = None
    depthwise_bias: Tensor | None = None
    pointwise_weight: Tensor | None = None
    pointwise_bias: Tensor | None = None
    residual: Tensor | None = None

    def depthwise_stage(self) -> "Operands":
        return Operands(self.input, self.depthwise_weight, self.depthwise_bias)

    def pointwise_stage(self, intermediate: Tensor) -> "Operands":
        return Operands(intermediate, None, None, *self[3:])


class Options(NamedTuple):
    """The geometry has an entry for each axis: height and width, or the length of a 1-D call."""

    stride: tuple[int, ...] = (1, 1)
    padding: Padding = (0, 0)
    dilation: tuple[int, ...] = (1, 1)
    depthwise_activation: str | None = None
    pointwise_activation: str | None = None

    @property
    def axes(self) -> int:
        return len(self.stride)

    def is_unbatched(self, input: Tensor) -> bool:
        return input.dim() == self.axes + 1


def per_axis(name: str, value: Any, axes: int = 2) -> tuple[int, ...]:
    """An integer for each axis, from anything that F.conv1d or F.conv2d takes for them."""
    if type(value) is int:
        return (value,) * axes
    if not isinstance(value, (tuple, list)):
        return (integer(name, value),) * axes
    if len(value) != axes and len(value) != 1:
        wanted = "one integer" if axes == 1 else "one integer or two"
        raise RuntimeError(f"{name} must be {wanted}, but got {value}")
    first, last = value[0], value[-1]
    if type(first) is not int or type(last) is not int:
        # PyTorch refuses a bool only in the first place.
        first, last = integer(name, first), int(last) if type(last) is bool else integer(name, last)
    return (first, last) if axes == 2 else (first,)


def integer(name: str, value: Any) -> int:
    if type(value) is int:
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be made of integers, but got {value!r}")
    return operator.index(value)
