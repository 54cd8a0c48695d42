"""Has Dynamo capture a model's calls, for the rewrite alone: nothing is compiled."""

import itertools
import threading
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from sepconv.fusion.compilers import fuse_graph
from sepconv.fusion.nodes import example, operation

# Graphs for one function. Dynamo's own 8 would not cover a few types, layouts and sizes.
MAX_GRAPHS = 64
# Padding may be computed from the image size, as TensorFlow's is. Dynamo then takes seconds to
# capture one size and minutes to capture them all, so the first sizes each get their own graphs.
MAX_FIXED_SIZES = 32

_serials = itertools.count()
_current = threading.local()  # its `capture` is the one that is running


class Capture:
    def __init__(self, model: nn.Module) -> None:
        self.pads_images = False
        self._model = model
        self._shared = _new_function()
        self._by_size: dict[tuple[torch.Size, ...], Callable[..., Any]] = {}

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function = self._function_for((args, kwargs)) if self.pads_images else self._shared
        _current.capture = self
        try:
            with torch._dynamo.config.patch(recompile_limit=MAX_GRAPHS):
                return function(self._model, *args, **kwargs)
        finally:
            _current.capture = None
            if self.pads_images and not self._by_size:
                self._by_size[_image_sizes((args, kwargs))] = function

    def _function_for(self, arguments: object) -> Callable[..., Any]:
        sizes = _image_sizes(arguments)
        if sizes not in self._by_size and len(self._by_size) < MAX_FIXED_SIZES:
            self._by_size[sizes] = _new_function()
        return self._by_size.get(sizes, self._shared)


def with_own_code(function: Any) -> Callable[..., Any]:
    """Dynamo counts graphs by code object, and remembers which sizes varied by its name."""
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_serials)}")
    return FunctionType(code, function.__globals__)


def _new_function() -> Callable[..., Any]:
    return torch.compile(with_own_code(_call), backend=_backend)


def _call(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return model(*args, **kwargs)


def _backend(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """One for all models, so that they can share the graphs that follow a graph break."""
    pads = (example(node) for node in module.graph.nodes if operation(node) == "pad")
    if any(map(_is_image, pads)) and (capture := getattr(_current, "capture", None)):
        capture.pads_images = True
    return fuse_graph(module, inputs, None)


def _image_sizes(arguments: object) -> tuple[torch.Size, ...]:
    return tuple(it.shape[2:] for it in tree_leaves(arguments) if _is_image(it))


def _is_image(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() == 4
