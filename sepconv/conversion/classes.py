"""The class of a converted layer: its own class, under a mixin that replaces `forward`."""

from functools import cache
from types import FunctionType
from typing import Any

from sepconv.conversion.layers import Converted

# Parametrisations and FSDP2 give a module a generated subclass, and expect it to stay outermost.
_WRAPPER_MAKERS = ("torch.nn.utils.parametrize", "torch.distributed.")


def is_wrapper(cls: type) -> bool:
    return cls.__module__.startswith(_WRAPPER_MAKERS)


def converted_class(cls: type, mixin: type) -> type:
    if not is_wrapper(cls):
        return _subclass(cls, mixin)
    *others, layer = cls.__bases__
    return _rebased(cls, (*others, converted_class(layer, mixin)))


def original_class(cls: type) -> type:
    if not issubclass(cls, Converted):
        return cls
    if "_original_forward" in vars(cls):
        return cls.__bases__[-1]
    return _rebased(cls, tuple(map(original_class, cls.__bases__)))


@cache
def _subclass(cls: Any, mixin: type) -> type:
    def __reduce_ex__(self: Any, protocol: int) -> tuple[Any, ...]:
        """Pickle could not find a generated class by its name."""
        return _blank_layer, (original_class(type(self)), mixin), self.__getstate__()

    # TorchScript knows a method by its function's name, so an alias would not do.
    forward = FunctionType(cls.forward.__code__, cls.forward.__globals__, "_original_forward")
    # The names stay, since tools go by them: torch.fx keeps a layer of torch.nn as one node.
    members = {
        "__module__": cls.__module__,
        "__reduce_ex__": __reduce_ex__,
        "_original_forward": forward,
    }
    return type(cls.__name__, (mixin, cls), members)


def _rebased(wrapper: type, bases: tuple[type, ...]) -> type:
    """A copy, because other layers may share the wrapper."""
    return type(wrapper.__name__, bases, dict(vars(wrapper)))


def _blank_layer(cls: type, mixin: type) -> object:
    """Saved models name this function and the mixins, so neither may move."""
    return object.__new__(converted_class(cls, mixin))
