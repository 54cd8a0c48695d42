"""The float64 result of a call, and how far each element of a right answer may lie from it.

The bound follows the rounding errors through the call. It comes from the type, the length of each
sum and conv(|x|, |w|), and has no constant that was fitted to a kernel.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sepconv.activations import activate
from sepconv.padding import has_sides
from sepconv.request import Operands, Options

_TF32_ROUNDOFF = 2.0**-11
_STEEPEST_SLOPE = {None: 1, "relu": 1, "relu6": 1, "hardswish": 1.5, "silu": 1.1, "gelu": 1.13}
EXACT_ACTIVATIONS = (None, "relu", "relu6")
ACTIVATION_ROUNDOFFS = 16  # covers the documented error of CUDA's exp, erf and fast division


class Expected(NamedTuple):
    values: Tensor
    bound: Tensor


class Arithmetic(NamedTuple):
    """What the implementation under test may do."""

    tf32: bool = False  # round the factors of float32 pointwise products to TF32
    stepwise: bool = False  # round to the tensors' type before the bias, residual and activation
    exact: bool = False  # nothing but round each stage's result: for small-integer data


def expect(operands: Operands, options: Options, arithmetic: Arithmetic) -> Expected:
    dtype = operands.input.dtype
    input, depthwise, depthwise_bias, pointwise, pointwise_bias, residual = (
        None if tensor is None else tensor.detach().double() for tensor in operands
    )
    assert input is not None
    result = without_error(input)
    stage = partial(expect_stage, dtype=dtype)
    if depthwise is not None:
        convolve, activation = partial(_depthwise, options), options.depthwise_activation
        in_full = arithmetic._replace(tf32=False)
        result = stage(result, convolve, depthwise, depthwise_bias, None, activation, in_full)
    if pointwise is not None:
        activation = options.pointwise_activation
        result = stage(
            result, F.conv2d, pointwise, pointwise_bias, residual, activation, arithmetic
        )
    return result


def _depthwise(options: Options, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    padding: Any = options.padding
    if has_sides(padding):
        (top, bottom), (left, right) = padding
        input, padding = F.pad(input, (left, right, top, bottom)), 0
    return F.conv2d(input, weight, bias, options.stride, padding, options.dilation, input.shape[-3])


def expect_stage(
    input: Expected,
    convolve: Callable[..., Tensor],
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    arithmetic: Arithmetic,
    dtype: torch.dtype,
) -> Expected:
    sums = convolve(input.values, weight, bias)
    if residual is not None:
        sums = sums + residual
    if arithmetic.exact:
        return without_error(activate(sums, activation).to(dtype))

    relative = sum_error(weight[0].numel(), dtype)
    if arithmetic.tf32 and dtype == torch.float32:
        relative += (1 + _TF32_ROUNDOFF) ** 2 - 1
    if arithmetic.stepwise:
        relative += 3 * torch.finfo(dtype).eps / 2

    worst_input = relative * (magnitudes(input.values) + input.bound) + input.bound
    bound = convolve(
        worst_input, magnitudes(weight), None if bias is None else relative * magnitudes(bias)
    )
    if residual is not None:
        bound += relative * magnitudes(residual)
    return activated(Expected(sums, bound), activation, dtype)


def activated(sums: Expected, activation: str | None, dtype: torch.dtype) -> Expected:
    bound = sums.bound
    if activation not in EXACT_ACTIVATIONS:
        bound = bound + ACTIVATION_ROUNDOFFS * sum_roundoff(dtype) * magnitudes(sums.values)
    return rounded(activate(sums.values, activation), bound * _STEEPEST_SLOPE[activation], dtype)


def rounded(values: Tensor, bound: Tensor, dtype: torch.dtype) -> Expected:
    stored = torch.finfo(dtype)
    return Expected(values, bound + stored.eps / 2 * (magnitudes(values) + bound + stored.tiny))


def without_error(tensor: Tensor) -> Expected:
    values = tensor.detach().double()
    return Expected(values, torch.zeros_like(values))


def sum_roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(torch.promote_types(dtype, torch.float32)).eps / 2


def sum_error(length: int, dtype: torch.dtype) -> float:
    """The error of a sum of products, as a share of the sum of their magnitudes."""
    # Tensor cores cut a sum off instead of rounding it, which doubles the error of each addition.
    return 2 * sum_roundoff(dtype) * (length + 2)


def magnitudes(values: Tensor) -> Tensor:
    """Magnitudes. A NaN or Inf adds nothing to a bound: its outputs must match exactly."""
    return values.abs().nan_to_num(0.0, 0.0)


def assert_matches(actual: Tensor, expected: Expected, what: str = "") -> float:
    """Compares every element, and returns the largest error as a share of its bound."""
    values, bound = expected
    if actual.shape != values.shape:
        raise AssertionError(f"the shape is {tuple(actual.shape)}, not {tuple(values.shape)}")
    actual = actual.detach().to(values.device).double()
    identical = (actual == values) | (actual.isnan() & values.isnan())
    error = (actual - values).abs()
    wrong = ~(identical | (error <= bound))
    if wrong.any():
        where = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{what and f'{what}: '}"
            f"{int(wrong.sum())} of {wrong.numel()} elements are wrong; the first, at {where}, is "
            f"{float(actual[where])} instead of {float(values[where])} +- {float(bound[where]):.3g}"
        )
    return float((error / bound).masked_fill(identical, 0).max()) if actual.numel() else 0.0


def assert_matches_in_parts(
    actual: Tensor, operands: Operands, options: Options, arithmetic: Arithmetic
) -> float:
    """assert_matches a few images at a time, for calls whose float64 form would not fit."""
    part_elements = 2**25
    images = max(1, part_elements // max(actual[0].numel(), operands.input[0].numel()))
    residual = None if operands.residual is None else operands.residual.expand_as(actual)
    worst = 0.0
    for first in range(0, len(actual), images):
        part = slice(first, first + images)
        some = operands._replace(
            input=operands.input[part], residual=None if residual is None else residual[part]
        )
        worst = max(worst, assert_matches(actual[part], expect(some, options, arithmetic)))
    return worst
