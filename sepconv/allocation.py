"""Allocates a launch's output, which is a sixth of an eager call's time on the host."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch._C import _len_torch_function_stack

from sepconv.codegen import Code
from sepconv.problem import View

Allocator = Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]


def write_allocation(
    code: Code, view: View, dtype: torch.dtype, device: torch.device, input: str
) -> str:
    """The name of a new tensor on the device, which is that of the input."""
    if device.type == "cuda":
        allocate = code.once(
            f"$quickly if $current_device() == $index and not $modes() else $beside({input})",
            # What compiled models call. It skips the dispatcher, and takes the current device.
            quickly=torch._C._dynamo.guards._empty_strided_cuda,  # type: ignore[attr-defined]
            current_device=torch._C._cuda_getDevice,
            index=device.index,
            modes=_len_torch_function_stack,
            beside=_beside,
        )
    else:
        allocate = code.once(f"$beside({input})", beside=_beside)
    return code.let(
        f"{allocate}($shape, $strides, $dtype)", shape=view.shape, strides=view.strides, dtype=dtype
    )


def _beside(input: Tensor) -> Allocator:
    return lambda shape, strides, dtype: input.new_empty_strided(shape, strides, dtype=dtype)
