"""The float64 result of a call, and how far each element of a right answer may lie from it.

The bound follows the rounding errors through the call. It comes from the type, the length of each
sum and conv(|x|, |w|), and has no constant that was fitted to a kernel.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sepconv.activations import activate
from sepconv.describe import axes_of
from sepconv.padding import has_sides
from sepconv.problem import Axis
from sepconv.request import Operands, Options

_TF32_ROUNDOFF = 2.0**-11
_PART_ELEMENTS = 2**25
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
    truncates: bool = False  # cut those TF32 factors off, as tensor cores do, and not round them
    sum_type: torch.dtype | None = None  # round every product and partial sum to this type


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
        relative += (1 + _TF32_ROUNDOFF * (2 if arithmetic.truncates else 1)) ** 2 - 1
    if arithmetic.sum_type is not None:
        relative += torch.finfo(arithmetic.sum_type).eps / 2 * (weight[0].numel() + 2)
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


def wrong_elements(actual: Tensor, expected: Expected) -> Tensor:
    """A mask of the elements that lie outside their bounds."""
    values, bound = expected
    actual = actual.detach().to(values.device).double()
    return ~(_identical(actual, values) | ((actual - values).abs() <= bound))


def _identical(actual: Tensor, values: Tensor) -> Tensor:
    return (actual == values) | (actual.isnan() & values.isnan())


def assert_matches(actual: Tensor, expected: Expected, what: str = "") -> float:
    """Compares every element, and returns the largest error as a share of its bound."""
    values, bound = expected
    if actual.shape != values.shape:
        raise AssertionError(f"the shape is {tuple(actual.shape)}, not {tuple(values.shape)}")
    actual = actual.detach().to(values.device).double()
    wrong = wrong_elements(actual, expected)
    if wrong.any():
        where = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{what and f'{what}: '}"
            f"{int(wrong.sum())} of {wrong.numel()} elements are wrong; the first, at {where}, is "
            f"{float(actual[where])} instead of {float(values[where])} +- {float(bound[where]):.3g}"
        )
    shares = ((actual - values).abs() / bound).masked_fill(_identical(actual, values), 0)
    return float(shares.max()) if actual.numel() else 0.0


def assert_matches_in_parts(
    actual: Tensor, operands: Operands, options: Options, arithmetic: Arithmetic
) -> float:
    """assert_matches a part at a time, for calls whose float64 form would not fit."""
    if actual.shape != (shape := _output_shape(operands, options)):
        raise AssertionError(f"the shape is {tuple(actual.shape)}, not {shape}")
    parts = expect_in_parts(operands, options, arithmetic)
    return max(assert_matches(actual[images, :, rows], it) for images, rows, it in parts)


def expect_in_parts(
    operands: Operands, options: Options, arithmetic: Arithmetic, elements: int = _PART_ELEMENTS
) -> Iterator[tuple[slice, slice, Expected]]:
    """The images and output rows of each part, with its result. It has about so many elements."""
    shape = batch, channels, height, width = _output_shape(operands, options)
    per_image = max(channels * height * width, operands.input[0].numel())
    image_step = max(1, elements // per_image)
    row_step = max(1, min(height, height * elements // per_image))
    residual = None if operands.residual is None else operands.residual.expand(shape)
    for image in range(0, batch, image_step):
        for row in range(0, height, row_step):
            images, rows = slice(image, image + image_step), slice(row, min(row + row_step, height))
            input, padded = operands.input[images], options
            if row_step < height:
                input, padded = _under_rows(input, operands.depthwise_weight, options, rows)
            part = operands._replace(
                input=input, residual=None if residual is None else residual[images, :, rows]
            )
            yield images, rows, expect(part, padded, arithmetic)


def _axes(input: Tensor, weight: Tensor | None, options: Options) -> list[Axis]:
    if weight is None:
        return [Axis(size, 1, 1, 1, (0, 0)) for size in input.shape[2:]]
    return axes_of(input.shape[2:], weight.shape[2:], options)


def _output_shape(operands: Operands, options: Options) -> tuple[int, int, int, int]:
    input, depthwise, _, pointwise, *_ = operands
    last = depthwise if pointwise is None else pointwise
    assert last is not None
    rows, cols = _axes(input, depthwise, options)
    return len(input), len(last), rows.outputs, cols.outputs


def _under_rows(
    input: Tensor, weight: Tensor | None, options: Options, rows: slice
) -> tuple[Tensor, Options]:
    """The input that some rows of the output see, and the padding that is left around it."""
    axis, cols = _axes(input, weight, options)
    start, span = rows.start * axis.stride - axis.padding[0], axis.span(rows.stop - rows.start)
    inside = input[:, :, max(start, 0) : max(start + span, 0)]
    above = min(max(-start, 0), span)
    return inside, options._replace(padding=((above, span - above - inside.shape[2]), cols.padding))
