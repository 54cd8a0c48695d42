"""convert() and revert(): our kernels under the layers of an existing model."""

from torch import nn

from sepconv.conversion.classes import converted_class, original_class
from sepconv.conversion.eligibility import convolutions, mixin_for
from sepconv.conversion.layers import Converted


def convert[Model: nn.Module](model: Model) -> Model:
    """Makes the model's depthwise and pointwise layers call sepconv, in place, and returns it.

    Only a layer's class changes, so it keeps its parameters and hooks. `conversion_report` says
    which layers were left alone, and why.
    """
    for _, layer in convolutions(model):
        if not isinstance(layer, Converted) and not isinstance(mixin := mixin_for(layer), str):
            layer.__class__ = converted_class(type(layer), mixin)
    return model


def revert[Model: nn.Module](model: Model) -> Model:
    """Undoes `convert`, in place, and returns the model."""
    for _, layer in convolutions(model):
        if isinstance(layer, Converted):
            layer.__class__ = original_class(type(layer))
    return model
