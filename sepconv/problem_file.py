"""A problem in KernelBench's form: a file with `Model`, `get_inputs` and `get_init_inputs`."""

import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from sepconv.classify import operator_of
from sepconv.errors import ProblemFileError
from sepconv.layout import Shape
from sepconv.problem import Operator
from sepconv.problem_layers import Layer, OnMeta, trace_layers
from sepconv.python_file import one_line, run_python_file

__all__ = ["Layer", "ProblemFile", "load_problem"]


@dataclass(frozen=True)
class ProblemFile:
    path: Path
    source: str  # with "\n" line endings and no byte order mark
    module: ModuleType
    signature: inspect.Signature  # of Model's constructor, without self
    init_inputs: tuple[Any, ...]  # what get_init_inputs returned
    arguments: Mapping[str, Any]  # every named argument of the constructor, defaults included
    input_shape: Shape
    dtype: torch.dtype
    layers: tuple[Layer, ...]  # in the order they run
    operator: Operator

    def constructor_call(
        self, changes: Mapping[str, Any] | None = None
    ) -> tuple[list[Any], dict[str, Any]]:
        """The init inputs by position, and by keyword any other argument that is changed."""
        positional, keywords = list(self.init_inputs), {}
        given = [it for it in self.signature.bind(*positional).arguments if it in self.arguments]
        for name, value in (changes or {}).items():
            if name in given:
                positional[given.index(name)] = value
            elif value != self.arguments[name]:
                keywords[name] = value
        return positional, keywords

    def build(self, changes: Mapping[str, Any] | None = None) -> nn.Module:
        """A Model with some of the problem's constructor arguments changed."""
        positional, keywords = self.constructor_call(changes)
        with _blaming(self.path, "Model's constructor"):
            model: nn.Module = self.module.Model(*positional, **keywords)
        return model

    def layers_for(self, changes: Mapping[str, Any], shape: Sequence[int]) -> tuple[Layer, ...]:
        """What such a Model runs on an input of this shape. Nothing is allocated."""
        with OnMeta():
            model = self.build(changes)
        return _layers(self.path, model, shape, self.dtype)


def load_problem(path: Path) -> ProblemFile:
    """Runs the file. Raises ProblemFileError, naming the cause, if it is not such a problem."""
    if not path.is_file():
        raise ProblemFileError(f"{path} is not a file")
    with _blaming(path, "loading it"):
        module = run_python_file(path)
        source = decode_source(path.read_bytes())
    for name in ("Model", "get_inputs", "get_init_inputs"):
        if not callable(getattr(module, name, None)):
            raise ProblemFileError(
                f"{path} defines no {name}; a problem has Model, get_inputs and get_init_inputs"
            )
    if not (isinstance(module.Model, type) and issubclass(module.Model, nn.Module)):
        raise ProblemFileError(f"{path}: Model is not a subclass of nn.Module")

    with _blaming(path, "get_init_inputs"):
        init_inputs = tuple(module.get_init_inputs())
    signature = inspect.signature(module.Model)
    arguments = _bind(path, signature, init_inputs)
    with _blaming(path, "get_inputs"), OnMeta():
        inputs = module.get_inputs()
    shape, dtype = _only_input(path, inputs)
    with _blaming(path, "Model's constructor"), OnMeta():
        model = module.Model(*init_inputs)
    layers = _layers(path, model, shape, dtype)
    operator = _operator(path, layers)
    return ProblemFile(
        path, source, module, signature, init_inputs, arguments, shape, dtype, layers, operator
    )


@contextmanager
def _blaming(path: Path, step: str) -> Iterator[None]:
    """What the file prints goes to standard error, since a report may be on standard output."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except ProblemFileError as error:
        raise ProblemFileError(f"{path}: {error}") from error
    except (Exception, SystemExit) as error:
        raise ProblemFileError(f"{path}: {step} raised {one_line(error)}") from error


def _bind(path: Path, signature: inspect.Signature, values: Sequence[Any]) -> dict[str, Any]:
    try:
        bound = signature.bind(*values)
    except TypeError as error:
        raise ProblemFileError(
            f"{path}: get_init_inputs does not fit Model's constructor: {error}"
        ) from error
    bound.apply_defaults()
    return {
        name: bound.arguments[name]
        for name, it in signature.parameters.items()
        if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)
    }


def _only_input(path: Path, inputs: object) -> tuple[Shape, torch.dtype]:
    if not (isinstance(inputs, (list, tuple)) and [isinstance(it, Tensor) for it in inputs] == [1]):
        raise ProblemFileError(f"{path}: get_inputs must return a list of one tensor")
    (input,) = inputs
    if input.dim() != 4 or input.numel() == 0 or not input.is_floating_point():
        raise ProblemFileError(
            f"{path}: the input must be (N, C, H, W), floating-point and not empty, but it is "
            f"{tuple(input.shape)} of {input.dtype}"
        )
    batch, channels, height, width = input.shape
    return (batch, channels, height, width), input.dtype


def _layers(
    path: Path, model: nn.Module, shape: Sequence[int], dtype: torch.dtype
) -> tuple[Layer, ...]:
    with _blaming(path, "Model's forward"):
        return trace_layers(model, shape, dtype)


def _operator(path: Path, layers: Sequence[Layer]) -> Operator:
    kinds = [operator_of(it.in_channels, it.groups, it.kernel_size, it.options) for it in layers]
    if len(layers) == 1 and kinds[0]:
        return kinds[0]
    if len(layers) == 2 and layers[0].groups == layers[0].in_channels and kinds[1] == "pointwise":
        return "separable"
    found = ", then ".join(
        f"{it.name or 'Model'} ({kind or f'groups={it.groups} of {it.in_channels} channels'}, "
        f"{it.kernel_size[0]}x{it.kernel_size[1]})"
        for it, kind in zip(layers, kinds, strict=True)
    )
    raise ProblemFileError(
        f"{path}: Model must be a depthwise nn.Conv2d, a pointwise one (1x1, stride 1, no padding) "
        f"or the first followed by the second, but it runs {found or 'no nn.Conv2d'}"
    )
