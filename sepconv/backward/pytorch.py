"""Each stage's (input, weight, bias) gradients, by PyTorch. They can be differentiated again."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from sepconv.padding import padding_of, split_for_pytorch
from sepconv.request import Operands, Options

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


def depthwise_gradients(
    grad: Tensor, input: Tensor, weight: Tensor, options: Options, needed: Sequence[bool]
) -> Gradients:
    padding, rest = split_for_pytorch(padding_of(options, weight.shape[2:]))
    is_uneven = any(side != 0 for side in rest)
    if is_uneven:
        input = F.pad(input, rest)
    grad_input, grad_weight, grad_bias = _backward(
        grad, input, weight, needed, options.stride, padding, options.dilation, input.shape[1]
    )
    if is_uneven and grad_input is not None:
        grad_input = F.pad(grad_input, [-side for side in rest])
    return grad_input, grad_weight, grad_bias


def pointwise_gradients(grad: Tensor, operands: Operands, needed: Sequence[bool]) -> Gradients:
    assert operands.pointwise_weight is not None
    return _backward(grad, operands.input, operands.pointwise_weight, needed)


def _backward(
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    needed: Sequence[bool],
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
) -> Gradients:
    bias_shape, transposed, output_padding = [weight.shape[0]], False, [0] * len(stride)
    geometry = (stride, padding, dilation, transposed, output_padding, groups)
    found = torch.ops.aten.convolution_backward(grad, input, weight, bias_shape, *geometry, needed)
    grad_input, grad_weight, grad_bias = [found[i] if needed[i] else None for i in range(3)]
    # Dynamo cannot read strides here, and lays the gradients of a compiled model out itself.
    is_eager = not torch.compiler.is_compiling()
    if grad_weight is not None and is_eager and grad_weight.stride() != weight.stride():
        strides = torch.empty_like(weight, device="meta").stride()
        grad_weight = grad_weight.new_empty_strided(weight.shape, strides).copy_(grad_weight)
    return grad_input, grad_weight, grad_bias
