"""Shortcuts: generated functions that serve a call if it is like an earlier one in every way.

A shortcut takes the tensors, and returns the result, or None if the call differs.
"""

from collections.abc import Callable, Hashable
from typing import Any

from torch._C import _len_torch_dispatch_stack
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad

from sepconv.codegen import Code, Names, listed, names_of
from sepconv.dispatch import (
    LARGEST_OFFSET,
    UNALLOCATED,
    Tensors,
    allows_tf32,
    is_pointwise,
    misalignment,
    remember,
    shortcuts,
    signature,
)
from sepconv.problem import VECTOR_BYTES
from sepconv.settings import emulating, raw_variant

Shortcut = Callable[..., Any]
_MAX_ALIKE = 64  # shortcuts that share a key


def learn(
    key: Hashable,
    tensors: Tensors,
    write: Callable[[Code, Names], str],
    others: tuple[Any, ...] | None = None,
) -> None:
    """Puts a shortcut first among the key's, if these tensors can have one.

    `write` adds what follows the guard, and gives the result. With `others`, the shortcut takes
    those arguments as well, and compares them. The call must not be intercepted.
    """
    if signature(tensors) is None or any(
        it is not None and misalignment(it) == UNALLOCATED for it in tensors
    ):
        return
    parameters, names = names_of(tensors)
    code = Code(*parameters) if others is None else Code(*parameters, "*others")
    if others is not None:
        code.require("others == $known", known=others)
    if _write_tensor_guard(code, parameters, tensors):
        _write_settings_guard(code, tensors)
        shortcut = code.returning(write(code, names))
        remember(shortcuts, key, (shortcut, *shortcuts.get(key, ()))[:_MAX_ALIKE])


def _write_tensor_guard(code: Code, parameters: list[str], tensors: Tensors) -> bool:
    """Covers all that `signature` takes from the tensors. False if that cannot be done.

    Most of the work is done by torch.compile's own guard. That compares each tensor's class, type,
    device, sizes, strides, requires_grad and dispatch keys. Autocast, torch.func and the tracers
    all change those keys.
    """
    distinct: dict[str, Any] = {}
    for name, tensor in zip(parameters, tensors, strict=True):
        twin = next((it for it, seen in distinct.items() if seen is tensor), None)
        if tensor is None or twin:  # PyTorch's guard refuses to see a tensor twice
            code.require(f"{name} is {twin}")
        else:
            distinct[name] = tensor
    check = TensorGuards(
        *distinct.values(),
        dynamic_dims_sizes=[list(it.shape) for it in distinct.values()],  # type: ignore[misc]
        dynamic_dims_strides=[list(it.stride()) for it in distinct.values()],  # type: ignore[misc]
    ).check
    code.require(f"$check({listed(list(distinct))})", check=check)
    for name, tensor in distinct.items():
        address, offset = code.address(name), misalignment(tensor)
        code.require(
            f"{address} & {VECTOR_BYTES - 1} == $offset"
            f" and ({address} > {LARGEST_OFFSET} or $misalignment({name}) == $offset)",
            offset=offset,
            misalignment=misalignment,
        )
    return bool(check(*distinct.values()))


def _write_settings_guard(code: Code, tensors: Tensors) -> None:
    code.require("not $modes()", modes=_len_torch_dispatch_stack)
    code.require("$forward_ad._current_level < 0", forward_ad=forward_ad)
    for matters, read in (
        (True, raw_variant),
        (tensors[0].is_cpu, emulating),
        (is_pointwise(tensors), allows_tf32),
    ):
        if matters:
            code.require("$read() == $setting", read=read, setting=read())
