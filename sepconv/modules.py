"""The public modules. They are nn.Conv2d layers, so they initialise and save as those do."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._C import _get_tracing_state

from sepconv.activations import check_activation
from sepconv.functional import depthwise_conv2d, pointwise_conv2d, separable_conv2d
from sepconv.padding import has_sides, in_pad_order, read_padding
from sepconv.reference import finish_with_pytorch
from sepconv.request import Padding, Pair, Sides
from sepconv.variants import variant_name


class _Conv2d(nn.Conv2d):
    def __init__(
        self, *args: Any, activation: str | None, variant: str | None, **kwargs: Any
    ) -> None:
        check_activation(activation)
        if variant is not None:
            variant_name(variant)
        super().__init__(*args, **kwargs)
        self.activation = activation
        self.variant = variant

    def extra_repr(self) -> str:
        chosen = {"activation": self.activation, "variant": self.variant}
        extras = [f"{name}={value!r}" for name, value in chosen.items() if value is not None]
        return ", ".join([super().extra_repr(), *extras])


class DepthwiseConv2d(_Conv2d):
    """`nn.Conv2d(in_channels, in_channels * multiplier, ..., groups=in_channels)`"""

    def __init__(
        self,
        in_channels: int,
        kernel_size: int | Pair,
        stride: int | Pair = 1,
        padding: int | Pair | Sides | str = 0,
        dilation: int | Pair = 1,
        bias: bool = False,
        *,
        multiplier: int = 1,
        padding_mode: str = "zeros",
        activation: str | None = None,
        variant: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        sides: Any = read_padding(padding) if has_sides(padding) else padding
        super().__init__(
            in_channels,
            in_channels * multiplier,
            kernel_size,
            stride,
            0 if has_sides(sides) else sides,
            dilation,
            groups=in_channels,
            bias=bias,
            padding_mode=padding_mode,
            activation=activation,
            variant=variant,
            device=device,
            dtype=dtype,
        )
        if has_sides(sides):  # nn.Conv2d has no such form
            self.padding = sides
            self._reversed_padding_repeated_twice = in_pad_order(sides)

    def forward(self, input: Tensor) -> Tensor:
        input, padding = self._prepare(input)
        return depthwise_conv2d(
            input,
            self.weight,
            self.bias,
            self.stride,
            padding,
            self.dilation,
            activation=self.activation,
            variant=self.variant,
        )

    def _prepare(self, input: Tensor) -> tuple[Tensor, Padding]:
        """The input and the zero padding that give this layer's result."""
        # The function would take fewer channels for a larger multiplier.
        if isinstance(input, Tensor) and _get_tracing_state() is None:
            shape = input.shape
            if len(shape) in (3, 4) and shape[-3] != self.groups:
                raise RuntimeError(
                    f"expected an input with {self.groups} channels, but got {tuple(shape)}"
                )
        if self.padding_mode == "zeros":
            return input, self.padding
        return F.pad(input, self._reversed_padding_repeated_twice, self.padding_mode), (0, 0)


class PointwiseConv2d(_Conv2d):
    """`nn.Conv2d(in_channels, out_channels, 1)`, with a residual before the activation."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        bias: bool = False,
        *,
        activation: str | None = None,
        variant: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            in_channels,
            out_channels,
            1,
            bias=bias,
            activation=activation,
            variant=variant,
            device=device,
            dtype=dtype,
        )

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        return pointwise_conv2d(
            input,
            self.weight,
            self.bias,
            activation=self.activation,
            residual=residual,
            variant=self.variant,
        )


class SeparableConv2d(nn.Module):
    """`.depthwise`, then `.pointwise`: as one call, unless a child is hooked or replaced."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Pair,
        stride: int | Pair = 1,
        padding: int | Pair | Sides | str = 0,
        dilation: int | Pair = 1,
        bias: bool = False,
        *,
        multiplier: int = 1,
        padding_mode: str = "zeros",
        mid_activation: str | None = None,
        activation: str | None = None,
        variant: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        shared: dict[str, Any] = {
            "bias": bias,
            "variant": variant,
            "device": device,
            "dtype": dtype,
        }
        self.depthwise = DepthwiseConv2d(
            in_channels,
            kernel_size,
            stride,
            padding,
            dilation,
            multiplier=multiplier,
            padding_mode=padding_mode,
            activation=mid_activation,
            **shared,
        )
        self.pointwise = PointwiseConv2d(
            in_channels * multiplier, out_channels, activation=activation, **shared
        )

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        depthwise, pointwise = self.depthwise, self.pointwise
        if not (
            _may_bypass(depthwise, DepthwiseConv2d)
            and _may_bypass(pointwise, PointwiseConv2d)
            and depthwise.variant == pointwise.variant
        ):
            intermediate = depthwise(input)
            # Ours adds the residual before its activation, also from inside a wrapper.
            is_ours = any(isinstance(it, PointwiseConv2d) for it in pointwise.modules())
            if residual is not None and is_ours:
                return pointwise(intermediate, residual)  # type: ignore[no-any-return]
            return finish_with_pytorch(pointwise(intermediate), residual, None)
        input, padding = depthwise._prepare(input)
        return separable_conv2d(
            input,
            depthwise.weight,
            pointwise.weight,
            depthwise.bias,
            pointwise.bias,
            depthwise.stride,
            padding,
            depthwise.dilation,
            mid_activation=depthwise.activation,
            activation=pointwise.activation,
            residual=residual,
            variant=depthwise.variant,
        )


def _may_bypass(child: nn.Module, expected: type[nn.Module]) -> bool:
    """Whether calling the child would run the expected forward and nothing else."""
    every = torch.nn.modules.module
    return type(child) is expected and not (
        "forward" in child.__dict__
        or child._forward_hooks
        or child._forward_pre_hooks
        or child._backward_hooks
        or child._backward_pre_hooks
        or every._global_forward_hooks
        or every._global_forward_pre_hooks
        or every._global_backward_hooks
        or every._global_backward_pre_hooks
    )
