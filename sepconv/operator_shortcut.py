"""Lets a compiled model's calls of our operators skip the dispatcher.

Going into it from Python, and coming back out, takes longer than all the rest of a call, and a
compiled model is often bound by the host.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch._C import _is_any_autocast_enabled, _len_torch_function_stack, is_grad_enabled

from sepconv.custom_op import write_backward, write_forward
from sepconv.dispatch import shortcuts
from sepconv.guard import learn
from sepconv.interception import is_intercepted
from sepconv.request import PLAIN_TENSORS


def install() -> None:
    _install(torch.ops.sepconv.convolve.default, write_forward)
    _install(torch.ops.sepconv.convolve_as_laid_out.default, write_forward)
    _install(torch.ops.sepconv.depthwise_backward.default, write_backward)


def _install(overload: Any, write: Callable[..., str]) -> None:
    """Inductor's code calls the overload, which passes its arguments on to `_op`."""
    dispatch, parameters = overload._op, overload._schema.arguments
    argument_count = len(parameters)
    tensor_count = sum("Tensor" in str(it.type) for it in parameters)

    def enter(*arguments: Any, **named: Any) -> Any:
        if (
            named
            or len(arguments) != argument_count
            or type(arguments[0]) not in PLAIN_TENSORS
            or is_grad_enabled()
            or _len_torch_function_stack()
        ):
            return dispatch(*arguments, **named)
        key = (write, arguments[0].shape)
        for shortcut in shortcuts.get(key, ()):
            result = shortcut(*arguments)
            if result is not None:
                return result
        return dispatch_and_learn(key, arguments)

    def dispatch_and_learn(key: Any, arguments: tuple[Any, ...]) -> Any:
        result = dispatch(*arguments)  # it refuses what the schema does not allow
        tensors, others = arguments[:tensor_count], arguments[tensor_count:]
        if not (is_intercepted(tensors) or _is_any_autocast_enabled()):
            body = partial(write, tensors=tensors, others=others)
            learn(key, tensors, body, deepcopy(others))
        return result

    overload._op = enter
