"""Makes the memory that a candidate allocates show what was done to it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from sepconv.verify.storage import GuardedTensor

GUARD_ELEMENTS = 4096  # several rows of a drawn case; a power of two keeps the alignment
_aten = torch.ops.aten
_EMPTY = (_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty)
_ZEROS = (_aten.zeros, _aten.zeros_like, _aten.new_zeros)


@contextmanager
def new_tensors_are_nan() -> Iterator[None]:
    """Reused memory could still hold the right answer where a kernel writes nothing.

    PyTorch's deterministic mode fills every empty tensor, even inside a custom operator.
    """
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    # The public switch imports the compiler, which takes seconds.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(was_on, warn_only=only_warned)


class GuardedAllocations(TorchDispatchMode):
    """Puts NaN guards around the tensors that are allocated, from Python or from C++."""

    def __init__(self) -> None:
        super().__init__()
        self._guarded: list[GuardedTensor] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # it would import the compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in (_aten.resize_, _aten.resize_as_):  # it may grow into its guard
            storage = args[0].untyped_storage()
            self._guarded = [
                it for it in self._guarded if it.buffer.untyped_storage() is not storage
            ]
        if func.overloadpacket not in (*_EMPTY, _aten.new_empty_strided, *_ZEROS):
            return result
        if not _is_plain(result) or "out" in (kwargs or {}):
            return result
        layout = (result.shape, result.stride(), 0, GUARD_ELEMENTS)
        like = {"dtype": result.dtype, "device": result.device}
        del result
        guarded = GuardedTensor(*layout, **like)
        self._guarded.append(guarded)
        return guarded.tensor.zero_() if func.overloadpacket in _ZEROS else guarded.tensor

    def have_intact_guards(self) -> bool:
        return all(guarded.has_intact_guards() for guarded in self._guarded)


def _is_plain(tensor: Tensor) -> bool:
    return (
        tensor.dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
        and tensor.layout == torch.strided
        and tensor.numel() > 0
        and not tensor.is_meta
    )
