"""Lets a compiled model's calls of our operator skip the dispatcher.

Going into it from Python, and coming back out, takes longer than all the rest of a call, and a
fused model is often bound by the host.
"""

from typing import Any

import torch
from torch._C import _is_any_autocast_enabled, _len_torch_function_stack
from torch.compiler import is_compiling

from sepconv.convolution import is_in_dispatch_mode, is_transforming
from sepconv.custom_op import in_promised_layout, unpack_options
from sepconv.request import PLAIN_TENSORS, Operands, Options
from sepconv.shortcut import call

_ARGUMENTS = len(torch.ops.sepconv.convolve.default._schema.arguments)


def install() -> None:
    for operator in (torch.ops.sepconv.convolve, torch.ops.sepconv.convolve_as_laid_out):
        _install(operator.default)


def _install(overload: Any) -> None:
    """Inductor's code calls the overload, which passes its arguments on to `_op`."""
    dispatch = overload._op

    def enter(*arguments: Any, **named: Any) -> Any:
        if len(arguments) == _ARGUMENTS and not _is_observed():
            tensors = arguments[:6]
            output = call(_read_options, tensors, arguments[6:])
            if output is not None:
                return in_promised_layout(output, tensors)
        return dispatch(*arguments, **named)

    overload._op = enter


def _is_observed() -> bool:
    """Whether the dispatcher might do more than call our implementation."""
    return bool(
        torch.is_grad_enabled()
        or _is_any_autocast_enabled()
        or _len_torch_function_stack()
        or is_compiling()
        or is_transforming()
        or is_in_dispatch_mode()
    )


def _read_options(operands: Operands, *arguments: Any) -> Options | None:
    is_plain = all(it is None or type(it) in PLAIN_TENSORS for it in operands)
    return unpack_options(*arguments) if is_plain else None
