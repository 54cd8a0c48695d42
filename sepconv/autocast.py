"""Casts a call's tensors as autocast would for a convolution."""

import torch
from torch import Tensor

from sepconv.codegen import Code, Names
from sepconv.dispatch import Tensors
from sepconv.request import Operands


def autocast_type(input: Tensor) -> torch.dtype | None:
    """None if autocast is off for the input's device."""
    if not torch._C._is_any_autocast_enabled() or input.is_meta:
        return None
    device = input.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def cast(tensors: Tensors, dtype: torch.dtype) -> Operands:
    return Operands(
        *(it.to(dtype) if _is_cast(place, it, dtype) else it for place, it in enumerate(tensors))
    )


def write_casts(code: Code, names: Names, tensors: Tensors) -> Names:
    """The names of the tensors after their casts. The guard has seen whether autocast is on."""
    if (dtype := autocast_type(tensors[0])) is None:
        return names
    device = tensors[0].device.type
    code.require(
        "$read($device) is $dtype", read=torch.get_autocast_dtype, device=device, dtype=dtype
    )
    return [
        code.let(f"{name}.to($dtype)", dtype=dtype) if _is_cast(place, tensor, dtype) else name
        for place, (name, tensor) in enumerate(zip(names, tensors, strict=True))
    ]


def _is_cast(place: int, tensor: Tensor | None, dtype: torch.dtype) -> bool:
    return (
        tensor is not None
        and Operands._fields[place] != "residual"
        and tensor.is_floating_point()
        and tensor.dtype not in (dtype, torch.float64)
    )
