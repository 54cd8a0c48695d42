"""From the tensors of a depthwise layer's backward pass to a cached route that runs it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sepconv import runtime
from sepconv.allocation import Allocator, allocator
from sepconv.backward import pytorch
from sepconv.backward.choice import Step, backward_of, builds_of, steps_of
from sepconv.backward.pytorch import Gradients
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
from sepconv.layout import without_height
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
from sepconv.variants import VARIANTS


@dataclass
class HandOver:
    reason: str

    def run(
        self, grad: Tensor, input: Tensor, weight: Tensor, options: Options, wanted: Sequence[bool]
    ) -> Gradients:
        gradients = pytorch.depthwise_gradients(grad, input, weight, options, wanted)
        note(Call("torch", None, self.reason))
        return gradients


@dataclass
class _Launch:
    call: Call
    start: runtime.Launcher
    results: list[tuple[int, Allocator]]  # by their place among the pointers
    is_flipped: bool
    ends_sums: bool  # the partial sums can go before anything else is allocated


@dataclass
class Launches:
    launches: list[_Launch]
    allocate_copy: Allocator | None  # for an output gradient in another layout than the input

    def run(
        self, grad: Tensor, input: Tensor, weight: Tensor, options: Options, wanted: Sequence[bool]
    ) -> Gradients:
        if self.allocate_copy:
            grad = self.allocate_copy(input).copy_(grad)
        tensors: list[Any] = [input, weight, None, None, None, None]
        for launch in self.launches:
            for place, allocate in launch.results:
                tensors[place] = allocate(input)
            if launch.is_flipped:
                launch.start((grad, weight, None, None, None, None), tensors[INPUT_GRADIENT])
            else:
                launch.start(tensors, grad)
            if launch.ends_sums:
                tensors[PARTIAL_SUMS] = None
            note(launch.call)
        return tensors[INPUT_GRADIENT], tensors[WEIGHT_GRADIENT], tensors[BIAS_GRADIENT]


def depthwise_gradients(
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    options: Options,
    wanted: tuple[bool, ...],
    variant: str,
) -> Gradients:
    """The (input, weight, bias) gradients that are wanted. Autograd does not see our kernels."""
    views = signature((input, weight, grad, None))
    if views is None:
        return HandOver(NOT_STRIDED).run(grad, input, weight, options, wanted)
    emulate = input.is_cpu and emulating()
    key = (wanted, options, variant, emulate, views)
    route = routes.get(key)
    if route is None:
        route = _new_route(
            grad, Operands(input, weight), options, Wanted(*wanted), variant, emulate
        )
        remember(routes, key, route)
    return route.run(grad, input, weight, options, wanted)


def _new_route(
    grad: Tensor, operands: Operands, options: Options, wanted: Wanted, variant: str, emulate: bool
) -> Launches | HandOver:
    backend = runtime.backend_for(grad.device, emulate)
    if isinstance(backend, str):
        return HandOver(backend)
    if not is_in_memory((grad, *operands)):
        return HandOver(NOT_IN_MEMORY)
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
        return HandOver(reason)

    backward = backward_of(problem, gradient, wanted)
    steps = steps_of(variant, backward, backend.limits)
    for step in steps:
        if excess := step.plan.exceeded_limit(backend.limits):
            if variant == "auto":
                return HandOver(f"{step.plan.kernel.name} cannot run this call: {excess}")
            raise UnsupportedError(f"variant {variant!r} cannot run this backward pass: {excess}")
    backend.prepare(builds_of(variant, steps, backend.limits))

    def allocating(view: View, dtype: torch.dtype = problem.dtype) -> Allocator:
        if options.axes == 1 and len(view.shape) == 4:
            view = View(without_height(view.shape), without_height(view.strides))
        return allocator(view, dtype, grad.device)

    def launch(step: Step) -> _Launch:
        results = [
            (place, allocating(view, torch.float32 if place == PARTIAL_SUMS else problem.dtype))
            for place, view in _results(backward, step).items()
        ]
        call = Call(step.variant, step.plan.kernel.name, step.reason, step.plan)
        is_flipped, ends_sums = step.flipped is not None, WEIGHT_GRADIENT in step.plan.written
        return _Launch(call, backend.load(step.plan), results, is_flipped, ends_sums)

    copy = backward.forward.output
    return Launches(list(map(launch, steps)), None if copy is gradient else allocating(copy))


def _reason_to_hand_over(
    problem: Problem, wanted: Wanted, variant: str, backend: runtime.Backend
) -> str | None:
    if variant == "torch":
        return "requested"
    if problem.input.elements == 0:
        return "the input is empty, so there is nothing to launch"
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
