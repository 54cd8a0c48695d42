"""Which layers can be converted without changing what they compute."""

from torch import nn
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.lazy import LazyModuleMixin

from sepconv.classify import operator_of, options_of
from sepconv.conversion.classes import is_wrapper
from sepconv.conversion.layers import Converted, Depthwise, Pointwise, SameDepthwise
from sepconv.modules import DepthwiseConv2d, PointwiseConv2d

# By name, so that timm need not be installed.
_TIMM_SAME = "timm.layers.conv2d_same", "Conv2dSame"
_HARMLESS_METHODS = {"__init__", "reset_parameters", "extra_repr"}
_COMPUTING_METHODS = "forward", "_conv_forward"


def convolutions(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Each convolution layer of any kind once, with its name."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, but got {type(model).__name__}")
    return [(name, layer) for name, layer in model.named_modules() if isinstance(layer, _ConvNd)]


def mixin_for(layer: nn.Module) -> type[Converted] | str:
    """The mixin that computes what an unconverted layer does, or why there is none."""
    if not isinstance(layer, (nn.Conv1d, nn.Conv2d)):
        return "it is not a Conv1d or Conv2d"
    if isinstance(layer, (DepthwiseConv2d, PointwiseConv2d)):
        return "it is a sepconv module already"
    if isinstance(layer, LazyModuleMixin):
        return "it is lazy; run the model once, then convert it"
    if change := _unknown_behaviour(layer):
        return change
    if layer.in_channels == 0 or layer.out_channels == 0:
        return "it has no channels"

    options = options_of(len(layer.kernel_size), layer.stride, layer.padding, layer.dilation)
    operator = operator_of(layer.in_channels, layer.groups, layer.kernel_size, options)
    if operator is None:
        return "it is neither depthwise nor a plain 1x1 Conv2d"
    if operator == "pointwise":
        return Pointwise
    if layer.in_channels == 1 and layer.out_channels > 1:
        return "it applies many filters to one channel, which PyTorch does as a matrix product"
    return SameDepthwise if any(map(_is_timm_same, type(layer).__mro__)) else Depthwise


def _unknown_behaviour(layer: nn.Module) -> str | None:
    """What could make the layer differ from the forward passes that we know."""
    for name in _COMPUTING_METHODS:
        if name in vars(layer):
            return f"its {name} has been replaced"
    for cls in type(layer).__mro__:
        if cls in (nn.Conv1d, nn.Conv2d) or _is_timm_same(cls):
            if patched := [name for name in _COMPUTING_METHODS if _is_patched(cls, name)]:
                return f"{cls.__name__}.{patched[0]} has been replaced"
        elif cls not in nn.Conv2d.__mro__ and not is_wrapper(cls):
            methods = {name for name, value in vars(cls).items() if _is_behaviour(value)}
            if unknown := methods - _HARMLESS_METHODS:
                name = "forward" if "forward" in unknown else min(unknown)
                return f"its class {cls.__name__} defines {name}"
    return None


def _is_timm_same(cls: type) -> bool:
    return (cls.__module__, cls.__name__) == _TIMM_SAME


def _is_patched(cls: type, name: str) -> bool:
    """functools.wraps copies a function's names, but not its globals."""
    if name not in vars(cls):
        return False
    return getattr(vars(cls)[name], "__globals__", {}).get("__name__") != cls.__module__


def _is_behaviour(member: object) -> bool:
    return callable(member) or hasattr(member, "__get__")
