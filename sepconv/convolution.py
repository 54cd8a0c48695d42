"""The path every call takes: tracing, autocast and autograd around the dispatched route."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from sepconv.activations import ACTIVATIONS, activate
from sepconv.autocast import autocast_type, cast
from sepconv.backward.pytorch import pointwise_gradients
from sepconv.codegen import Code, Names, listed
from sepconv.custom_op import call_operator
from sepconv.depthwise_autograd import depthwise_gradients, eager_apply, write_differentiated
from sepconv.describe import check_types_and_devices
from sepconv.dispatch import HandOver, Launch, Route, Tensors, TwoStages, route_for
from sepconv.interception import (
    TRANSFORMED,
    inlined_or_eager,
    is_exporting,
    is_intercepted,
    is_transformed,
)
from sepconv.reference import convolve_with_pytorch, finish_with_pytorch
from sepconv.request import Operands, Options
from sepconv.settings import emulating
from sepconv.variants import variant_name


def convolve(operands: Operands, options: Options, variant: str | None) -> Tensor:
    compiling = torch.compiler.is_compiling()
    if compiling:
        if is_exporting() or is_transformed(operands) or _has_no_backend(operands):
            return convolve_with_pytorch(operands, options)
    else:
        variant = variant_name(variant)
        if is_intercepted(operands):
            return HandOver(TRANSFORMED).run(operands, options)
    if options.is_unbatched(operands.input):
        return convolve(operands._replace(input=operands[0][None]), options, variant).squeeze(0)

    if (dtype := autocast_type(operands.input)) is not None:
        operands = cast(operands, dtype)
        # Autocast leaves the residual alone, so PyTorch adds it in the wider type.
        if operands.residual is not None and operands.residual.dtype != operands.input.dtype:
            return _finish_apart(operands, options, variant)
    if compiling or variant is None:
        check_types_and_devices(operands)
        return follow(None, operands, options, variant)
    return follow(route_for(operands, options, variant), operands, options, variant)


def follow(route: Route | None, tensors: Tensors, options: Options, variant: str | None) -> Tensor:
    """Runs a route so that autograd sees it.

    Under torch.compile there is no route yet: the operator finds one when it runs.
    """
    if not (torch.is_grad_enabled() and requires_grad(tensors)) or type(route) is HandOver:
        if route is None:
            return call_operator(tensors, options, variant)
        return route.run(tensors, options)
    if type(route) is TwoStages:
        operands = Operands(*tensors)
        intermediate = convolve(operands.depthwise_stage(), options, variant)
        return convolve(operands.pointwise_stage(intermediate), options, variant)
    if tensors[5] is not None or _last_activation(tensors, options) is not None:
        return _finish_apart(Operands(*tensors), options, variant)
    if route is not None:
        return _apply_eagerly(route, options, variant, *tensors[:5])
    # Dynamo loses a gradient, or gives up, if one tensor fills two operands.
    views = [None if tensor is None else tensor.view_as(tensor) for tensor in tensors[:5]]
    output: Tensor = _Convolution.apply(route, options, variant, *views)
    return output


def write_followed(
    code: Code, names: Names, tensors: Tensors, route: Route, options: Options, variant: str
) -> str:
    """What `follow` comes to for such tensors."""
    if requires_grad(tensors):
        if type(route) is Launch and tensors[3] is None and options.depthwise_activation is None:
            write_differentiated(code, names, route, options, variant)
        else:
            code.add(
                f"if $enabled(): return $follow(({listed(names)}))",
                enabled=torch.is_grad_enabled,
                follow=partial(follow, route, options=options, variant=variant),
            )
    return route.write(code, names, options)


class _Convolution(torch.autograd.Function):
    """A call without its last activation and residual."""

    @staticmethod
    def forward(
        ctx: Any,
        route: Route | None,
        options: Options,
        variant: str | None,
        input: Tensor,
        depthwise: Tensor | None,
        depthwise_bias: Tensor | None,
        pointwise: Tensor | None,
        pointwise_bias: Tensor | None,
    ) -> Tensor:
        tensors = (input, depthwise, depthwise_bias, pointwise, pointwise_bias, None)
        # Only the intermediate of a fused call needs a bias again.
        ctx.save_for_backward(
            input, depthwise, None if pointwise is None else depthwise_bias, pointwise
        )
        ctx.options, ctx.variant = options, variant
        if route is None:
            return call_operator(tensors, options, variant)
        return route.run(tensors, options)

    @staticmethod
    @inlined_or_eager
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad[3:]
        input, depthwise, _, pointwise = saved
        gradients: tuple[Tensor | None, ...]
        if pointwise is None:
            stage = depthwise_gradients(
                grad, input, depthwise, ctx.options, needed[:3], ctx.variant
            )
            gradients = (*stage, None, None)
        elif depthwise is None:
            stage = pointwise_gradients(grad, Operands(*saved), (needed[0], *needed[3:]))
            gradients = (stage[0], None, None, *stage[1:])
        else:
            gradients = _fused_gradients(grad, Operands(*saved), ctx.options, ctx.variant, needed)
        return None, None, None, *gradients


_apply_eagerly = eager_apply(_Convolution)


def _fused_gradients(
    grad: Tensor,
    operands: Operands,
    options: Options,
    variant: str | None,
    needed: tuple[bool, ...],
) -> tuple[Tensor | None, ...]:
    """A fused call stored no intermediate, so it is computed again."""
    activation = options.depthwise_activation
    with torch.autocast(grad.device.type, enabled=False):
        plain = options._replace(depthwise_activation=None)
        sums = convolve(operands.depthwise_stage(), plain, variant)
    stage = operands.pointwise_stage(activate(sums, activation))
    grad_sums, *pointwise = pointwise_gradients(grad, stage, (any(needed[:3]), *needed[3:]))
    if grad_sums is None:
        return None, None, None, *pointwise
    if activation is not None:
        grad_sums = ACTIVATIONS[activation].backward(grad_sums, sums)
    depthwise = depthwise_gradients(grad_sums, *operands[:2], options, needed[:3], variant)
    return *depthwise, *pointwise


def _finish_apart(operands: Operands, options: Options, variant: str | None) -> Tensor:
    """Leaves the residual and the last activation to PyTorch, whose backward needs their input."""
    last = "depthwise_activation" if operands.pointwise_weight is None else "pointwise_activation"
    sums = convolve(operands._replace(residual=None), options._replace(**{last: None}), variant)  # type: ignore[arg-type]
    residual = None if operands.residual is None else operands.residual.expand_as(sums)
    return finish_with_pytorch(sums, residual, _last_activation(operands, options))


def _last_activation(tensors: Tensors, options: Options) -> str | None:
    return options.depthwise_activation if tensors[3] is None else options.pointwise_activation


def _has_no_backend(operands: Operands) -> bool:
    return not (operands.input.is_cuda or (operands.input.is_cpu and emulating()))


def requires_grad(tensors: Tensors) -> bool:
    for tensor in tensors:  # noqa: SIM110 (a generator takes twice as long)
        if tensor is not None and tensor.requires_grad:
            return True
    return False
