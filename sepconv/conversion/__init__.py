"""convert() and revert(): our kernels under the layers of an existing model."""

from typing import TypeVar

from torch import nn

from sepconv.conversion.classes import converted_class, original_class
from sepconv.conversion.eligibility import mixin_for
from sepconv.conversion.layers import Converted

Model = TypeVar("Model", bound=nn.Module)


def convert(model: Model) -> Model:
    """Makes the model's depthwise and pointwise layers call sepconv, in place, and returns it.

    Only a layer's class changes, so it keeps its parameters and hooks. `conversion_report` says
    which layers were left alone, and why.
    """
    for layer in _modules(model):
        if not isinstance(layer, Converted) and not isinstance(mixin := mixin_for(layer), str):
            layer.__class__ = converted_class(type(layer), mixin)
    return model


def revert(model: Model) -> Model:
    """Undoes `convert`, in place, and returns the model."""
    for layer in _modules(model):
        if isinstance(layer, Converted):
            layer.__class__ = original_class(type(layer))
    return model


def _modules(model: nn.Module) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, but got {type(model).__name__}")
    return list(model.modules())
