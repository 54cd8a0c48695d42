"""The way in for every public function. A repeated eager call finds its shortcut in one lookup."""

from collections.abc import Callable
from marshal import dumps
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from sepconv.autocast import autocast_type, cast, write_casts
from sepconv.codegen import Code, Names
from sepconv.convolution import convolve, follow, write_followed
from sepconv.dispatch import route_for, shortcuts
from sepconv.guard import Shortcut, learn
from sepconv.interception import inlined_or_eager, is_intercepted
from sepconv.request import PLAIN_TENSORS, Operands, Options
from sepconv.variants import variant_name

# Later versions also encode which objects are shared, so equal arguments could differ.
_MARSHAL_VERSION = 2


@inlined_or_eager
def call[Refusal](
    read_options: Callable[..., Options | Refusal],
    tensors: tuple[Any, ...],
    arguments: tuple[Any, ...],
    keep: Callable[[Shortcut], None] | None = None,
) -> Tensor | Refusal:
    """Convolves `Operands(*tensors)`. The last argument is the variant.

    `read_options(operands, *other_arguments)` gives the options, or a refusal that is returned.

    A shortcut may skip the checks and the choice of route, since its key and its guard cover all
    that they depend on. `keep` is given the one that served.
    """
    key = None
    if not is_dynamo_compiling() and type(tensors[0]) in PLAIN_TENSORS:
        try:  # noqa: SIM105 (a context manager is slow)
            # As a key, a tuple would take 1.0 and True for 1, and could not hold a list.
            key = (read_options, dumps(arguments, _MARSHAL_VERSION), tensors[0].shape)
        except (ValueError, RuntimeError):
            pass
        for shortcut in shortcuts.get(key, ()):
            output: Tensor | None = shortcut(*tensors)
            if output is not None:
                if keep is not None:
                    keep(shortcut)
                return output

    operands, variant = Operands(*tensors), arguments[-1]
    options = read_options(operands, *arguments[:-1])
    if not isinstance(options, Options):
        return options
    if key is None or not _may_have_shortcut(operands, options, arguments):
        return convolve(operands, options, variant)
    return _convolve_and_learn(key, operands, options, variant_name(variant))


def _convolve_and_learn(key: Any, given: Operands, options: Options, variant: str) -> Tensor:
    dtype = autocast_type(given.input)
    operands = given if dtype is None else cast(given, dtype)
    if operands.residual is not None and operands.residual.dtype != operands.input.dtype:
        return convolve(operands, options, variant)

    def write(code: Code, names: Names) -> str:
        route = route_for(operands, options, variant)
        return write_followed(code, write_casts(code, names, given), given, route, options, variant)

    # The guard must see what the route did. A build takes long, and hooks may change the tensors.
    learn(key, given, write)
    return follow(route_for(operands, options, variant), operands, options, variant)


def _may_have_shortcut(operands: Operands, options: Options, arguments: tuple[Any, ...]) -> bool:
    is_regular = not (is_intercepted(operands) or options.is_unbatched(operands.input))
    return is_regular and _is_literal(arguments)


def _is_literal(value: object) -> bool:
    """Whether marshal tells it from every other value. It writes a NumPy number as bare bytes."""
    if isinstance(value, (tuple, list)):
        return all(map(_is_literal, value))
    return value is None or type(value) in (int, str)
