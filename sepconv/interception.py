"""Whether something is watching PyTorch's operators, and would miss a launch of ours."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _dispatch_tls_is_dispatch_key_included,
    _get_tracing_state,
    _len_torch_dispatch_stack,
)
from torch._C._dynamo import eval_frame
from torch.autograd import forward_ad

from sepconv.dispatch import Tensors
from sepconv.recording import Call
from sepconv.request import PLAIN_TENSORS

TRANSFORMED = "a transform, a tracer or a tensor subclass must see PyTorch's operators"
TRANSFORMED_CALL = Call("torch", None, TRANSFORMED)
# Tracers that work before dispatch keep their modes on a stack of their own.
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


# The Dynamo of torch 2.11 takes is_exporting() to be true under torch.compile as well. The flag
# behind it is right, but recent releases have none.
_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")


def is_exporting() -> bool:
    if _HAS_EXPORT_FLAG:
        return torch.compiler._is_exporting_flag  # type: ignore[attr-defined,no-any-return,unused-ignore]
    return torch.compiler.is_exporting()


def inlined_or_eager[Function: Callable[..., Any]](function: Function) -> Function:
    """Dynamo may trace it as part of a caller. Otherwise it, and all that it calls, runs eagerly.

    After a graph break or an error, Dynamo would go on to compile our launcher piece by piece.
    Unlike torch.compiler.disable, this costs a call nothing, and does not import Dynamo.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def is_intercepted(tensors: Tensors = ()) -> bool:
    return (
        is_transformed(tensors)
        or _len_torch_dispatch_stack() > 0
        or _dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    )


def is_transformed(tensors: Tensors) -> bool:
    """The part of the question that Dynamo can trace."""
    for tensor in tensors:
        if tensor is not None and type(tensor) not in PLAIN_TENSORS:
            return True
    return (
        _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _get_tracing_state() is not None
    )
