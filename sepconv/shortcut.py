"""The way in for every public function. A repeated eager call finds its route in one lookup."""

import marshal
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch._C import _is_any_autocast_enabled, _len_torch_dispatch_stack
from torch.compiler import is_compiling

from sepconv.convolution import convolve, follow, is_transforming
from sepconv.dispatch import remember, route_for, shortcuts, signature
from sepconv.request import Operands, Options
from sepconv.settings import raw_settings
from sepconv.variants import variant_name

# Later versions also encode which objects are shared, so equal arguments could differ.
_MARSHAL_VERSION = 2


def call(
    read_options: Callable[..., Options],
    tensors: tuple[Any, ...],
    arguments: tuple[Any, ...],
    variant: str | None,
) -> Tensor:
    """Convolves `Operands(*tensors)` with the options `read_options(operands, *arguments)`.

    A shortcut is keyed on all that the checks and the route depend on, so it may skip both.
    """
    key = None
    if not (
        is_compiling()
        or _is_any_autocast_enabled()
        or _len_torch_dispatch_stack()
        or is_transforming()
    ):
        try:
            # As a key, the tuple would take 1.0 and True for 1, and could not hold a list.
            literals = marshal.dumps((arguments, variant), _MARSHAL_VERSION)
        except ValueError:
            pass
        else:
            key = (read_options, literals, raw_settings(), signature(tensors))
            shortcut = shortcuts.get(key)
            if shortcut is not None:
                route, options, variant = shortcut
                return follow(route, tensors, options, variant)

    operands = Operands(*tensors)
    options = read_options(operands, *arguments)
    is_plain = key is not None and key[-1] is not None and _is_literal(arguments)
    if not is_plain or options.is_unbatched(operands.input):
        return convolve(operands, options, variant)
    variant = variant_name(variant)
    route = route_for(operands, options, variant)
    remember(shortcuts, key, (route, options, variant))
    return follow(route, operands, options, variant)


def _is_literal(value: object) -> bool:
    """Whether marshal tells it from every other value. It writes a NumPy number as bare bytes."""
    if isinstance(value, (tuple, list)):
        return all(map(_is_literal, value))
    return value is None or type(value) in (int, str)
