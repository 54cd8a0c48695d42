"""A pointwise layer as cuBLASLt's matrix product, which adds a bias without a pass of its own."""

import torch
from torch import Tensor

from sepconv.layout import dense_strides
from sepconv.problem import Problem
from sepconv.reference import finish_with_pytorch
from sepconv.request import Operands, Options

# A smaller product might be split along its sum, whose parts PyTorch lets it add in 16 bits.
MIN_OUTPUTS = 2**22


def applies(problem: Problem) -> bool:
    """Never in float32, where matrix products have a TF32 switch of their own."""
    pointwise, input, output = problem.pointwise, problem.input, problem.output
    if problem.depthwise or not (pointwise and pointwise.bias) or problem.element_bytes != 2:
        return False
    views = ((input, 1), (pointwise.weight, 1), (pointwise.bias, 0))
    return (
        output.elements >= MIN_OUTPUTS
        and all(it.strides == dense_strides(it.shape, True) for it in (input, output))
        and all(view.has_whole_vectors(axis, problem.element_bytes) for view, axis in views)
    )


def multiply(operands: Operands, options: Options) -> Tensor:
    """Autograd does not see it. The library's own ReLU is unused: it need not keep a NaN."""
    input, weight, bias = operands.input, operands.pointwise_weight, operands.pointwise_bias
    assert weight is not None and bias is not None
    shape = (input.shape[0], weight.shape[0], *input.shape[2:])
    sums = input.new_empty_strided(shape, dense_strides(shape, True))
    with torch.no_grad():
        torch.addmm(bias, _pixels(input), weight[:, :, 0, 0].T, out=_pixels(sums))
    return finish_with_pytorch(sums, operands.residual, options.pointwise_activation)


def _pixels(images: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1).view(-1, images.shape[1])
