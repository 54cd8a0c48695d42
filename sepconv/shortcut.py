"""The way in for every public function. A repeated eager call finds its route in one lookup."""

import marshal
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch._C._dynamo.guards import TensorGuards
from torch.compiler import is_compiling

from sepconv.convolution import convolve, follow, is_in_dispatch_mode, is_transforming
from sepconv.dispatch import allows_tf32, misalignment, remember, route_for, shortcuts, signature
from sepconv.request import PLAIN_TENSORS, Operands, Options
from sepconv.settings import raw_settings
from sepconv.variants import variant_name

# Later versions also encode which objects are shared, so equal arguments could differ.
_MARSHAL_VERSION = 2
_MAX_ALIKE = 16  # shortcuts that share a key


def call(
    read_options: Callable[..., Options],
    tensors: tuple[Any, ...],
    arguments: tuple[Any, ...],
    variant: str | None,
) -> Tensor:
    """Convolves `Operands(*tensors)` with the options `read_options(operands, *arguments)`.

    A shortcut may skip the checks and the choice of route, since its key and its guard cover all
    that they depend on. The guard is torch.compile's own. It compares each tensor's class, type,
    device, sizes, strides and dispatch keys, which show autocast.
    """
    key, input = None, tensors[0]
    distinct: list[Tensor] = []
    if (
        not (is_compiling() or is_transforming() or is_in_dispatch_mode())
        and type(input) in PLAIN_TENSORS
    ):
        places: list[int | str | None] = []
        try:
            for tensor in tensors:
                if tensor is None:
                    places.append(None)
                elif distinct and tensor is input:  # a guard refuses to see a tensor twice
                    places.append("input")
                elif type(tensor) in PLAIN_TENSORS:
                    distinct.append(tensor)
                    places.append(misalignment(tensor))
                else:
                    raise ValueError
            # As a key, a tuple would take 1.0 and True for 1, and could not hold a list.
            literals = marshal.dumps((arguments, variant, places), _MARSHAL_VERSION)
            tf32 = tensors[3] is not None and allows_tf32()
            key = (read_options, literals, raw_settings(), tf32, input.shape)
        except (ValueError, RuntimeError):
            pass
        for fits, route, options, name in shortcuts.get(key, ()):
            if fits(*distinct):
                return follow(route, tensors, options, name)

    operands = Operands(*tensors)
    options = read_options(operands, *arguments)
    if key is None or not _may_have_shortcut(operands, options, arguments):
        return convolve(operands, options, variant)
    name = variant_name(variant)
    route = route_for(operands, options, name)
    fits = TensorGuards(
        *distinct,
        dynamic_dims_sizes=[list(tensor.shape) for tensor in distinct],  # type: ignore[misc]
        dynamic_dims_strides=[list(tensor.stride()) for tensor in distinct],  # type: ignore[misc]
    ).check
    if fits(*distinct):
        alike = ((fits, route, options, name), *shortcuts.get(key, ()))
        remember(shortcuts, key, alike[:_MAX_ALIKE])
    return follow(route, operands, options, name)


def _may_have_shortcut(operands: Operands, options: Options, arguments: tuple[Any, ...]) -> bool:
    return not (
        _is_any_autocast_enabled()
        or options.is_unbatched(operands.input)
        or signature(operands) is None
    ) and _is_literal(arguments)


def _is_literal(value: object) -> bool:
    """Whether marshal tells it from every other value. It writes a NumPy number as bare bytes."""
    if isinstance(value, (tuple, list)):
        return all(map(_is_literal, value))
    return value is None or type(value) in (int, str)
