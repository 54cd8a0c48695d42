"""conv2d: F.conv2d for any layer, on our kernels where they apply."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import _get_tracing_state

from sepconv.classify import NO_PADDING
from sepconv.functional import depthwise_options, pointwise_options
from sepconv.interception import TRANSFORMED_CALL
from sepconv.recording import Call, note
from sepconv.request import (
    PLAIN_TENSORS,
    Operands,
    Options,
    Padding,
    PairLike,
    integer,
    per_axis,
)
from sepconv.shortcut import call
from sepconv.variants import variant_name

_OTHER_LAYER = Call("torch", None, "the layer is neither depthwise nor a plain 1x1 convolution")
_IRREGULAR = Call("torch", None, "the input is empty, or the arguments are irregular")
_UNREADABLE = (RuntimeError, TypeError, ValueError)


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
    arguments: tuple[Any, ...] = stride, padding, dilation, groups, variant
    tensors = _operands(input, weight, bias, arguments)
    outcome = tensors if isinstance(tensors, Call) else call(_options, tensors, arguments)
    if not isinstance(outcome, Call):
        return outcome
    if torch.compiler.is_compiling():
        return F.conv2d(input, weight, bias, *arguments[:4])
    variant_name(variant)  # a mistyped name is an error on every layer
    output = F.conv2d(input, weight, bias, *arguments[:4])
    note(outcome)
    return output


def _operands(
    input: Tensor, weight: Tensor, bias: Tensor | None, arguments: tuple[Any, ...]
) -> tuple[Any, ...] | Call:
    """The operands of the only operator that could take the call, or its hand-over.

    Every call pays for this, so it asks less than `classify` does, and leaves the rest to
    _options, which a shortcut skips.
    """
    is_plain = type(input) in PLAIN_TENSORS and type(weight) in PLAIN_TENSORS
    if not is_plain or _get_tracing_state() is not None:
        return TRANSFORMED_CALL
    stride, padding, dilation, groups, _ = arguments
    try:
        _, group_channels, height, width = weight.shape
        if (
            (height == 1 and width == 1 and groups == 1 and per_axis("stride", stride) == (1, 1))
            # With one input channel, a layer that is not pointwise is still depthwise.
            and (group_channels != 1 or _is_unpadded_and_undilated(padding, dilation))
        ):
            return input, None, None, weight, bias, None
    except _UNREADABLE:
        return _IRREGULAR
    return (input, weight, bias, None, None, None) if group_channels == 1 else _OTHER_LAYER


def _options(
    operands: Operands, stride: Any, padding: Any, dilation: Any, groups: Any
) -> Options | Call:
    """The call's options, or its hand-over. In any doubt, PyTorch accepts or refuses it."""
    try:
        shape = operands.input.shape
        if len(shape) not in (3, 4) or operands.input.numel() == 0:
            return _IRREGULAR
        stride, dilation = per_axis("stride", stride), per_axis("dilation", dilation)
        padding, groups = _read_padding(padding), integer("groups", groups)
    except _UNREADABLE:
        return _IRREGULAR
    if min(dilation) < 1:  # PyTorch's CUDA depthwise kernel takes a dilation of 0
        return _IRREGULAR
    if operands.depthwise_weight is None:
        if _is_unpadded_and_undilated(padding, dilation):
            return pointwise_options(operands, None)
    elif groups == shape[-3]:
        return depthwise_options(operands, stride, padding, dilation, None)
    return _OTHER_LAYER


def _is_unpadded_and_undilated(padding: Any, dilation: Any) -> bool:
    return _read_padding(padding) in NO_PADDING and per_axis("dilation", dilation) == (1, 1)


def _read_padding(padding: Any) -> Padding:
    """F.conv2d has no padding by sides."""
    return padding if isinstance(padding, str) else per_axis("padding", padding)
