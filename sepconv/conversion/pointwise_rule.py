"""When a converted pointwise layer is worth a call of ours.

`auto` compares device times. A model's wall-clock time also holds the host's, so under `auto` a
layer comes to us only if the device time that it may save repays the longer way through Python.
"""

from typing import Any

from torch import Tensor, is_grad_enabled
from torch._C import _get_tracing_state, _is_any_autocast_enabled
from torch.compiler import is_compiling

from sepconv.convolution import TRANSFORMED, requires_grad
from sepconv.recording import Call, note
from sepconv.settings import variant_setting
from sepconv.variants import variant_name

# Device time saved, in picoseconds
BIAS_PS = 3.0  # for each output: PyTorch adds a bias in a pass of its own
PLANAR_PS = 1.0  # for each input and output in NCHW; on an NHWC product cuDNN ties with us
# Host time spent beyond nn.Conv2d's
CALL_PS = 4e6
AUTOCAST_PS = 20e6
AUTOGRAD_PS = 25e6

_SMALL = Call("torch", None, "the pointwise layer would save less time than a call of ours costs")
_TRANSFORMED = Call("torch", None, TRANSFORMED)


def stays_with_pytorch(layer: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Decides for one call, and tells record() if the answer is yes."""
    if variant_setting() and variant_name(None) != "auto":
        return False
    if is_compiling():
        return True  # Inductor chooses its layout by counting standard convolutions
    if not isinstance(input, Tensor) or _get_tracing_state() is not None:
        note(_TRANSFORMED)
        return True

    inputs = input.numel()
    outputs = inputs * layer.out_channels / layer.in_channels
    planar_saving = PLANAR_PS * (inputs + outputs)
    saving = planar_saving if bias is None else planar_saving + BIAS_PS * outputs
    if saving > CALL_PS:  # small calls are the hurried ones, so they skip the other questions
        if input.stride(-1) != 1:
            saving -= planar_saving
        cost = CALL_PS + AUTOCAST_PS * _is_any_autocast_enabled()
        if is_grad_enabled() and requires_grad((input, weight, bias)):
            cost += AUTOGRAD_PS
        if saving > cost:
            return False
    note(_SMALL)
    return True
