"""The operator that stands for a call in graphs that torch.compile captures."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sepconv.dispatch import Tensors, execute
from sepconv.layout import dense_strides, suggests_channels_last, with_height, without_height
from sepconv.padding import has_sides
from sepconv.reference import convolve_with_pytorch
from sepconv.request import Operands, Options
from sepconv.variants import variant_name

_library = torch.library.Library("sepconv", "DEF")
_library.define(
    "convolve(Tensor input, Tensor? depthwise_weight, Tensor? depthwise_bias, "
    "Tensor? pointwise_weight, Tensor? pointwise_bias, Tensor? residual, "
    "int[] stride, int[] padding, str? padding_rule, int[] dilation, "
    "str? depthwise_activation, str? pointwise_activation, str? variant) -> Tensor",
    tags=(torch.Tag.needs_exact_strides,),
)


def call_operator(tensors: Tensors, options: Options, variant: str | None) -> Tensor:
    """A list of padding holds one number for each axis, or two: before and after."""
    stride, padding, *rest = options
    sides: Any = padding
    rule = None
    if isinstance(padding, str):
        sides, rule = (), padding
    elif has_sides(padding):
        sides = [side for axis in sides for side in axis]
    output: Tensor = torch.ops.sepconv.convolve(*tensors, stride, sides, rule, *rest, variant)
    return output


def _unpack(arguments: Sequence[Any]) -> tuple[Operands, Options]:
    stride, sides, rule, dilation, *activations = arguments[6:12]
    if len(sides) > len(stride):
        sides = zip(sides[::2], sides[1::2], strict=True)
    padding = tuple(sides) if rule is None else rule
    options = Options(tuple(stride), padding, tuple(dilation), *activations)
    return Operands(*arguments[:6]), options


def _promised_strides(operands: Operands, shape: Sequence[int]) -> tuple[int, ...]:
    if len(shape) == 3:  # F.conv1d's layout follows its weight alone
        weight = operands.depthwise_weight
        assert weight is not None
        channels_last = suggests_channels_last(*with_height(weight.shape, weight.stride()))
        return without_height(dense_strides((shape[0], shape[1], 1, shape[2]), channels_last))
    deciders = (operands.input, operands.depthwise_weight, operands.pointwise_weight)
    return dense_strides(
        shape, any(suggests_channels_last(t.shape, t.stride()) for t in deciders if t is not None)
    )


def _run(*arguments: Any) -> Tensor:
    operands, options = _unpack(arguments)
    output = execute(operands, options, variant_name(arguments[-1]))
    strides = _promised_strides(operands, output.shape)
    if output.stride() != strides:  # PyTorch chooses its own layout when a call is handed over
        output = output.new_empty_strided(output.shape, strides).copy_(output)
    return output


def _predict(*arguments: Any) -> Tensor:
    operands, options = _unpack(arguments)
    shape = convolve_with_pytorch(operands, options).shape
    return operands.input.new_empty_strided(shape, _promised_strides(operands, shape))


_library.impl("convolve", _run, "CompositeExplicitAutograd")
torch.library.register_fake("sepconv::convolve", _predict, lib=_library)
