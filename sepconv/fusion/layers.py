"""The layers with which a chain can start."""

from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch.fx import Node

from sepconv.classify import operator_of
from sepconv.fusion import choices
from sepconv.fusion.nodes import (
    arguments,
    example,
    is_image,
    is_reshaped_in_place,
    is_static,
    is_tensor,
    operation,
    shape,
    strides,
)
from sepconv.fusion.own_calls import is_own_call, read_own_call
from sepconv.layout import suggests_channels_last
from sepconv.padding import padding_of
from sepconv.request import Options, Sides, per_axis

Kind = Literal["depthwise", "pointwise", "dense", "linear"]
Step = tuple[Any, ...]  # the name of a function in folding.STEPS, and its arguments

_CONVOLUTION_AXES = {"conv1d": 1, "conv2d": 2}


@dataclass
class Layer:
    """A product with weights, and what it has absorbed."""

    kind: Kind
    weight: Node
    bias: Node | None
    stride: tuple[int, ...] = (1, 1)
    sides: Sides = ((0, 0), (0, 0))
    dilation: tuple[int, ...] = (1, 1)
    groups: int = 1
    steps: list[Step] = field(default_factory=list)
    residual: Node | None = None
    residual_axis: int = 1  # of its channels
    activation: str | None = None
    variant: str | None = None

    @property
    def is_finished(self) -> bool:
        """Whether our depthwise kernel adds this dense layer's bias, with the activation."""
        return self.kind == "dense" and self.activation is not None


def read_layers(node: Node) -> tuple[Node, list[Layer]] | None:
    """The node's input and its layers. Only our own separable call has two."""
    name = operation(node)
    if not (is_own_call(node) or name == "linear" or name in _CONVOLUTION_AXES):
        return None
    involved = (node, *node.all_input_nodes)
    if not all(is_tensor(it) and not is_reshaped_in_place(it) for it in involved):
        return None
    if not _may_replace(node):
        return None
    if name is None:
        input, layers = _own_layers(node)
        return (input, layers) if all(is_static(layer.weight) for layer in layers) else None
    if name == "linear":
        given = arguments(node, "input", "weight", bias=None)
        if given is None or len(shape(given["weight"])) != 2:
            return None
        return given["input"], [Layer("linear", given["weight"], given["bias"])]
    return _convolution(node, _CONVOLUTION_AXES[name])


def may_be_pointwise(linear: Layer, input: Node, output: Node) -> bool:
    """Whether a Linear layer on this input may run as a 1x1 convolution."""
    # Dynamo guards this switch. The pointwise kernel obeys cuDNN's, which is on by default.
    allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return (
        is_image(input, channels_last=False)
        and min(shape(linear.weight)) <= choices.MAX_LINEAR_CHANNELS
        and (allows_tf32 or example(output).dtype.itemsize == 2)
    )


def _may_replace(node: Node) -> bool:
    output = example(node)
    return (
        output.dtype.is_floating_point
        and output.device.type in ("cuda", "cpu")
        and not output.requires_grad
        and 0 not in shape(node)
    )


def _convolution(node: Node, axes: int) -> tuple[Node, list[Layer]] | None:
    given = arguments(node, "input", "weight", bias=None, stride=1, padding=0, dilation=1, groups=1)
    if given is None or len(shape(node)) != axes + 2 or not is_static(given["weight"]):
        return None
    input, weight, padding, groups = (given[it] for it in ("input", "weight", "padding", "groups"))
    if axes == 2:
        # Later views rely on the layout, so PyTorch must have chosen the one that we would.
        suggested = any(suggests_channels_last(shape(it), strides(it)) for it in (input, weight))
        if not is_image(node, suggested):
            return None
    stride, dilation = (per_axis(it, given[it], axes) for it in ("stride", "dilation"))
    padding = padding if isinstance(padding, str) else per_axis("padding", padding, axes)
    _, group_channels, *taps = shape(weight)
    sides = padding_of(Options(stride, padding, dilation), taps)

    # The dilation is left out, since it does nothing to a 1x1 filter.
    operator = operator_of(group_channels * groups, groups, taps, Options(stride, padding))
    has_one_input_channel = operator == "depthwise" and groups == 1
    kind: Kind = "dense" if operator is None or has_one_input_channel else operator
    return input, [Layer(kind, weight, given["bias"], stride, sides, dilation, groups)]


def _own_layers(node: Node) -> tuple[Node, list[Layer]]:
    operands: Any
    operands, options, variant = read_own_call(node)
    layers = []
    if (weight := operands.depthwise_weight) is not None:
        geometry = options.stride, padding_of(options, shape(weight)[2:]), options.dilation
        layers.append(Layer("depthwise", weight, operands.depthwise_bias, *geometry))
        layers[-1].activation = options.depthwise_activation
    if (weight := operands.pointwise_weight) is not None:
        layers.append(Layer("pointwise", weight, operands.pointwise_bias))
        layers[-1].residual, layers[-1].activation = operands.residual, options.pointwise_activation
    for layer in layers:
        layer.variant = variant
    return operands.input, layers
