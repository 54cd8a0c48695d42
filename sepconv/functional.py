"""The public functions."""

from torch import Tensor

from sepconv.activations import check_activation
from sepconv.convolution import convolve
from sepconv.request import Operands, Options, PairLike, pair


def depthwise_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PairLike = 1,
    padding: PairLike | str = 0,
    dilation: PairLike = 1,
    *,
    activation: str | None = None,
    variant: str | None = None,
) -> Tensor:
    """`activation(F.conv2d(input, weight, bias, stride, padding, dilation, groups=C))`

    The weight is `(C * multiplier, 1, height, width)`.
    """
    _require(input, weight, optional=(bias,))
    options = _options(stride, padding, dilation, activation, None)
    return convolve(Operands(input, weight, bias), options, variant)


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
    _require(input, weight, optional=(bias, residual))
    check_activation(activation)
    operands = Operands(input, None, None, weight, bias, residual)
    return convolve(operands, Options(pointwise_activation=activation), variant)


def separable_conv2d(
    input: Tensor,
    depthwise_weight: Tensor,
    pointwise_weight: Tensor,
    depthwise_bias: Tensor | None = None,
    pointwise_bias: Tensor | None = None,
    stride: PairLike = 1,
    padding: PairLike | str = 0,
    dilation: PairLike = 1,
    *,
    mid_activation: str | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    variant: str | None = None,
) -> Tensor:
    """`depthwise_conv2d` with `mid_activation`, then `pointwise_conv2d` with `activation`."""
    _require(
        input,
        depthwise_weight,
        pointwise_weight,
        optional=(depthwise_bias, pointwise_bias, residual),
    )
    operands = Operands(
        input, depthwise_weight, depthwise_bias, pointwise_weight, pointwise_bias, residual
    )
    options = _options(stride, padding, dilation, mid_activation, activation)
    return convolve(operands, options, variant)


def _require(*tensors: object, optional: tuple[object, ...]) -> None:
    for tensor in tensors:
        if not isinstance(tensor, Tensor) and not hasattr(tensor, "__torch_function__"):
            raise TypeError(f"expected a tensor, but got {type(tensor).__name__}")
    for tensor in optional:
        if tensor is not None:
            _require(tensor, optional=())


def _options(
    stride: PairLike,
    padding: PairLike | str,
    dilation: PairLike,
    depthwise_activation: str | None,
    pointwise_activation: str | None,
) -> Options:
    check_activation(depthwise_activation)
    check_activation(pointwise_activation)
    return Options(
        pair("stride", stride),
        padding if isinstance(padding, str) else pair("padding", padding),
        pair("dilation", dilation),
        depthwise_activation,
        pointwise_activation,
    )
