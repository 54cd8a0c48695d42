"""When a converted pointwise layer is worth a call of ours.

`auto` compares device times. A model's wall-clock time also holds the host's, so under `auto` a
layer comes to us only if the device time that it may save repays the longer way through Python.
"""

from typing import Any

from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling

from sepconv.convolution import requires_grad
from sepconv.interception import TRANSFORMED_CALL
from sepconv.recording import Call, note
from sepconv.request import PLAIN_TENSORS
from sepconv.settings import raw_variant
from sepconv.variants import variant_name

# Device time saved, in picoseconds
BIAS_PS = 3.0  # for each output: PyTorch adds a bias in a pass of its own
PLANAR_PS = 1.0  # for each input and output in NCHW; on an NHWC product cuDNN ties with us
# Host time spent beyond nn.Conv2d's. Autograd's is that of a Python function, in both passes.
CALL_PS = 4e6
AUTOCAST_PS = 5e6
AUTOGRAD_PS = 100e6

_SMALL = Call("torch", None, "the pointwise layer would save less time than a call of ours costs")


def stays_with_pytorch(
    attributes: dict[str, Any], input: Tensor, weight: Tensor, bias: Tensor | None
) -> bool:
    """Decides for one call of the layer with these attributes, and tells record() of a yes."""
    if raw_variant() is not None and variant_name(None) != "auto":
        return False
    if is_dynamo_compiling():
        return True  # Inductor chooses its layout by counting standard convolutions
    # Under torch.jit.trace, the count is a tensor.
    if type(input) not in PLAIN_TENSORS or type(inputs := input.numel()) is not int:
        note(TRANSFORMED_CALL)
        return True

    outputs = inputs * attributes["out_channels"] / attributes["in_channels"]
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
