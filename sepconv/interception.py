"""Whether something is watching PyTorch's operators, and would miss a launch of ours."""

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _dispatch_tls_is_dispatch_key_included,
    _get_tracing_state,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad

from sepconv.dispatch import Tensors
from sepconv.request import PLAIN_TENSORS

TRANSFORMED = "a transform, a tracer or a tensor subclass must see PyTorch's operators"
# Tracers that work before dispatch keep their modes on a stack of their own.
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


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
