"""A depthwise stage's gradients, as autograd asks for them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C import is_grad_enabled
from torch.compiler import is_dynamo_compiling

from sepconv.backward.pytorch import Gradients
from sepconv.backward.route import HandOver, route_for
from sepconv.codegen import Code, Names, listed
from sepconv.custom_op import call_backward_operator
from sepconv.dispatch import Launch, Tensors, shortcuts
from sepconv.guard import learn
from sepconv.interception import TRANSFORMED, inlined_or_eager, is_intercepted
from sepconv.request import Options
from sepconv.variants import variant_name

DIFFERENTIATED_AGAIN = "the gradients will be differentiated again"


def depthwise_gradients(
    grad: Tensor,
    input: Tensor,
    weight: Any,
    options: Options,
    needed: tuple[bool, ...],
    variant: str | None,
) -> Gradients:
    tensors = grad, input, weight
    if torch.compiler.is_compiling():
        return call_backward_operator(*tensors, options, needed, variant)
    if is_grad_enabled():
        return HandOver(DIFFERENTIATED_AGAIN, options, needed).run(*tensors)
    if is_intercepted():
        return HandOver(TRANSFORMED, options, needed).run(*tensors)
    return route_for(*tensors, options, needed, variant or variant_name(None)).run(*tensors)


def write_differentiated(
    code: Code, names: Names, route: Launch, options: Options, variant: str
) -> None:
    """Returns from the code with a plain depthwise launch's output, if gradients are on."""
    code.add(
        f"if $enabled(): return $apply({listed(names[:3])} $launch)",
        enabled=is_grad_enabled,
        apply=eager_apply(_RepeatedLaunch),
        launch=_Forward(route.run, options, variant),
    )


@dataclass(eq=False, slots=True)
class _Forward:
    """What a shortcut launches. It is also the key of its backward pass's shortcuts."""

    run: Callable[[Tensors, Options], Tensor]
    options: Options
    variant: str


class _RepeatedLaunch(torch.autograd.Function):
    """Nearly every call of a converted model in training, so it does as little as it can."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, launch: _Forward
    ) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.launch = launch
        return launch.run((input, weight, bias, None, None, None), launch.options)

    @staticmethod
    @inlined_or_eager
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        launch, needed = ctx.launch, ctx.needs_input_grad
        input, weight = ctx.saved_tensors
        if not (is_dynamo_compiling() or is_grad_enabled()):
            for shortcut in shortcuts.get(launch, ()):
                gradients: tuple[Tensor | None, ...] | None = shortcut(grad, input, weight, needed)
                if gradients is not None:
                    return gradients
            if not is_intercepted():
                _learn_backward(launch, (grad, input, weight), needed)
        arguments = launch.options, needed[:3], launch.variant
        return *depthwise_gradients(grad, input, weight, *arguments), None


def _learn_backward(
    launch: _Forward, tensors: tuple[Tensor, Tensor, Tensor], needed: tuple[bool, ...]
) -> None:
    route = route_for(*tensors, launch.options, needed[:3], launch.variant)
    learn(launch, tensors, lambda code, names: listed([*route.write(code, names), None]), (needed,))


def eager_apply(function: Any) -> Callable[..., Tensor]:
    """Function.apply is Python that only serves torch.func, whose calls never come this far."""
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]
