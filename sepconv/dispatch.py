"""problem -> variant -> a cached route that runs it."""

import threading
import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from sepconv import runtime
from sepconv.describe import describe
from sepconv.errors import UnsupportedError
from sepconv.plan import Plan
from sepconv.problem import VECTOR_BYTES, View
from sepconv.recording import Call, note
from sepconv.reference import convolve_with_pytorch
from sepconv.request import Operands, Options
from sepconv.settings import emulating
from sepconv.variants import choose

MAX_ROUTES = 4096


@dataclass
class Launch:
    """A route through one of our kernels, which is built when it first runs."""

    call: Call
    plan: Plan
    output: View
    backend: runtime.Backend

    @cached_property
    def _launch(self) -> runtime.Launcher:
        return self.backend.load(self.plan)

    def run(self, operands: Operands, options: Options) -> Tensor:
        output = operands[0].new_empty_strided(self.output.shape, self.output.strides)
        self._launch(operands, output)
        note(self.call)
        return output


@dataclass
class HandOver:
    """A route through PyTorch."""

    reason: str

    def run(self, operands: Operands, options: Options) -> Tensor:
        output = convolve_with_pytorch(operands, options)
        note(Call("torch", None, self.reason))
        return output


@dataclass
class TwoStages:
    """A separable call whose stages each take a route of their own."""

    variant: str

    def run(self, operands: Operands, options: Options) -> Tensor:
        intermediate = execute(operands.depthwise_stage(), options, self.variant)
        return execute(operands.pointwise_stage(intermediate), options, self.variant)


Route = Launch | HandOver | TwoStages
_routes: dict[tuple[Any, ...], Route] = {}
_lock = threading.Lock()
_has_warned = False


def execute(operands: Operands, options: Options, variant: str) -> Tensor:
    """Runs a batched call. Autograd does not see our kernels from here."""
    return route_for(operands, options, variant).run(operands, options)


def route_for(operands: Operands, options: Options, variant: str) -> Route:
    input = operands[0]
    tf32 = (
        operands.pointwise_weight is not None and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    )
    emulate = input.is_cpu and emulating()
    try:
        views = [None if tensor is None else _signature(tensor) for tensor in operands]
    except RuntimeError:
        return HandOver("a tensor is not a strided array")
    key = (options, variant, tf32, emulate, *views)
    route = _routes.get(key)
    if route is None:
        route = _new_route(operands, options, variant, tf32, emulate)
        with _lock:
            if len(_routes) >= MAX_ROUTES:
                del _routes[next(iter(_routes))]
            _routes[key] = route
    return route


def forget_routes() -> None:
    with _lock:
        _routes.clear()


def _signature(tensor: Tensor) -> tuple[Any, ...]:
    pointer = tensor.data_ptr()
    misalignment = pointer % VECTOR_BYTES if pointer and not tensor.is_neg() else None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, misalignment


def _new_route(
    operands: Operands, options: Options, variant: str, tf32: bool, emulate: bool
) -> Route:
    device = operands.input.device
    backend = runtime.backend_for(device, emulate)
    has_tf32 = not isinstance(backend, str) and backend.limits.has_tensor_cores
    problem = describe(operands, options, tf32 and has_tf32)
    if isinstance(backend, str):
        if device.type == "cuda" and variant != "torch":
            _report_unused_gpu(backend, variant)
        return HandOver(backend)
    if any(t is not None and t.numel() and (t.is_neg() or not t.data_ptr()) for t in operands):
        return HandOver("a tensor's values are not those in its memory")

    choice = choose(variant, problem, backend.limits)
    if choice is None:
        return TwoStages(variant)
    if choice.plan is None:
        return HandOver(choice.reason)
    call = Call(choice.variant, choice.plan.kernel.name, choice.reason, choice.plan)
    return Launch(call, choice.plan, problem.output, backend)


def _report_unused_gpu(reason: str, variant: str) -> None:
    global _has_warned
    if variant != "auto":
        raise UnsupportedError(f"variant {variant!r} cannot run: {reason}")
    if not _has_warned:
        _has_warned = True
        warnings.warn(f"sepconv is using PyTorch's kernels: {reason}", stacklevel=2)
