"""conv2d: F.conv2d for any layer, on our kernels where they apply."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sepconv.convolution import TRANSFORMED
from sepconv.functional import depthwise_conv2d, pointwise_conv2d
from sepconv.recording import Call, note
from sepconv.request import PLAIN_TENSORS, PairLike, integer, per_axis
from sepconv.variants import variant_name

_TRANSFORMED = Call("torch", None, TRANSFORMED)
_OTHER_LAYER = Call("torch", None, "the layer is neither depthwise nor a plain 1x1 convolution")
_IRREGULAR = Call("torch", None, "the input is empty, or the arguments are irregular")
_NO_PADDING = ((0, 0), "same", "valid")  # for a 1x1 filter


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PairLike = 1,
    padding: PairLike | str = 0,
    dilation: PairLike = 1,
    groups: int = 1,
    *,
    variant: str | None = None,
) -> Tensor:
    """`F.conv2d`. Depthwise and plain 1x1 calls go to the variant, and all others to PyTorch."""
    geometry: tuple[Any, Any, Any] = stride, padding, dilation
    owner = _owner(input, weight, geometry, groups)
    if owner == "depthwise":
        return depthwise_conv2d(input, weight, bias, stride, padding, dilation, variant=variant)
    if owner == "pointwise":
        return pointwise_conv2d(input, weight, bias, variant=variant)
    if torch.compiler.is_compiling():
        return F.conv2d(input, weight, bias, *geometry, groups)
    variant_name(variant)  # a mistyped name is an error on every layer
    output = F.conv2d(input, weight, bias, *geometry, groups)
    assert isinstance(owner, Call)
    note(owner)
    return output


def _owner(input: Tensor, weight: Tensor, geometry: tuple[Any, ...], groups: int) -> str | Call:
    """Our operator for the call, or its hand-over. In any doubt, PyTorch accepts or refuses it."""
    is_plain = type(input) in PLAIN_TENSORS and type(weight) in PLAIN_TENSORS
    if not is_plain or torch.jit.is_tracing():
        return _TRANSFORMED
    try:
        _, group_channels, height, width = weight.shape
        if group_channels != 1 and (height != 1 or width != 1):
            return _OTHER_LAYER
        shape = input.shape
        if len(shape) not in (3, 4) or input.numel() == 0:
            return _IRREGULAR
        stride, padding, dilation = geometry
        stride, dilation = per_axis("stride", stride), per_axis("dilation", dilation)
        if not isinstance(padding, str):
            padding = per_axis("padding", padding)
        groups = integer("groups", groups)
    except (RuntimeError, TypeError, ValueError):
        return _IRREGULAR
    if min(dilation) < 1:  # PyTorch's CUDA depthwise kernel takes a dilation of 0
        return _IRREGULAR
    is_one_by_one = height == 1 and width == 1 and stride == (1, 1) and dilation == (1, 1)
    if groups == 1 and is_one_by_one and padding in _NO_PADDING:
        return "pointwise"
    return "depthwise" if group_channels == 1 and groups == shape[-3] else _OTHER_LAYER
