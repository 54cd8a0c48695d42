"""problem -> variant -> a cached route that runs it."""

import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from sepconv import matrix_product, runtime
from sepconv.allocation import write_allocation
from sepconv.codegen import Code, Names, listed, names_of
from sepconv.describe import describe
from sepconv.errors import UnsupportedError
from sepconv.plan import DeviceLimits, Plan
from sepconv.problem import VECTOR_BYTES, Problem, View
from sepconv.recording import Call, note
from sepconv.reference import convolve_with_pytorch
from sepconv.request import PLAIN_TENSORS, Operands, Options
from sepconv.settings import emulating
from sepconv.variants import Choice, choose, plans_for_any_batch

MAX_ROUTES = 4096
NOT_STRIDED = "a tensor is not a strided array"
NOT_IN_MEMORY = "a tensor's values are not those in its memory"
UNALLOCATED = -1
LARGEST_OFFSET = 2**44

Tensors = Sequence[Any]  # Operands, or a plain tuple of the same, which is quicker to make


@dataclass
class Launch:
    """A route through one of our kernels, which is built when it first runs."""

    call: Call
    plan: Plan
    backend: runtime.Backend
    present: Names  # of the operands that such a call has
    output: View
    dtype: torch.dtype
    device: torch.device

    def write(self, code: Code, names: Names, options: Options) -> str:
        assert names[0] is not None
        output = write_allocation(code, self.output, self.dtype, self.device, names[0])
        code.launch(self._launcher, names, output)
        code.add("$note($call)", note=note, call=self.call)
        return output

    @cached_property
    def run(self) -> Callable[[Tensors, Options], Tensor]:
        code = Code("tensors", "options")
        code.add(f"{listed([name or '_' for name in self.present])} = tensors")
        return code.returning(self.write(code, self.present, Options()))

    @cached_property
    def _launcher(self) -> runtime.Launcher:
        return self.backend.load(self.plan)


class _Indirect(ABC):
    """A route that a shortcut calls, since it has too much to do to gain from being written out."""

    @abstractmethod
    def run(self, tensors: Tensors, options: Options) -> Tensor: ...

    def write(self, code: Code, names: Names, options: Options) -> str:
        return code.let(f"$run(({listed(names)}), $options)", run=self.run, options=options)


@dataclass
class HandOver(_Indirect):
    """A route through PyTorch."""

    reason: str

    @cached_property
    def call(self) -> Call:
        return Call("torch", None, self.reason)

    def run(self, tensors: Tensors, options: Options) -> Tensor:
        output = convolve_with_pytorch(Operands(*tensors), options)
        note(self.call)
        return output


class MatrixProduct(HandOver):
    """A route through cuBLASLt. Like a launch, it needs our autograd function around it."""

    def run(self, tensors: Tensors, options: Options) -> Tensor:
        output = matrix_product.multiply(Operands(*tensors), options)
        note(self.call)
        return output


@dataclass
class TwoStages(_Indirect):
    """A separable call whose stages each take a route of their own."""

    variant: str
    _routes: "tuple[Launch, Route] | None" = None

    def run(self, tensors: Tensors, options: Options) -> Tensor:
        if self._routes is not None:
            first, second = self._routes
            intermediate = first.run((*tensors[:3], None, None, None), options)
            return second.run((intermediate, None, None, *tensors[3:]), options)
        operands = Operands(*tensors)
        depthwise = route_for(operands.depthwise_stage(), options, self.variant)
        stage = operands.pointwise_stage(depthwise.run(operands.depthwise_stage(), options))
        pointwise = route_for(stage, options, self.variant)
        if isinstance(depthwise, Launch):  # PyTorch's intermediate might change its layout
            self._routes = depthwise, pointwise
        return pointwise.run(stage, options)


Route = Launch | HandOver | TwoStages
routes: dict[tuple[Any, ...], Any] = {}  # forward and backward
shortcuts: dict[Any, Any] = {}  # quicker ways to the routes; see guard.py
_lock = threading.Lock()
_has_warned = False


def route_for(operands: Operands, options: Options, variant: str) -> Route:
    views = signature(operands)
    if views is None:
        return HandOver(NOT_STRIDED)
    emulate = operands.input.is_cpu and emulating()
    key = (options, variant, emulate, views)
    route: Route | None = routes.get(key)
    if route is None:
        route = _new_route(operands, options, variant, emulate)
        remember(routes, key, route)
    return route


def signature(tensors: Tensors) -> tuple[Any, ...] | None:
    """All that a route takes from the operands, or None if one is not plain strided memory."""
    views: list[Any] = [is_pointwise(tensors) and allows_tf32()]
    try:
        for tensor in tensors:
            if tensor is None:
                views.append(None)
            elif type(tensor) in PLAIN_TENSORS:
                place = UNALLOCATED if tensor.is_neg() else misalignment(tensor)
                views.append((tensor.shape, tensor.stride(), tensor.dtype, tensor.device, place))
            else:
                return None
    except RuntimeError:
        return None
    return tuple(views)


def is_pointwise(tensors: Tensors) -> bool:
    """Whether there is a pointwise stage. A backward pass has only three tensors."""
    return len(tensors) > 3 and tensors[3] is not None


def misalignment(tensor: Tensor) -> int:
    """How far the tensor starts past a whole vector, or UNALLOCATED."""
    pointer = tensor.data_ptr()
    # A view of freed storage has its offset for an address. Asking the storage takes longer.
    if pointer < LARGEST_OFFSET and not tensor.untyped_storage().data_ptr():
        return UNALLOCATED
    return pointer % VECTOR_BYTES


def is_in_memory(tensors: Tensors) -> bool:
    present = (tensor for tensor in tensors if tensor is not None and tensor.numel())
    return not any(tensor.is_neg() or misalignment(tensor) == UNALLOCATED for tensor in present)


def remember(cache: dict[Any, Any], key: Any, value: Any) -> None:
    with _lock:
        if len(cache) >= MAX_ROUTES and key not in cache:
            del cache[next(iter(cache))]
        cache[key] = value


def forget_routes() -> None:
    with _lock:
        routes.clear()
        shortcuts.clear()


def allows_tf32() -> bool:
    """Reads torch.backends.cudnn.conv.fp32_precision, without its layers of Python."""
    return torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32"


def _new_route(operands: Operands, options: Options, variant: str, emulate: bool) -> Route:
    device = operands.input.device
    backend = runtime.backend_for(device, emulate)
    has_tf32 = not isinstance(backend, str) and backend.limits.has_tensor_cores
    problem = describe(operands, options, has_tf32 and allows_tf32())
    if isinstance(backend, str):
        if device.type == "cuda" and variant != "torch":
            _report_unused_gpu(backend, variant)
        return HandOver(backend)
    if not is_in_memory(operands):
        return HandOver(NOT_IN_MEMORY)

    choice = choose(variant, problem, backend.limits)
    if variant == "auto" and problem.input.elements:
        backend.prepare(plans_for_any_batch(problem, backend.limits))
    if choice is None:
        return TwoStages(variant)
    if variant == "auto" and choice.plan is None and _is_capturing(device):
        choice = _without_libraries(problem, backend.limits) or choice
    if choice.plan is None:
        if variant == "auto" and matrix_product.applies(problem):
            return MatrixProduct(f"{choice.reason}; it goes to cuBLASLt")
        return HandOver(choice.reason)
    call = Call(choice.variant, choice.plan.kernel.name, choice.reason, choice.plan)
    output = problem.output.as_called(options.axes)
    _, present = names_of(operands)
    return Launch(call, choice.plan, backend, present, output, problem.dtype, device)


def _is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _without_libraries(problem: Problem, limits: DeviceLimits) -> Choice | None:
    """Our kernel in place of a hand-over, if there is one."""
    try:
        choice = choose("fused", problem, limits)
    except UnsupportedError:
        return None
    if choice is None or choice.plan is None:
        return None
    return choice._replace(reason="cuDNN and cuBLAS cannot start during a capture")


def _report_unused_gpu(reason: str, variant: str) -> None:
    global _has_warned
    if variant != "auto":
        raise UnsupportedError(f"variant {variant!r} cannot run: {reason}")
    if not _has_warned:
        _has_warned = True
        warnings.warn(f"sepconv is using PyTorch's kernels: {reason}", stacklevel=2)
