"""A call as the user made it: its tensors and its options."""

import operator
from collections.abc import Sequence
from typing import NamedTuple, SupportsIndex

from torch import Tensor, nn

PLAIN_TENSORS = (Tensor, nn.Parameter)  # any other type may override what operators do
Pair = tuple[int, int]
PairLike = SupportsIndex | Sequence[SupportsIndex]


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
    stride: Pair = (1, 1)
    padding: Pair | str = (0, 0)
    dilation: Pair = (1, 1)
    depthwise_activation: str | None = None
    pointwise_activation: str | None = None

    def is_unbatched(self, input: Tensor) -> bool:
        return input.dim() == len(self.stride) + 1


def pair(name: str, value: PairLike) -> Pair:
    """A (height, width) pair from anything that F.conv2d takes for one."""
    if type(value) is int:
        return value, value
    if not isinstance(value, (tuple, list)):
        value = (value,)  # type: ignore[assignment]
    assert isinstance(value, (tuple, list))
    if len(value) not in (1, 2):
        raise RuntimeError(f"{name} must be one integer or two, but got {value}")
    height, width = value[0], value[-1]
    if type(height) is int and type(width) is int:
        return height, width
    if isinstance(height, bool) or not all(hasattr(side, "__index__") for side in value):
        raise TypeError(f"{name} must be made of integers, but got {value}")
    return operator.index(height), operator.index(width)
