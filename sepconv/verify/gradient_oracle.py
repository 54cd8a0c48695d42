"""The float64 gradients of a call, and how far each element of a right answer may lie from them.

As in the forward oracle, the bound follows the rounding errors through the call. A sum of small
integers has a bound of zero as long as none of its partial sums can need rounding.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input

from sepconv.activations import activate
from sepconv.padding import in_pad_order, padding_of
from sepconv.request import Operands, Options
from sepconv.verify.cases import map_operands
from sepconv.verify.oracle import (
    ACTIVATION_ROUNDOFFS,
    EXACT_ACTIVATIONS,
    Arithmetic,
    Expected,
    activated,
    expect,
    expect_stage,
    magnitudes,
    rounded,
    sum_error,
    sum_roundoff,
    without_error,
)

# How an activation's slope changes: its largest derivative, and the height of each jump
_CURVATURE = {"relu": 0, "relu6": 0, "hardswish": 1 / 3, "silu": 0.5, "gelu": 0.8}
_JUMPS: dict[str, dict[int, float]] = {
    "relu": {0: 1},
    "relu6": {0: 1, 6: 1},
    "hardswish": {-3: 0.5, 3: 0.5},
}
_Product = Callable[[Tensor, Tensor], Tensor]


class BackwardArithmetic(NamedTuple):
    forward: Arithmetic  # of the sums that the activations see
    integers: bool  # the data is made of small integers
    depthwise_is_ours: bool  # PyTorch may round partial sums to the tensors' type


def expect_gradients(
    operands: Operands, options: Options, grad: Tensor, arithmetic: BackwardArithmetic
) -> dict[str, Expected]:
    """By operand, for CPU tensors. Products with padding are left out."""
    dtype, forward = operands.input.dtype, arithmetic.forward
    wide = map_operands(lambda tensor: tensor.detach().double(), operands)
    input = intermediate = without_error(wide.input)
    upstream, gradients = without_error(grad), {}
    first, last = options.depthwise_activation, options.pointwise_activation

    if wide.depthwise_weight is not None:
        plain = options._replace(depthwise_activation=None)
        first_sums = expect(operands.depthwise_stage(), plain, forward)
        intermediate = activated(first_sums, first, dtype)
        if forward.exact:
            intermediate = without_error(intermediate.values)

    if (weight := wide.pointwise_weight) is not None:
        # PyTorch adds the residual to the rounded sums.
        apart = forward._replace(stepwise=forward.stepwise or wide.residual is not None)
        extras = (wide.pointwise_bias, wide.residual)
        last_sums = expect_stage(intermediate, F.conv2d, weight, *extras, None, apart, dtype)
        upstream = gradients["residual"] = _through_activation(upstream, last_sums, last, dtype)
        summing = _Summing(dtype, arithmetic.integers, is_ours=False)
        upstream, gradients["pointwise_weight"], gradients["pointwise_bias"] = summing.stage(
            upstream, intermediate, weight, F.conv_transpose2d, _pointwise_weight_gradient
        )

    if (weight := wide.depthwise_weight) is not None:
        upstream = _through_activation(upstream, first_sums, first, dtype)
        windows = Windows(wide.input.shape, weight.shape, options)
        summing = _Summing(dtype, arithmetic.integers, arithmetic.depthwise_is_ours)
        upstream, gradients["depthwise_weight"], gradients["depthwise_bias"] = summing.stage(
            upstream, input, weight, windows.input_gradient, windows.weight_gradient
        )
    return {"input": upstream, **gradients}


def _through_activation(
    grad: Expected, sums: Expected, activation: str | None, dtype: torch.dtype
) -> Expected:
    if activation is None:
        return grad
    slope = torch.func.grad(lambda values: activate(values, activation).sum())(sums.values)
    doubt = _CURVATURE[activation] * sums.bound
    for kink, height in _JUMPS.get(activation, {}).items():
        # A sum that is this close to a kink may have been rounded to its other side.
        doubt += height * (((sums.values - kink).abs() <= sums.bound) & (sums.bound > 0))
    if activation not in EXACT_ACTIVATIONS:
        doubt += ACTIVATION_ROUNDOFFS * sum_roundoff(dtype)
    values = slope * grad.values
    bound = doubt * (magnitudes(grad.values) + grad.bound) + slope.abs() * grad.bound
    if activation in EXACT_ACTIVATIONS:
        return Expected(values, bound)
    return rounded(values, bound, dtype)


@dataclass(frozen=True)
class _Summing:
    """How a stage's gradients are added up."""

    dtype: torch.dtype
    integers: bool
    is_ours: bool

    def stage(
        self,
        grad: Expected,
        input: Expected,
        weight: Tensor,
        to_input: _Product,
        to_weight: _Product,
    ) -> tuple[Expected, Expected, Expected]:
        batch, _, height, width = grad.values.shape
        pixels, taps = batch * height * width, math.prod(weight.shape[2:])
        terms = weight.numel() // input.values.shape[1]
        one = without_error(torch.ones(()))
        # PyTorch's own kernels store a partial sum after each tap, or after each image.
        return (
            self._sum(to_input, grad, without_error(weight), terms, stores=taps),
            self._sum(to_weight, grad, input, pixels, stores=batch),
            self._sum(lambda it, by: it.sum((0, 2, 3)) * by, grad, one, pixels, stores=batch),
        )

    def _sum(
        self, product: _Product, a: Expected, b: Expected, length: int, stores: int
    ) -> Expected:
        values, size_a, size_b = product(a.values, b.values), *map(magnitudes, (a.values, b.values))
        inherited = torch.zeros_like(values)
        if a.bound.any():
            inherited += product(a.bound, size_b + b.bound)
        if b.bound.any():
            inherited += product(size_a, b.bound)
        worst = product(size_a, size_b) + inherited

        stored, roundoff = torch.finfo(self.dtype), sum_roundoff(self.dtype)
        bound = inherited + sum_error(length, self.dtype) * worst
        if not self.is_ours:
            roundoff = stored.eps / 2
            bound += 2 * (stores + 1) * roundoff * (worst + stored.tiny)
        expected = rounded(values, bound, self.dtype)
        if not self.integers:
            return expected
        exact = (inherited == 0) & (worst <= 1 / roundoff)
        return Expected(
            values.to(self.dtype).double().where(exact, values), expected.bound.where(~exact, 0)
        )


def _pointwise_weight_gradient(grad: Tensor, input: Tensor) -> Tensor:
    return torch.einsum("nohw,nchw->oc", grad, input)[..., None, None]


class Windows:
    """Which input elements a depthwise filter pairs with each output."""

    def __init__(self, input_shape: torch.Size, weight_shape: torch.Size, options: Options) -> None:
        self._input_shape, self._filter_size, self._options = input_shape, weight_shape[2:], options
        self._padding = in_pad_order(padding_of(options, self._filter_size))
        self._is_inside = self._of(torch.ones(1, 1, *input_shape[2:], dtype=torch.bool))

    def input_gradient(self, grad: Tensor, weight: Tensor) -> Tensor:
        (batch, channels, height, width), options = self._input_shape, self._options
        left, right, top, bottom = self._padding
        shape = (batch, channels, top + height + bottom, left + width + right)
        padded: Tensor = conv2d_input(
            shape, weight, grad, options.stride, 0, options.dilation, channels
        )
        return padded[..., top : top + height, left : left + width]

    def weight_gradient(self, grad: Tensor, input: Tensor) -> Tensor:
        input = input.repeat_interleave(grad.shape[1] // input.shape[1], dim=1)
        products = self._of(input) * grad[..., None, None]
        return products.where(self._is_inside, 0).sum((0, 2, 3))[:, None]

    def padding_meets(self, marked: Tensor) -> Tensor:
        """The weights that lie over padding at one of the marked outputs."""
        return (marked[..., None, None] & ~self._is_inside).any((0, 2, 3))[:, None]

    def _of(self, input: Tensor) -> Tensor:
        """A view by image, channel, output row and column, and filter row and column."""
        windows, options = F.pad(input, self._padding), self._options
        axes = zip((2, 3), self._filter_size, options.stride, options.dilation, strict=True)
        for axis, taps, stride, dilation in axes:
            windows = windows.unfold(axis, (taps - 1) * dilation + 1, stride)[..., ::dilation]
        return windows
