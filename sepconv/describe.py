"""Turns a call into a Problem, refusing what PyTorch refuses with the same exception type."""

import math
from dataclasses import replace

from torch import Tensor

from sepconv.problem import VECTOR_BYTES, Axis, Depthwise, Pointwise, Problem, View
from sepconv.request import Operands, Options, Pair


def describe(operands: Operands, options: Options, tf32: bool) -> Problem:
    """`tf32` says whether nn.Conv2d would use TF32 for float32 on this device."""
    input = operands.input
    if input.dim() != 4:
        raise RuntimeError(f"input must be (N, C, H, W) or (C, H, W), but got {_shape(input)}")
    if 0 in input.shape[2:] and 0 not in input.shape[:2]:
        raise RuntimeError(f"only the batch of an input may be empty, but got {_shape(input)}")
    check_types_and_devices(operands)

    problem = Problem(input.dtype, _view(input), _depthwise(operands, options), None)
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


def padding_of(options: Options, filter_size: Pair) -> tuple[Pair, Pair]:
    """((top, bottom), (left, right))"""
    padding = options.padding
    if padding == "valid":
        return (0, 0), (0, 0)
    if padding == "same":
        if options.stride != (1, 1):
            raise RuntimeError(f"padding='same' needs stride 1, but got {options.stride}")
        rows, cols = ((taps - 1) * d for taps, d in zip(filter_size, options.dilation, strict=True))
        return (rows // 2, rows - rows // 2), (cols // 2, cols - cols // 2)
    if isinstance(padding, str):
        raise RuntimeError(f"padding must be 'same', 'valid' or integers, but got {padding!r}")
    if min(padding) < 0:
        raise RuntimeError(f"padding must not be negative, but got {padding}")
    return (padding[0], padding[0]), (padding[1], padding[1])


def _depthwise(operands: Operands, options: Options) -> Depthwise | None:
    weight = operands.depthwise_weight
    if weight is None:
        return None
    channels = operands.input.shape[1]
    is_depthwise = weight.dim() == 4 and weight.shape[1] == 1 and weight.numel() > 0
    if not is_depthwise or channels == 0 or weight.shape[0] % channels != 0:
        raise RuntimeError(
            f"a depthwise weight for {channels} channels must be ({channels} * multiplier, 1, "
            f"height, width), but got {_shape(weight)}"
        )
    for name, steps in (("stride", options.stride), ("dilation", options.dilation)):
        if min(steps) < 1:
            raise RuntimeError(f"{name} must be positive, but got {steps}")

    filter_size = weight.shape[2], weight.shape[3]
    padding = padding_of(options, filter_size)
    size = operands.input.shape[2:]
    rows, cols = map(Axis, size, filter_size, options.stride, options.dilation, padding)
    if rows.outputs < 1 or cols.outputs < 1:
        raise RuntimeError(
            f"the filter spans {rows.span()}x{cols.span()}, which is larger than the padded input "
            f"of {rows.padded_size}x{cols.padded_size}"
        )
    bias = _bias(operands.depthwise_bias, weight)
    return Depthwise(_view(weight), bias, rows, cols, options.depthwise_activation)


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
        _view(weight),
        _bias(operands.pointwise_bias, weight),
        None if residual is None else _view(residual),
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
    return _view(bias)


def _view(tensor: Tensor) -> View:
    return View(_shape(tensor), tensor.stride(), math.gcd(tensor.data_ptr(), VECTOR_BYTES))


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return tuple(tensor.shape)
