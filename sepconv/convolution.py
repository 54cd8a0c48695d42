"""The path every call takes: tracing, autocast and autograd around the dispatched route."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from sepconv.activations import ACTIVATIONS, activate
from sepconv.custom_op import call_operator
from sepconv.describe import check_types_and_devices
from sepconv.dispatch import HandOver, Launch, Route, TwoStages, route_for
from sepconv.gradients import depthwise_gradients, pointwise_gradients
from sepconv.reference import convolve_with_pytorch, finish_with_pytorch
from sepconv.request import Operands, Options
from sepconv.settings import emulating
from sepconv.variants import variant_name

_PLAIN_TYPES = (Tensor, torch.nn.Parameter, type(None))


def convolve(operands: Operands, options: Options, variant: str | None) -> Tensor:
    compiling = torch.compiler.is_compiling()
    if compiling:
        # Under torch 2.11's Dynamo, is_exporting() is true for torch.compile as well.
        exporting = torch.compiler._is_exporting_flag
        if exporting or _is_transformed(operands) or _has_no_backend(operands):
            return convolve_with_pytorch(operands, options)
    else:
        variant = variant_name(variant)
        if _is_transformed(operands) or torch._C._len_torch_dispatch_stack():
            reason = "a transform, a tracer or a tensor subclass must see PyTorch's operators"
            return HandOver(reason).run(operands, options)
    if operands[0].dim() == 3:
        return convolve(operands._replace(input=operands[0][None]), options, variant).squeeze(0)

    if torch._C._is_any_autocast_enabled() and _is_autocast(operands[0]):
        operands = _autocast(operands)
        # Autocast leaves the residual alone, so PyTorch adds it in the wider type.
        if operands.residual is not None and operands.residual.dtype != operands.input.dtype:
            return _finish_apart(operands, options, variant)
    if compiling:
        check_types_and_devices(operands)

    route = None if compiling or variant is None else route_for(operands, options, variant)
    if isinstance(route, HandOver) or not _needs_gradient(operands):
        return _forward(route, operands, options, variant)
    if isinstance(route, TwoStages):
        intermediate = convolve(operands.depthwise_stage(), options, variant)
        return convolve(operands.pointwise_stage(intermediate), options, variant)
    if operands.residual is not None or _last_activation(operands, options) is not None:
        return _finish_apart(operands, options, variant)
    tensors: Sequence[Tensor | None] = operands[:5]
    if compiling:  # Dynamo loses a gradient, or gives up, if one tensor fills two operands
        tensors = [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]
    output: Tensor = _Convolution.apply(route, options, variant, *tensors)
    return output


class _Convolution(torch.autograd.Function):
    """Our forward pass without its last activation and residual, and PyTorch's backward pass."""

    @staticmethod
    def forward(
        ctx: Any, route: Launch | None, options: Options, variant: str | None, *tensors: Any
    ) -> Tensor:
        operands = Operands(*tensors)
        input, depthwise, depthwise_bias, pointwise, *_ = tensors
        # Only the intermediate of a fused call needs a bias again.
        ctx.save_for_backward(
            input, depthwise, None if pointwise is None else depthwise_bias, pointwise
        )
        ctx.options, ctx.variant = options, variant
        return _forward(route, operands, options, variant)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        operands, needed = Operands(*ctx.saved_tensors), ctx.needs_input_grad[3:]
        gradients: tuple[Tensor | None, ...]
        if operands.pointwise_weight is None:
            gradients = (*depthwise_gradients(grad, operands, ctx.options, needed[:3]), None, None)
        elif operands.depthwise_weight is None:
            grad_input, *pointwise = pointwise_gradients(grad, operands, (needed[0], *needed[3:]))
            gradients = (grad_input, None, None, *pointwise)
        else:
            gradients = _fused_gradients(grad, operands, ctx.options, ctx.variant, needed)
        return None, None, None, *gradients


def _fused_gradients(
    grad: Tensor, operands: Operands, options: Options, variant: str | None, needed: Sequence[bool]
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
    return *depthwise_gradients(grad_sums, operands, options, needed[:3]), *pointwise


def _forward(
    route: Route | None, operands: Operands, options: Options, variant: str | None
) -> Tensor:
    """Under torch.compile there is no route yet: the operator finds one when it runs."""
    if route is None:
        return call_operator(operands, options, variant)
    return route.run(operands, options)


def _finish_apart(operands: Operands, options: Options, variant: str | None) -> Tensor:
    """Leaves the residual and the last activation to PyTorch, whose backward needs their input."""
    last = "depthwise_activation" if operands.pointwise_weight is None else "pointwise_activation"
    sums = convolve(operands._replace(residual=None), options._replace(**{last: None}), variant)  # type: ignore[arg-type]
    residual = None if operands.residual is None else operands.residual.expand_as(sums)
    return finish_with_pytorch(sums, residual, _last_activation(operands, options))


def _last_activation(operands: Operands, options: Options) -> str | None:
    if operands.pointwise_weight is None:
        return options.depthwise_activation
    return options.pointwise_activation


def _is_transformed(operands: Operands) -> bool:
    for tensor in operands:
        if type(tensor) not in _PLAIN_TYPES:
            return True
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.jit.is_tracing()
    )


def _has_no_backend(operands: Operands) -> bool:
    return not (operands.input.is_cuda or (operands.input.is_cpu and emulating()))


def _needs_gradient(operands: Operands) -> bool:
    if torch.is_grad_enabled():
        for tensor in operands:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def _is_autocast(input: Tensor) -> bool:
    return not input.is_meta and torch.is_autocast_enabled(input.device.type)


def _autocast(operands: Operands) -> Operands:
    dtype = torch.get_autocast_dtype(operands.input.device.type)

    def cast(tensor: Any) -> Any:
        eligible = tensor is not None and tensor.is_floating_point()
        return tensor.to(dtype) if eligible and tensor.dtype != torch.float64 else tensor

    return Operands(*[cast(tensor) for tensor in operands[:5]], operands.residual)  # type: ignore[call-arg]
