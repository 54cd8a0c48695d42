"""Follows a problem's Model on the meta device, to see that it is only a chain of nn.Conv2d."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors

from sepconv.classify import options_of
from sepconv.describe import describe
from sepconv.errors import ProblemFileError
from sepconv.request import Operands, Options, Pair

_KEEP_VALUES = (Tensor.contiguous, Tensor.clone, torch.clone, Tensor.to, Tensor.float, Tensor.cuda)


class Layer(NamedTuple):
    name: str  # for Model.get_submodule; empty if Model is itself the nn.Conv2d
    in_channels: int
    out_channels: int
    groups: int
    kernel_size: Pair
    options: Options  # stride, padding (a pair, "same" or "valid") and dilation
    bias: bool


class OnMeta(TorchFunctionMode):
    """Puts new tensors on the meta device, even those for which the code names another."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in (Tensor.cuda, Tensor.cpu):
            return args[0].to("meta")
        if func is Tensor.to:
            args = ["meta" if isinstance(it, (str, torch.device)) else it for it in args]
        if "device" in kwargs or func in _device_constructors():
            kwargs["device"] = "meta"
        return func(*args, **kwargs)


def trace_layers(model: nn.Module, shape: Sequence[int], dtype: torch.dtype) -> tuple[Layer, ...]:
    """The layers that forward runs, in order. The model's parameters are on the meta device."""
    chain = _Chain(model, torch.empty(shape, dtype=dtype, device="meta"))
    with torch.no_grad(), OnMeta(), chain:
        output = model(chain.newest)
    if output is not chain.newest:
        raise ProblemFileError("Model's forward does not return the output of its last nn.Conv2d")
    return tuple(chain.layers)


class _Chain(TorchFunctionMode):
    def __init__(self, model: nn.Module, input: Tensor) -> None:
        super().__init__()
        self._modules = [it for it in model.named_modules() if isinstance(it[1], nn.Conv2d)]
        self.newest = input
        self.layers: list[Layer] = []
        for name, module in self._modules:
            if module.padding_mode != "zeros":
                raise ProblemFileError(
                    f"{name} has padding_mode={module.padding_mode!r}; only 'zeros' is supported"
                )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.conv2d:
            self.newest = self._convolve(*args, **(kwargs or {}))
            return self.newest
        result = func(*args, **(kwargs or {}))
        if func in _KEEP_VALUES and args[0] is self.newest and result.dtype == args[0].dtype:
            self.newest = result
        elif isinstance(result, Tensor) or func is Tensor.__setitem__:
            raise ProblemFileError(
                f"Model's forward calls {func.__name__}; it may only run its nn.Conv2d layers"
            )
        return result

    def _convolve(self, input: Tensor, weight: Tensor, *rest: Any, **keywords: Any) -> Tensor:
        name, module = next((it for it in self._modules if it[1].weight is weight), ("", None))
        if (
            module is None
            or keywords
            or len(rest) != 5
            or rest[0] is not module.bias
            or rest[1:] != (module.stride, module.padding, module.dilation, module.groups)
        ):
            raise ProblemFileError("Model's forward calls conv2d itself, and not an nn.Conv2d")
        if input is not self.newest or any(it.name == name for it in self.layers):
            raise ProblemFileError(
                f"{name} must run once, on the input or on the output of the layer before it"
            )
        if input.shape[1] != module.in_channels:
            raise ProblemFileError(
                f"{name} takes {module.in_channels} channels, but is given {input.shape[1]}"
            )
        options = options_of(2, module.stride, module.padding, module.dilation)
        size = (weight.shape[2], weight.shape[3])
        channels = (module.in_channels, module.out_channels, module.groups)
        self.layers.append(Layer(name, *channels, size, options, module.bias is not None))

        # One plane gives the size. PyTorch's own meta kernel would take a second to import.
        plane, taps = input.new_empty(1, 1, *input.shape[2:]), input.new_empty(1, 1, *size)
        height, width = describe(Operands(plane, taps), options, tf32=False).output.shape[2:]
        return input.new_empty(input.shape[0], module.out_channels, height, width)
