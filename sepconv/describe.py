"""Turns a call into a Problem, refusing what PyTorch refuses with the same exception type."""

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from sepconv.layout import with_height
from sepconv.padding import padding_of
from sepconv.problem import VECTOR_BYTES, Axis, Depthwise, Pointwise, Problem, View
from sepconv.request import Operands, Options

_INPUT_SHAPES = {1: "(N, C, L) or (C, L)", 2: "(N, C, H, W) or (C, H, W)"}
_FILTER_SHAPES = {1: "length", 2: "height, width"}
UNIT_AXIS = Axis(size=1, taps=1, stride=1, dilation=1, padding=(0, 0))


def describe(operands: Operands, options: Options, tf32: bool) -> Problem:
    """`tf32` says whether nn.Conv2d would use TF32 for float32 on this device.

    A 1-D call becomes a problem with a height of 1.
    """
    input = operands.input
    if input.dim() != options.axes + 2:
        raise RuntimeError(f"input must be {_INPUT_SHAPES[options.axes]}, but got {_shape(input)}")
    if 0 in input.shape[2:] and 0 not in input.shape[:2]:
        raise RuntimeError(f"only the batch of an input may be empty, but got {_shape(input)}")
    check_types_and_devices(operands)

    problem = Problem(input.dtype, _input_view(input), _depthwise(operands, options), None)
    if operands.pointwise_weight is None:
        return problem
    tf32 = tf32 and input.dtype.itemsize == 4
    return replace(problem, pointwise=_pointwise(operands, options, problem.intermediate, tf32))


def check_types_and_devices(operands: Operands) -> None:
    input = operands.input
    for name, tensor in zip(Operands._fields, operands, strict=True):
        if tensor is not None and (tensor.dtype, tensor.device) != (input.dtype, input.device):
            raise RuntimeError(
                f"input is {input.dtype} on {input.device}, but {name} is {tensor.dtype} on "
                f"{tensor.device}; they must have the same type and device"
            )


def _depthwise(operands: Operands, options: Options) -> Depthwise | None:
    weight = operands.depthwise_weight
    if weight is None:
        return None
    channels = operands.input.shape[1]
    is_depthwise = weight.dim() == options.axes + 2 and weight.shape[1] == 1 and weight.numel() > 0
    if not is_depthwise or channels == 0 or weight.shape[0] % channels != 0:
        raise RuntimeError(
            f"a depthwise weight for {channels} channels must be ({channels} * multiplier, 1, "
            f"{_FILTER_SHAPES[options.axes]}), but got {_shape(weight)}"
        )
    for name, steps in (("stride", options.stride), ("dilation", options.dilation)):
        if min(steps) < 1:
            raise RuntimeError(f"{name} must be positive, but got {steps}")

    axes = axes_of(operands.input.shape[2:], weight.shape[2:], options)
    if any(axis.outputs < 1 for axis in axes):
        span = "x".join(str(axis.span()) for axis in axes)
        padded = "x".join(str(axis.padded_size) for axis in axes)
        raise RuntimeError(
            f"the filter spans {span}, which is larger than the padded input of {padded}"
        )
    rows, cols = (UNIT_AXIS, *axes)[-2:]
    bias = _bias(operands.depthwise_bias, weight)
    return Depthwise(view_of(weight), bias, rows, cols, options.depthwise_activation)


def axes_of(size: Sequence[int], filter_size: Sequence[int], options: Options) -> list[Axis]:
    padding = padding_of(options, filter_size)
    return list(map(Axis, size, filter_size, options.stride, options.dilation, padding))


def _pointwise(operands: Operands, options: Options, input: View, tf32: bool) -> Pointwise:
    weight, residual = operands.pointwise_weight, operands.residual
    assert weight is not None
    batch, channels, height, width = input.shape
    if weight.shape[1:] != (channels, 1, 1) or weight.shape[0] == 0:
        raise RuntimeError(
            f"a pointwise weight for {channels} channels must be (out_channels, {channels}, 1, 1), "
            f"but got {_shape(weight)}"
        )
    if residual is not None:
        out_shape = (batch, weight.shape[0], height, width)
        sizes = zip(reversed(residual.shape), reversed(out_shape), strict=False)
        if residual.dim() > 4 or any(mine not in (1, wanted) for mine, wanted in sizes):
            raise RuntimeError(
                f"residual of shape {_shape(residual)} does not broadcast to the output {out_shape}"
            )
        residual = residual.expand(out_shape)
    return Pointwise(
        view_of(weight),
        _bias(operands.pointwise_bias, weight),
        None if residual is None else view_of(residual),
        options.pointwise_activation,
        tf32,
    )


def _bias(bias: Tensor | None, weight: Tensor) -> View | None:
    if bias is None:
        return None
    if bias.shape != weight.shape[:1]:
        raise RuntimeError(
            f"a weight of shape {_shape(weight)} needs a bias of shape ({weight.shape[0]},), "
            f"but got {_shape(bias)}"
        )
    return view_of(bias)


def _input_view(input: Tensor) -> View:
    view = view_of(input)
    if input.dim() == 4 or not view.is_channels_last:
        return view
    # F.conv1d's layout ignores its input's. A lone row may have any stride, and 0 suggests none.
    image, channel, _, col = view.strides
    return replace(view, strides=(image, channel, 0, col))


def view_of(tensor: Tensor) -> View:
    shape, strides = _shape(tensor), tensor.stride()
    if tensor.dim() == 3:
        shape, strides = with_height(shape, strides)
    return View(shape, strides, math.gcd(tensor.data_ptr(), VECTOR_BYTES))


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return tuple(tensor.shape)
