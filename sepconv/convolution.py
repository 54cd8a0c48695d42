"""The path every call takes: tracing, autocast and autograd around the dispatched route."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _dispatch_tls_is_dispatch_key_included,
    _get_tracing_state,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad

from sepconv.activations import ACTIVATIONS, activate
from sepconv.backward import route as backward_route
from sepconv.backward.pytorch import Gradients, pointwise_gradients
from sepconv.custom_op import call_backward_operator, call_operator
from sepconv.describe import check_types_and_devices
from sepconv.dispatch import HandOver, Route, Tensors, TwoStages, route_for
from sepconv.reference import convolve_with_pytorch, finish_with_pytorch
from sepconv.request import PLAIN_TENSORS, Operands, Options
from sepconv.settings import emulating
from sepconv.variants import variant_name

_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
TRANSFORMED = "a transform, a tracer or a tensor subclass must see PyTorch's operators"
DIFFERENTIATED_AGAIN = "the gradients will be differentiated again"


def convolve(operands: Operands, options: Options, variant: str | None) -> Tensor:
    compiling = torch.compiler.is_compiling()
    if compiling:
        # Under torch 2.11's Dynamo, is_exporting() is true for torch.compile as well.
        exporting = torch.compiler._is_exporting_flag
        if exporting or _is_transformed(operands) or _has_no_backend(operands):
            return convolve_with_pytorch(operands, options)
    else:
        variant = variant_name(variant)
        if _is_transformed(operands) or is_in_dispatch_mode():
            return HandOver(TRANSFORMED).run(operands, options)
    if options.is_unbatched(operands.input):
        return convolve(operands._replace(input=operands[0][None]), options, variant).squeeze(0)

    if torch._C._is_any_autocast_enabled() and _autocast_type(operands.input) is not None:
        operands = Operands(*autocast(operands))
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
    input, depthwise, depthwise_bias, pointwise, _, residual = tensors
    if residual is not None or _last_activation(tensors, options) is not None:
        return _finish_apart(Operands(*tensors), options, variant)
    if route is not None:
        if pointwise is None:  # autograd spends time on every argument, even on None
            return _apply_eagerly(route, options, variant, input, depthwise, depthwise_bias)
        return _apply_eagerly(route, options, variant, *tensors[:5])
    # Dynamo loses a gradient, or gives up, if one tensor fills two operands.
    views = [None if tensor is None else tensor.view_as(tensor) for tensor in tensors[:5]]
    output: Tensor = _Convolution.apply(route, options, variant, *views)
    return output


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
        pointwise: Tensor | None = None,
        pointwise_bias: Tensor | None = None,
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
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad[3:]
        input, depthwise, _, pointwise = saved
        gradients: tuple[Tensor | None, ...]
        if pointwise is None:
            stage = _depthwise_gradients(grad, input, depthwise, ctx.options, ctx.variant, needed)
            gradients = (*stage, None, None)
        elif depthwise is None:
            stage = pointwise_gradients(grad, Operands(*saved), (needed[0], *needed[3:]))
            gradients = (stage[0], None, None, *stage[1:])
        else:
            gradients = _fused_gradients(grad, Operands(*saved), ctx.options, ctx.variant, needed)
        return None, None, None, *gradients[: len(needed)]


# Function.apply is Python that only serves torch.func, whose calls never come this far.
_apply_eagerly: Callable[..., Tensor] = super(torch.autograd.Function, _Convolution).apply


def _depthwise_gradients(
    grad: Tensor,
    input: Tensor,
    weight: Any,
    options: Options,
    variant: str | None,
    needed: tuple[bool, ...],
) -> Gradients:
    arguments = grad, input, weight, options, needed[:3]
    if torch.compiler.is_compiling():
        return call_backward_operator(*arguments, variant)
    if torch.is_grad_enabled():
        return backward_route.HandOver(DIFFERENTIATED_AGAIN).run(*arguments)
    if is_transforming() or is_in_dispatch_mode():
        return backward_route.HandOver(TRANSFORMED).run(*arguments)
    return backward_route.depthwise_gradients(*arguments, variant or variant_name(None))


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
    depthwise = _depthwise_gradients(grad_sums, *operands[:2], options, variant, needed)
    return *depthwise, *pointwise


def _finish_apart(operands: Operands, options: Options, variant: str | None) -> Tensor:
    """Leaves the residual and the last activation to PyTorch, whose backward needs their input."""
    last = "depthwise_activation" if operands.pointwise_weight is None else "pointwise_activation"
    sums = convolve(operands._replace(residual=None), options._replace(**{last: None}), variant)  # type: ignore[arg-type]
    residual = None if operands.residual is None else operands.residual.expand_as(sums)
    return finish_with_pytorch(sums, residual, _last_activation(operands, options))


def _last_activation(tensors: Tensors, options: Options) -> str | None:
    return options.depthwise_activation if tensors[3] is None else options.pointwise_activation


def _is_transformed(operands: Operands) -> bool:
    for tensor in operands:
        if tensor is not None and type(tensor) not in PLAIN_TENSORS:
            return True
    return is_transforming()


def is_transforming() -> bool:
    return (
        _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _get_tracing_state() is not None
    )


def is_in_dispatch_mode() -> bool:
    """Tracers that work before dispatch keep their modes on a stack of their own."""
    return _len_torch_dispatch_stack() > 0 or _dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)


def _has_no_backend(operands: Operands) -> bool:
    return not (operands.input.is_cuda or (operands.input.is_cpu and emulating()))


def requires_grad(tensors: Tensors) -> bool:
    for tensor in tensors:  # noqa: SIM110 (a generator takes twice as long)
        if tensor is not None and tensor.requires_grad:
            return True
    return False


def _autocast_type(input: Tensor) -> torch.dtype | None:
    """None if autocast is off for the input's device."""
    device = "cuda" if input.is_cuda else input.device.type  # the second is ten times slower
    is_on = not input.is_meta and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else None


def autocast(tensors: Tensors) -> tuple[Any, ...]:
    """Casts what autocast would."""
    dtype = _autocast_type(tensors[0])
    if dtype is None:
        return tuple(tensors)
    cast = list(tensors)
    for place, tensor in enumerate(tensors[:5]):
        if type(tensor) in PLAIN_TENSORS and tensor.dtype not in (dtype, torch.float64):
            cast[place] = tensor.to(dtype) if tensor.is_floating_point() else tensor
    return tuple(cast)
