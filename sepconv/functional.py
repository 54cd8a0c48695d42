"""The public functions."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from sepconv.activations import check_activation
from sepconv.classify import options_of
from sepconv.padding import PaddingLike
from sepconv.request import Operands, Options, PairLike
from sepconv.shortcut import call


def depthwise_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PairLike = 1,
    padding: PaddingLike = 0,
    dilation: PairLike = 1,
    *,
    activation: str | None = None,
    variant: str | None = None,
) -> Tensor:
    """`activation(F.conv2d(input, weight, bias, stride, padding, dilation, groups=C))`

    The weight is `(C * multiplier, 1, height, width)`. The padding may also be
    `((top, bottom), (left, right))`.
    """
    tensors = (input, weight, bias, None, None, None)
    return call(depthwise_options, tensors, (stride, padding, dilation, activation, variant))


def depthwise_conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PairLike = 1,
    padding: PaddingLike = 0,
    dilation: PairLike = 1,
    *,
    activation: str | None = None,
    variant: str | None = None,
) -> Tensor:
    """`activation(F.conv1d(input, weight, bias, stride, padding, dilation, groups=C))`

    The weight is `(C * multiplier, 1, length)`. The padding may also be `((left, right),)`.
    """
    tensors = (input, weight, bias, None, None, None)
    return call(_depthwise_1d_options, tensors, (stride, padding, dilation, activation, variant))


def pointwise_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """`activation(F.conv2d(input, weight, bias) + residual)`

    The weight is `(out_channels, C, 1, 1)`, and the residual broadcasts to the output.
    """
    tensors = (input, None, None, weight, bias, residual)
    return call(pointwise_options, tensors, (activation, variant))


def separable_conv2d(
    input: Tensor,
    depthwise_weight: Tensor,
    pointwise_weight: Tensor,
    depthwise_bias: Tensor | None = None,
    pointwise_bias: Tensor | None = None,
    stride: PairLike = 1,
    padding: PaddingLike = 0,
    dilation: PairLike = 1,
    *,
    mid_activation: str | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """`depthwise_conv2d` with `mid_activation`, then `pointwise_conv2d` with `activation`."""
    tensors = (input, depthwise_weight, depthwise_bias, pointwise_weight, pointwise_bias, residual)
    arguments = (stride, padding, dilation, mid_activation, activation, variant)
    return call(_separable_options, tensors, arguments)


def public_call(
    operands: Sequence[Any], options: Options, variant: str | None
) -> tuple[Callable[..., Tensor], tuple[Any, ...], dict[str, Any]]:
    """The function above that makes this call, and its arguments by position and by name."""
    input, depthwise, depthwise_bias, pointwise, pointwise_bias, residual = operands
    *geometry, first, last = options
    function: Callable[..., Tensor]
    named: dict[str, Any]
    if pointwise is None:
        function = depthwise_conv1d if options.axes == 1 else depthwise_conv2d
        given, named = (input, depthwise, depthwise_bias, *geometry), {"activation": first}
    elif depthwise is None:
        function = pointwise_conv2d
        given, named = (input, pointwise, pointwise_bias), {"activation": last}
    else:
        function = separable_conv2d
        given = (input, depthwise, pointwise, depthwise_bias, pointwise_bias, *geometry)
        named = {"mid_activation": first, "activation": last}
    named |= {"residual": residual, "variant": variant}
    return function, given, {name: it for name, it in named.items() if it is not None}


def depthwise_options(operands: Operands, *arguments: Any) -> Options:
    _check_tensors(operands, operands.depthwise_weight)
    return _options(2, *arguments)


def _depthwise_1d_options(operands: Operands, *arguments: Any) -> Options:
    _check_tensors(operands, operands.depthwise_weight)
    return _options(1, *arguments)


def pointwise_options(operands: Operands, activation: str | None) -> Options:
    _check_tensors(operands, operands.pointwise_weight)
    check_activation(activation)
    return Options(pointwise_activation=activation)


def _separable_options(operands: Operands, *arguments: Any) -> Options:
    _check_tensors(operands, operands.depthwise_weight, operands.pointwise_weight)
    return _options(2, *arguments)


def _check_tensors(operands: Operands, *weights: object) -> None:
    given = [tensor for tensor in operands[1:] if tensor is not None]
    for tensor in (operands.input, *weights, *given):
        if not isinstance(tensor, Tensor) and not hasattr(tensor, "__torch_function__"):
            raise TypeError(f"expected a tensor, but got {type(tensor).__name__}")


def _options(
    axes: int,
    stride: PairLike,
    padding: PaddingLike,
    dilation: PairLike,
    depthwise_activation: str | None,
    pointwise_activation: str | None = None,
) -> Options:
    check_activation(depthwise_activation)
    check_activation(pointwise_activation)
    return options_of(axes, stride, padding, dilation, depthwise_activation, pointwise_activation)
