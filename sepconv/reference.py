"""A call computed by PyTorch's own operators."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from sepconv.activations import activate
from sepconv.padding import has_sides, split_for_pytorch
from sepconv.request import Operands, Options


def convolve_with_pytorch(operands: Operands, options: Options) -> Tensor:
    values = operands.input
    if operands.depthwise_weight is not None:
        values = _depthwise(values, operands.depthwise_weight, operands.depthwise_bias, options)
        values = activate(values, options.depthwise_activation)
    if operands.pointwise_weight is not None:
        values = F.conv2d(values, operands.pointwise_weight, operands.pointwise_bias)
        values = finish_with_pytorch(values, operands.residual, options.pointwise_activation)
    return values


def _depthwise(input: Tensor, weight: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    padding: Any = options.padding
    if has_sides(padding):
        padding, rest = split_for_pytorch(padding)
        input = F.pad(input, rest)
    convolve = F.conv1d if options.axes == 1 else F.conv2d
    channels = input.shape[-1 - options.axes]
    return convolve(input, weight, bias, options.stride, padding, options.dilation, channels)


def finish_with_pytorch(sums: Tensor, residual: Tensor | None, activation: str | None) -> Tensor:
    return activate(sums if residual is None else sums + residual, activation)
