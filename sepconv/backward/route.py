"""From the tensors of a depthwise layer's backward pass to a cached route that runs it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from sepconv import runtime
from sepconv.allocation import write_allocation
from sepconv.backward import pytorch
from sepconv.backward.choice import Step, backward_of, builds_of, steps_of
from sepconv.backward.pytorch import Gradients
from sepconv.codegen import Code, Names, listed
from sepconv.describe import describe, view_of
from sepconv.dispatch import (
    NOT_IN_MEMORY,
    NOT_STRIDED,
    is_in_memory,
    remember,
    routes,
    signature,
)
from sepconv.errors import UnsupportedError
from sepconv.problem import Problem, View
from sepconv.recording import Call, note
from sepconv.request import Operands, Options
from sepconv.settings import emulating
from sepconv.tiling.gradients.problem import (
    BIAS_GRADIENT,
    INPUT_GRADIENT,
    PARTIAL_SUMS,
    WEIGHT_GRADIENT,
    Backward,
    Wanted,
)
from sepconv.variants import EMPTY_INPUT, VARIANTS


@dataclass
class HandOver:
    reason: str
    options: Options
    wanted: Sequence[bool]

    def run(self, grad: Tensor, input: Tensor, weight: Tensor) -> Gradients:
        gradients = pytorch.depthwise_gradients(grad, input, weight, self.options, self.wanted)
        note(Call("torch", None, self.reason))
        return gradients

    def write(self, code: Code, names: Names) -> Names:
        return [f"*{code.let(f'$run({listed(names)})', run=self.run)}"]


@dataclass
class _Launch:
    call: Call
    launcher: runtime.Launcher
    results: dict[int, View]  # by their place among the pointers
    is_flipped: bool


@dataclass
class Launches:
    launches: list[_Launch]
    copy: View | None  # for an output gradient in another layout than the input
    dtype: torch.dtype
    device: torch.device

    def write(self, code: Code, names: Names) -> Names:
        grad, input, weight = map(str, names)
        if self.copy:
            copy = write_allocation(code, self.copy, self.dtype, self.device, input)
            grad = code.let(f"{copy}.copy_({grad})")
        tensors: list[str | None] = [input, weight, None, None, None, None]
        for launch in self.launches:
            for place, view in launch.results.items():
                dtype = torch.float32 if place == PARTIAL_SUMS else self.dtype
                tensors[place] = write_allocation(code, view, dtype, self.device, input)
            if launch.is_flipped:
                flipped = (grad, weight, None, None, None, None)
                code.launch(launch.launcher, flipped, str(tensors[INPUT_GRADIENT]))
            else:
                code.launch(launch.launcher, tensors, grad)
            code.add("$note($call)", note=note, call=launch.call)
            # The partial sums can go before anything else is allocated.
            if WEIGHT_GRADIENT in launch.results and tensors[PARTIAL_SUMS]:
                code.add(f"del {tensors[PARTIAL_SUMS]}")
                tensors[PARTIAL_SUMS] = None
        return tensors[INPUT_GRADIENT], tensors[WEIGHT_GRADIENT], tensors[BIAS_GRADIENT]

    @cached_property
    def run(self) -> Callable[[Tensor, Tensor, Tensor], Gradients]:
        names = ("grad", "input", "weight")
        code = Code(*names)
        return code.returning(listed(self.write(code, names)))


Route = Launches | HandOver


def route_for(
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    options: Options,
    wanted: tuple[bool, ...],
    variant: str,
) -> Route:
    """To the (input, weight, bias) gradients that are wanted. Autograd does not see our kernels."""
    views = signature((input, weight, grad))
    if views is None:
        return HandOver(NOT_STRIDED, options, wanted)
    emulate = input.is_cpu and emulating()
    key = (wanted, options, variant, emulate, views)
    route: Route | None = routes.get(key)
    if route is None:
        found = _launches(grad, Operands(input, weight), options, Wanted(*wanted), variant, emulate)
        route = HandOver(found, options, wanted) if isinstance(found, str) else found
        remember(routes, key, route)
    return route


def _launches(
    grad: Tensor, operands: Operands, options: Options, wanted: Wanted, variant: str, emulate: bool
) -> Launches | str:
    """A string is the reason for a hand-over."""
    backend = runtime.backend_for(grad.device, emulate)
    if isinstance(backend, str):
        return backend
    if not is_in_memory((grad, *operands)):
        return NOT_IN_MEMORY
    problem = describe(operands, options, tf32=False)
    gradient = view_of(grad)
    if (gradient.shape, grad.dtype, grad.device) != (
        problem.output.shape,
        problem.dtype,
        operands.input.device,
    ):
        raise RuntimeError(
            f"the output's gradient is {grad.dtype} {tuple(grad.shape)} on {grad.device}, which "
            "does not match the saved input and weight; were they replaced after the forward pass?"
        )
    if reason := _reason_to_hand_over(problem, wanted, variant, backend):
        return reason

    backward = backward_of(problem, gradient, wanted)
    steps = steps_of(variant, backward, backend.limits)
    for step in steps:
        if excess := step.plan.exceeded_limit(backend.limits):
            if variant == "auto":
                return f"{step.plan.kernel.name} cannot run this call: {excess}"
            raise UnsupportedError(f"variant {variant!r} cannot run this backward pass: {excess}")
    backend.prepare(builds_of(variant, backward, steps, backend.limits))

    def launch(step: Step) -> _Launch:
        views = _results(backward, step).items()
        results = {place: view.as_called(options.axes) for place, view in views}
        call = Call(step.variant, step.plan.kernel.name, step.reason, step.plan)
        return _Launch(call, backend.load(step.plan), results, step.flipped is not None)

    dense = backward.forward.output
    copy = None if dense is gradient else dense.as_called(options.axes)
    return Launches(list(map(launch, steps)), copy, problem.dtype, grad.device)


def _reason_to_hand_over(
    problem: Problem, wanted: Wanted, variant: str, backend: runtime.Backend
) -> str | None:
    if variant == "torch":
        return "requested"
    if problem.input.elements == 0:
        return EMPTY_INPUT
    if variant != "auto":
        return None
    if wanted.bias and not (wanted.weight or wanted.input):
        return "a bias gradient alone is a plain sum"
    return VARIANTS["register"].refusal(problem, backend.limits)


def _results(backward: Backward, step: Step) -> dict[int, View]:
    views = {
        BIAS_GRADIENT: View((backward.forward.output.shape[1],), (1,)),
        WEIGHT_GRADIENT: backward.weight_gradient,
        PARTIAL_SUMS: View((step.splits * backward.filter_sums,), (1,)),
        INPUT_GRADIENT: backward.input_gradient,
    }
    return {
        place: views[place] for place in ((INPUT_GRADIENT,) if step.flipped else step.plan.written)
    }
