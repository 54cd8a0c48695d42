"""The operators that stand for a call and its backward pass under torch.compile."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sepconv.backward import route as backward_route
from sepconv.backward.pytorch import Gradients
from sepconv.codegen import Code, Names, listed
from sepconv.dispatch import Launch, Route, Tensors, route_for
from sepconv.layout import dense_strides, suggests_channels_last, with_height, without_height
from sepconv.padding import has_sides
from sepconv.problem import View
from sepconv.reference import convolve_with_pytorch
from sepconv.request import Operands, Options
from sepconv.tiling.gradients.problem import is_pixel_major
from sepconv.variants import variant_name

# A list of padding holds one number for each axis, or two: before and after.
_GEOMETRY = "int[] stride, int[] padding, str? padding_rule, int[] dilation"

_library = torch.library.Library("sepconv", "DEF")
_CALL = (
    "(Tensor input, Tensor? depthwise_weight, Tensor? depthwise_bias, "
    f"Tensor? pointwise_weight, Tensor? pointwise_bias, Tensor? residual, {_GEOMETRY}, "
    "str? depthwise_activation, str? pointwise_activation, str? variant) -> Tensor"
)
# Inductor may run a model in another layout than it was traced in. Insisting on the traced one
# would cost a transposition on each side of every call.
_library.define(f"convolve{_CALL}", tags=(torch.Tag.flexible_layout,))
# For the graphs of fuse(), which has chosen the layouts
_library.define(f"convolve_as_laid_out{_CALL}", tags=(torch.Tag.needs_exact_strides,))
# It returns those of the input, weight and bias gradients that are wanted.
_library.define(
    f"depthwise_backward(Tensor grad, Tensor input, Tensor weight, {_GEOMETRY}, "
    "bool[] wanted, str? variant) -> Tensor[]",
    tags=(torch.Tag.flexible_layout,),
)


def call_operator(tensors: Tensors, options: Options, variant: str | None) -> Tensor:
    output: Tensor = torch.ops.sepconv.convolve(*tensors, *pack_options(options), variant)
    return output


def call_backward_operator(
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    options: Options,
    wanted: Sequence[bool],
    variant: str | None,
) -> Gradients:
    geometry = pack_options(options)[:4]
    found = torch.ops.sepconv.depthwise_backward(grad, input, weight, *geometry, wanted, variant)
    first, second, third = [found[sum(wanted[:i])] if wanted[i] else None for i in range(3)]
    return first, second, third


def pack_options(options: Options) -> tuple[Any, ...]:
    stride, padding, *rest = options
    sides: Any = padding
    rule = None
    if isinstance(padding, str):
        sides, rule = (), padding
    elif has_sides(padding):
        sides = [side for axis in sides for side in axis]
    return stride, sides, rule, *rest


def unpack_options(
    stride: Any, sides: Any, rule: str | None, dilation: Any, *activations: Any
) -> Options:
    if len(sides) > len(stride):
        sides = zip(sides[::2], sides[1::2], strict=True)
    padding = tuple(sides) if rule is None else rule
    return Options(tuple(stride), padding, tuple(dilation), *activations)


def _promised_strides(tensors: Tensors, shape: Sequence[int]) -> tuple[int, ...]:
    if len(shape) == 3:  # F.conv1d's layout follows its weight alone
        weight = tensors[1]
        channels_last = suggests_channels_last(*with_height(weight.shape, weight.stride()))
        return without_height(dense_strides((shape[0], shape[1], 1, shape[2]), channels_last))
    for decider in (tensors[0], tensors[1], tensors[3]):  # the input and the weights
        if decider is not None and suggests_channels_last(decider.shape, decider.stride()):
            return dense_strides(shape, channels_last=True)
    return dense_strides(shape, channels_last=False)


def _promised_input_gradient(input: Tensor) -> tuple[int, ...]:
    shape, strides = tuple(input.shape), input.stride()
    view = View(*with_height(shape, strides)) if len(shape) == 3 else View(shape, strides)
    dense = dense_strides(view.shape, is_pixel_major(view))
    return without_height(dense) if len(shape) == 3 else dense


def _with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """PyTorch chooses its own layout when a call is handed over."""
    if tensor.stride() == strides:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _route(tensors: Tensors, others: Sequence[Any]) -> tuple[Route, Options]:
    options = unpack_options(*others[:-1])
    return route_for(Operands(*tensors), options, variant_name(others[-1])), options


def _in_promised_layout(output: Tensor, tensors: Tensors) -> Tensor:
    return _with_strides(output, _promised_strides(tensors, output.shape))


def _run(*arguments: Any) -> Tensor:
    tensors = arguments[:6]
    route, options = _route(tensors, arguments[6:])
    return _in_promised_layout(route.run(tensors, options), tensors)


def write_forward(code: Code, names: Names, tensors: Tensors, others: Sequence[Any]) -> str:
    """What `_run` comes to for such arguments."""
    route, options = _route(tensors, others)
    output = route.write(code, names, options)
    if type(route) is Launch and route.output.strides == _promised_strides(
        tensors, route.output.shape
    ):
        return output
    return code.let(f"$lay_out({output}, ({listed(names)}))", lay_out=_in_promised_layout)


def _predict(*arguments: Any) -> Tensor:
    operands = Operands(*arguments[:6])
    shape = convolve_with_pytorch(operands, unpack_options(*arguments[6:12])).shape
    return operands.input.new_empty_strided(shape, _promised_strides(operands, shape))


def _backward_route(tensors: Tensors, others: Sequence[Any]) -> backward_route.Route:
    *geometry, wanted, variant = others
    grad, input, weight = tensors
    options = unpack_options(*geometry)
    return backward_route.route_for(
        grad, input, weight, options, tuple(wanted), variant_name(variant)
    )


def _wanted(gradients: Gradients, input_strides: tuple[int, ...]) -> list[Tensor]:
    grad_input, *others = gradients
    if grad_input is not None:
        grad_input = _with_strides(grad_input, input_strides)
    return [it for it in (grad_input, *others) if it is not None]


def _run_backward(*arguments: Any) -> list[Tensor]:
    tensors = arguments[:3]
    gradients = _backward_route(tensors, arguments[3:]).run(*tensors)
    return _wanted(gradients, _promised_input_gradient(tensors[1]))


def write_backward(code: Code, names: Names, tensors: Tensors, others: Sequence[Any]) -> str:
    """What `_run_backward` comes to for such arguments."""
    gradients = _backward_route(tensors, others).write(code, names)
    strides = _promised_input_gradient(tensors[1])
    return code.let(f"$wanted(({listed(gradients)}), $strides)", wanted=_wanted, strides=strides)


def _predict_backward(grad: Tensor, input: Tensor, weight: Tensor, *arguments: Any) -> list[Tensor]:
    grad_input = input.new_empty_strided(input.shape, _promised_input_gradient(input))
    gradients = grad_input, torch.empty_like(weight), weight.new_empty(weight.shape[0])
    return list(itertools.compress(gradients, arguments[-2]))


for _name, _real, _fake in (
    ("convolve", _run, _predict),
    ("convolve_as_laid_out", _run, _predict),
    ("depthwise_backward", _run_backward, _predict_backward),
):
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sepconv::{_name}", _fake, lib=_library)
