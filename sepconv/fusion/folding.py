"""The arithmetic that folds norms, scales and shifts into a layer's weight and bias."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Affine = tuple[Tensor, Tensor]  # the scale of each channel's product, and its bias


def _norm(
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    gain: Tensor | None,
    shift: Tensor | None,
    eps: float,
) -> Affine:
    factor = (1 if gain is None else gain) * (variance + eps).rsqrt()
    return scale * factor, (bias - mean) * factor + (0 if shift is None else shift)


STEPS: dict[str, Callable[..., Affine]] = {
    "norm": _norm,
    "add": lambda scale, bias, other: (scale, bias + other),
    "sub": lambda scale, bias, other: (scale, bias - other),
    "mul": lambda scale, bias, other: (scale * other, bias * other),
    "div": lambda scale, bias, other: (scale / other, bias / other),
}


def widen(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def fold(
    weight: Tensor,
    bias: Tensor | None,
    steps: Sequence[Sequence[Any]],
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int],
) -> tuple[Tensor, Tensor]:
    """A new weight with this shape and these strides, and a new bias. Each is rounded once."""
    weight = widen(weight).reshape(shape)
    scale = weight.new_ones(shape[0])
    bias = torch.zeros_like(scale) if bias is None else widen(bias)
    for name, *operands in steps:
        flat = [
            widen(it).flatten().to(scale.device) if isinstance(it, Tensor) else it
            for it in operands
        ]
        scale, bias = STEPS[name](scale, bias, *flat)
    # The strides of a weight decide the layout of the output, even those of axes of size 1.
    folded = weight.new_empty_strided(shape, strides, dtype=dtype)
    folded.copy_(weight * scale.view(-1, *[1] * (len(shape) - 1)))
    return folded, bias.to(dtype, copy=True)


def unit_filter(bias: Tensor) -> Tensor:
    """A depthwise weight that changes nothing."""
    return bias.new_ones(len(bias), 1, 1, 1)
