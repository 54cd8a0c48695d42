"""Lets a converted layer take the shortcut of its last call again, without a search for it.

This keeps the layer's host time close to PyTorch's, so every step here counts. Nothing is stored on
the layer, which must still copy and pickle as before.
"""

from collections.abc import Callable
from functools import partial
from operator import is_, itemgetter
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from sepconv.dispatch import remember, shortcuts
from sepconv.guard import Shortcut
from sepconv.interception import inlined_or_eager

Forward = Callable[[Any, Tensor], Tensor]
_GEOMETRY = itemgetter("stride", "padding", "dilation", "groups", "padding_mode")


@inlined_or_eager
def repeat(layer: Any, input: Tensor, forward: Forward) -> Tensor:
    """`forward(layer, input)`, for a depthwise layer."""
    if not is_dynamo_compiling():
        attributes = layer.__dict__  # Module.__getattr__ slows down every attribute
        try:
            # The id may have been an earlier layer's, so nothing rests on it.
            kind, geometry, shortcut = shortcuts[id(layer)]
            parameters = attributes["_parameters"]
            weight, bias = parameters["weight"], parameters["bias"]
        except KeyError:
            kind = None
        if (
            kind is forward
            and all(map(is_, _GEOMETRY(attributes), geometry))
            and "_conv_forward" not in attributes
        ):
            output: Tensor | None = shortcut(input, weight, bias, None, None, None)
            if output is not None:
                return output
    return forward(layer, input)


def keeper(layer: Any, forward: Forward) -> Callable[[Shortcut], None] | None:
    """For `call`: what keeps a shortcut for `repeat`, unless the weight is derived from others."""
    if is_dynamo_compiling() or "weight" not in layer._parameters:
        return None
    return partial(_keep, layer, forward)


def _keep(layer: Any, forward: Forward, shortcut: Shortcut) -> None:
    geometry = _GEOMETRY(layer.__dict__)
    # A padded copy is not the layer's input, and a list may change in place.
    if layer.padding_mode == "zeros" and list not in map(type, geometry):
        remember(shortcuts, id(layer), (forward, geometry, shortcut))
