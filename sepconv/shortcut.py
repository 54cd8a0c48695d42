"""The way in for every public function. A repeated eager call finds its route in one lookup."""

from collections.abc import Callable
from marshal import dumps
from typing import Any, TypeVar

from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch._C._dynamo.guards import TensorGuards
from torch.compiler import is_compiling

from sepconv.convolution import (
    autocast,
    convolve,
    follow,
    is_in_dispatch_mode,
    is_transforming,
    requires_grad,
)
from sepconv.dispatch import (
    UNALLOCATED,
    allows_tf32,
    misalignment,
    remember,
    route_for,
    shortcuts,
    signature,
)
from sepconv.problem import VECTOR_BYTES
from sepconv.request import PLAIN_TENSORS, Operands, Options
from sepconv.settings import raw_settings
from sepconv.variants import variant_name

# Later versions also encode which objects are shared, so equal arguments could differ.
_MARSHAL_VERSION = 2
_MAX_ALIKE = 16  # shortcuts that share a key
# A key has a digit for the place of each operand: 0 if it is absent, _THE_INPUT, or _ALIGNED plus
# its misalignment. One number is quicker to make and to hash than a list.
_THE_INPUT = 1
_ALIGNED = _THE_INPUT + 1 - UNALLOCATED
_PLACES = _ALIGNED + VECTOR_BYTES

Refusal = TypeVar("Refusal")


def call(
    read_options: Callable[..., Options | Refusal],
    tensors: tuple[Any, ...],
    arguments: tuple[Any, ...],
) -> Tensor | Refusal:
    """Convolves `Operands(*tensors)`. The last argument is the variant.

    `read_options(operands, *other_arguments)` gives the options, or a refusal that is returned.

    A shortcut may skip the checks and the choice of route, since its key and its guard cover all
    that they depend on. The guard is torch.compile's own. It compares each tensor's class, type,
    device, sizes, strides, requires_grad and dispatch keys.
    """
    key, input = None, tensors[0]
    distinct: list[Tensor] = []
    if (
        not (is_compiling() or is_transforming() or is_in_dispatch_mode())
        and type(input) in PLAIN_TENSORS
    ):
        if _is_any_autocast_enabled():
            tensors = autocast(tensors)
            input = tensors[0]
        places = 0
        try:
            for tensor in tensors:
                places *= _PLACES
                if tensor is None:
                    continue
                if tensor is input and distinct:  # a guard refuses to see a tensor twice
                    places += _THE_INPUT
                elif type(tensor) in PLAIN_TENSORS:
                    distinct.append(tensor)
                    places += _ALIGNED + misalignment(tensor)
                else:
                    raise ValueError
            # As a key, a tuple would take 1.0 and True for 1, and could not hold a list.
            literals = dumps(arguments, _MARSHAL_VERSION)
            tf32 = tensors[3] is not None and allows_tf32()
            key = (read_options, literals, places, raw_settings(), tf32, input.shape)
        except (ValueError, RuntimeError):
            pass
        for fits, route, options, autograd_variant in shortcuts.get(key, ()):
            if fits(*distinct):
                if autograd_variant is None:
                    return route.run(tensors, options)  # type: ignore[no-any-return]
                return follow(route, tensors, options, autograd_variant)

    operands, variant = Operands(*tensors), arguments[-1]
    read = read_options(operands, *arguments[:-1])
    if not isinstance(read, Options):
        return read
    if key is None or not _may_have_shortcut(operands, read, arguments):
        return convolve(operands, read, variant)
    name = variant_name(variant)
    route = route_for(operands, read, name)
    fits = TensorGuards(
        *distinct,
        dynamic_dims_sizes=[list(tensor.shape) for tensor in distinct],  # type: ignore[misc]
        dynamic_dims_strides=[list(tensor.stride()) for tensor in distinct],  # type: ignore[misc]
    ).check
    if fits(*distinct):
        shortcut = (fits, route, read, name if requires_grad(tensors) else None)
        remember(shortcuts, key, (shortcut, *shortcuts.get(key, ()))[:_MAX_ALIKE])
    return follow(route, operands, read, name)


def _may_have_shortcut(operands: Operands, options: Options, arguments: tuple[Any, ...]) -> bool:
    residual = operands.residual
    return not (
        (residual is not None and residual.dtype != operands.input.dtype)
        or options.is_unbatched(operands.input)
        or signature(operands) is None
    ) and _is_literal(arguments)


def _is_literal(value: object) -> bool:
    """Whether marshal tells it from every other value. It writes a NumPy number as bare bytes."""
    if isinstance(value, (tuple, list)):
        return all(map(_is_literal, value))
    return value is None or type(value) in (int, str)
