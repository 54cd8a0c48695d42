"""A call computed by PyTorch's own operators."""

import torch.nn.functional as F
from torch import Tensor

from sepconv.activations import activate
from sepconv.request import Operands, Options


def convolve_with_pytorch(operands: Operands, options: Options) -> Tensor:
    values = operands.input
    if operands.depthwise_weight is not None:
        values = F.conv2d(
            values,
            operands.depthwise_weight,
            operands.depthwise_bias,
            options.stride,
            options.padding,
            options.dilation,
            groups=values.shape[-3],
        )
        values = activate(values, options.depthwise_activation)
    if operands.pointwise_weight is not None:
        values = F.conv2d(values, operands.pointwise_weight, operands.pointwise_bias)
        values = finish_with_pytorch(values, operands.residual, options.pointwise_activation)
    return values


def finish_with_pytorch(sums: Tensor, residual: Tensor | None, activation: str | None) -> Tensor:
    return activate(sums if residual is None else sums + residual, activation)
