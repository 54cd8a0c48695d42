"""fuse(), and the module that it returns."""

import copy
import weakref
from types import MethodType
from typing import Any, Self

import torch
from torch import Tensor, nn

from sepconv.fusion.capture import Capture, with_own_code
from sepconv.fusion.compilers import rewrite_current_graph
from sepconv.interception import is_exporting, is_intercepted

_living: "weakref.WeakSet[FusedModel]" = weakref.WeakSet()


def fuse(model: nn.Module) -> "FusedModel":
    """A copy of the model for inference, in which chains of layers run as fused calls.

    The chains are found on the first call. docs/fuse.md says what the result promises.
    """
    if isinstance(model, FusedModel):
        model = model._unfused
    if not isinstance(model, nn.Module):
        raise TypeError(f"fuse() takes an nn.Module, but got {type(model).__name__}")
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError("fuse() cannot capture TorchScript; give it the original modules")
        if module.training:
            which = f"its submodule {name!r}" if name else "the model"
            raise ValueError(
                f"fuse() is for inference, but {which} is in training mode; "
                "call model.eval() first, or train with sepconv.convert(model)"
            )
    return FusedModel(_copy(model).requires_grad_(False))


class FusedModel(nn.Module):
    """It has the children, parameters, checkpoint keys and attributes of the model it wraps."""

    _unfused: nn.Module

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.training = False
        if any(map(torch.is_inference, _tensors(model))):  # it was loaded or copied in that mode
            model = _copy(model)
        self.__dict__["_unfused"] = model
        for name in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            self.__dict__[name] = model.__dict__[name]
        self.forward = MethodType(with_own_code(FusedModel.forward), self)  # type: ignore[method-assign]
        self._capture = Capture(model)
        _living.add(self)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if not is_exporting():
                _ask_for_rewrite()
            return self._unfused(*args, **kwargs)
        if torch.compiler.is_compiling() or is_intercepted():
            return self._unfused(*args, **kwargs)
        return self._capture.run(args, kwargs)

    def refold(self) -> None:
        """Takes in an edit that PyTorch does not track: one made through `.data` or NumPy."""
        torch.autograd.graph.increment_version(_tensors(self))

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise RuntimeError("a fused model cannot train; train the original, and fuse it again")
        self._unfused.eval()
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._unfused.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._unfused._load_from_state_dict(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        with torch.inference_mode(False):
            self._unfused._apply(*args, **kwargs)
        return self

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name) if self._is_own(name) else getattr(self._unfused, name)

    def __setattr__(self, name: str, value: Any) -> None:
        (super() if self._is_own(name) else self._unfused).__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        (super() if self._is_own(name) else self._unfused).__delattr__(name)

    def _is_own(self, name: str) -> bool:
        """Whether the attribute is the wrapper's, and not the model's."""
        model = self.__dict__.get("_unfused")
        if model is None or name in self.__dict__ or hasattr(type(self), name):
            return True
        return name.startswith("_") and name not in model.__dict__

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedModel, (self._unfused,)


def _tensors(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


def _copy(model: nn.Module) -> nn.Module:
    with torch.inference_mode(False):  # an inference tensor has no version to show an edit
        # deepcopy refuses a computed attribute, such as the weight that weight_norm leaves.
        computed = {
            id(value): value.detach().clone()
            for module in model.modules()
            for value in vars(module).values()
            if isinstance(value, Tensor) and not value.is_leaf
        }
        return copy.deepcopy(model, computed)


def _ask_for_rewrite() -> None:
    """Other layers in the caller's graph keep their weights unfolded."""
    rewrite_current_graph({id(tensor) for model in _living for tensor in _tensors(model)})


# torch.compiler.assume_constant_result, without importing Dynamo: it runs while tracing.
_ask_for_rewrite._dynamo_marked_constant = True  # type: ignore[attr-defined]
