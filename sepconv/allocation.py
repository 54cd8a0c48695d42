"""Allocates a launch's output, which is a sixth of an eager call's time on the host."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch._C import _len_torch_function_stack

from sepconv.problem import View

Allocator = Callable[[Tensor], Tensor]


def allocator(output: View, dtype: torch.dtype, device: torch.device) -> Allocator:
    """A function from an input on this device to a new output."""
    shape, strides, index = output.shape, output.strides, device.index

    def allocate(input: Tensor) -> Tensor:
        return input.new_empty_strided(shape, strides, dtype=dtype)

    if device.type != "cuda":
        return allocate
    # What compiled models call. It skips the dispatcher, and takes the current device.
    on_current_device = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    current_device = torch._C._cuda_getDevice

    def allocate_quickly(input: Tensor) -> Tensor:
        if _len_torch_function_stack() or current_device() != index:
            return allocate(input)
        return on_current_device(shape, strides, dtype)  # type: ignore[no-any-return]

    return allocate_quickly
