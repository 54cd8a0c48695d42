"""The activations that the kernels can apply, with their PyTorch equivalents."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten


class Activation(NamedTuple):
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]  # (output gradient, input) -> input gradient


def _silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return aten.silu_backward(grad, x)  # type: ignore[no-any-return]
    sigmoid = x.sigmoid()  # PyTorch's kernel has no derivative of its own
    return grad * sigmoid * (1 + x * (1 - sigmoid))


ACTIVATIONS = {
    "relu": Activation(F.relu, lambda grad, x: aten.threshold_backward(grad, x, 0)),
    "relu6": Activation(F.relu6, lambda grad, x: aten.hardtanh_backward(grad, x, 0, 6)),
    "hardswish": Activation(F.hardswish, aten.hardswish_backward),
    "silu": Activation(F.silu, _silu_backward),
    "gelu": Activation(F.gelu, aten.gelu_backward),
}


def check_activation(name: str | None) -> None:
    if name is not None and not (isinstance(name, str) and name in ACTIVATIONS):
        raise ValueError(f"{name!r} is not an activation; choose {', '.join(ACTIVATIONS)} or None")


def activate(values: Tensor, name: str | None) -> Tensor:
    return values if name is None else ACTIVATIONS[name].forward(values)
