"""The forward passes of converted layers.

They read the layer's attributes on every call, as PyTorch's do, because users change strides,
padding and weights of a finished model. TorchScript skips the branch under `not is_scripting()`,
but must be able to parse it, so the work is done in functions.
"""

from collections.abc import Callable
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import torch.nn.functional as F
from torch import Tensor
from torch._C import _get_tracing_state
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.jit import is_scripting

from sepconv.classify import operator_of, options_of
from sepconv.conversion.last_call import keeper, repeat
from sepconv.conversion.pointwise_rule import stays_with_pytorch
from sepconv.interception import is_exporting
from sepconv.padding import in_pad_order, read_padding
from sepconv.request import Operands, Options, Sides
from sepconv.shortcut import call

_SAME: Any = "same at any stride"  # a padding that only _depthwise_options understands
_CONV2D_ARGUMENTS = itemgetter("stride", "padding", "dilation", "groups")


class Converted:
    """Marks a converted layer."""

    if TYPE_CHECKING:  # TorchScript would read these
        operator: str
        _original_forward: Callable[[Tensor], Tensor]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, sepconv={self.operator}"  # type: ignore[misc]


class Depthwise(Converted):
    operator = "depthwise"

    def forward(self, input: Tensor) -> Tensor:
        if not is_scripting():
            return repeat(self, input, _depthwise)
        return self._original_forward(input)


class SameDepthwise(Converted):
    """timm's Conv2dSame, which pads as TensorFlow does: by an amount that depends on the input."""

    operator = "depthwise"

    def forward(self, x: Tensor) -> Tensor:
        if not is_scripting():
            return repeat(self, x, _same_depthwise)
        return self._original_forward(x)


class Pointwise(Converted):
    operator = "pointwise"

    def forward(self, input: Tensor) -> Tensor:
        if not is_scripting():
            return _pointwise(self, input)
        return self._original_forward(input)


def _depthwise(layer: Any, input: Tensor) -> Tensor:
    weight, bias = _weight_and_bias(layer)
    padded, padding, keep = input, layer.padding, keeper(layer, _depthwise)
    if layer.padding_mode != "zeros" and not _is_traced(input):
        padded = F.pad(input, layer._reversed_padding_repeated_twice, layer.padding_mode)
        padding = 0
    output = None
    if "_conv_forward" not in layer.__dict__:
        arguments = layer.stride, padding, layer.dilation, layer.groups, None
        output = call(_depthwise_options, (padded, weight, bias, None, None, None), arguments, keep)
    return layer._conv_forward(input, weight, bias) if output is None else output


def _same_depthwise(layer: Any, input: Tensor) -> Tensor:
    output = None
    if not _is_traced(input):
        weight, bias = _weight_and_bias(layer)
        padded, padding = input, _SAME
        if is_compiling() and _has_symbolic_size(input):
            # Our operator's padding is a constant, so each remainder of a size would recompile.
            options = options_of(2, layer.stride, 0, layer.dilation)
            padded, padding = F.pad(input, in_pad_order(_same_sides(input, weight, options))), 0
        arguments = layer.stride, padding, layer.dilation, layer.groups, None
        tensors = (padded, weight, bias, None, None, None)
        output = call(_depthwise_options, tensors, arguments, keeper(layer, _same_depthwise))
    return layer._original_forward(input) if output is None else output


def _pointwise(layer: Any, input: Tensor) -> Tensor:
    weight, bias = _weight_and_bias(layer)
    attributes = layer.__dict__
    if "_conv_forward" not in attributes:
        if not stays_with_pytorch(attributes, input, weight, bias):
            arguments = layer.stride, layer.padding, layer.dilation, layer.groups, None
            output = call(_pointwise_options, (input, None, None, weight, bias, None), arguments)
            if output is not None:
                return output
        elif attributes["padding_mode"] == "zeros" and not is_dynamo_compiling():
            return F.conv2d(input, weight, bias, *_CONV2D_ARGUMENTS(attributes))
    return layer._conv_forward(input, weight, bias)  # type: ignore[no-any-return]


def _weight_and_bias(layer: Any) -> tuple[Tensor, Tensor | None]:
    """Skipping Module.__getattr__ pays for our own checks."""
    parameters = layer._parameters
    if "weight" in parameters and "bias" in parameters:
        return parameters["weight"], parameters["bias"]
    return layer.weight, layer.bias  # pruned, parametrised or replicated


# The readers below run only for a call that has no shortcut. None leaves the call to PyTorch.


def _depthwise_options(
    operands: Operands, stride: Any, padding: Any, dilation: Any, groups: int
) -> Options | None:
    input, weight = operands.input, operands.depthwise_weight
    if _is_traced(input) or weight is None:
        return None
    axes = weight.dim() - 2
    # The function would take fewer channels for a larger multiplier.
    if input.dim() - axes not in (1, 2) or input.shape[-1 - axes] != groups:
        return None
    if weight.shape[1] != 1:
        return None
    options = options_of(axes, stride, padding, dilation)
    if options.padding == _SAME:
        return options._replace(padding=read_padding(_same_sides(input, weight, options)))
    return options


def _pointwise_options(
    operands: Operands, stride: Any, padding: Any, dilation: Any, groups: int
) -> Options | None:
    weight = operands.pointwise_weight
    if _is_traced(operands.input) or weight is None:
        return None
    options = options_of(2, stride, padding, dilation)
    operator = operator_of(weight.shape[1] * groups, groups, weight.shape[2:], options)
    return Options() if operator == "pointwise" else None


def _same_sides(input: Tensor, weight: Tensor, options: Options) -> Sides:
    """The last window starts on the last multiple of the stride that is inside the input."""
    axes = zip(input.shape[-2:], weight.shape[-2:], options.stride, options.dilation, strict=True)
    totals = [max((taps - 1) * gap - (size - 1) % step, 0) for size, taps, step, gap in axes]
    return tuple((total // 2, total - total // 2) for total in totals)


def _has_symbolic_size(input: Tensor) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_static_value  # imports SymPy

    return not (has_static_value(input.shape[-2]) and has_static_value(input.shape[-1]))


def _is_traced(input: object) -> bool:
    """torch.fx, torch.jit.trace and torch.export record the original forward pass."""
    return not isinstance(input, Tensor) or is_exporting() or _get_tracing_state() is not None
