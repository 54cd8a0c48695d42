"""Writes what a chain's call takes: its input, its residual and its weights, folded or not."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from sepconv.fusion.chains import Chain
from sepconv.fusion.folding import fold, unit_filter
from sepconv.fusion.layers import Layer
from sepconv.fusion.nodes import example, shape, strides
from sepconv.fusion.writer import Writer
from sepconv.layout import dense_strides, suggests_channels_last


class Value(NamedTuple):
    node: Node  # of the main graph
    like: Tensor  # on the meta device, for the early build

    def permute(self, axes: tuple[int, ...]) -> "Value":
        node = self.node.graph.call_method("permute", (self.node, axes))
        return Value(node, self.like.permute(axes))


class OperandWriter:
    def __init__(self, writer: Writer, constants: set[Node], chain: Chain) -> None:
        self._writer, self._constants, self._chain = writer, constants, chain
        self._dtype = example(chain.output).dtype
        self._is_relaid = chain.output in writer.relaid

    def image(self, old: Node) -> Value:
        if self._is_relaid and len(shape(old)) == 4:
            return self._cast(old, self._writer.in_channels_last(old), channels_last=True)
        return self._cast(old, self._writer.as_traced(old))

    def like_output(self, node: Node) -> Value:
        return self._cast(self._chain.output, node, self._is_relaid)

    def weights(self, layer: Layer) -> dict[str, Value]:
        """The "weight", and the "bias" if there is one."""
        given = {"weight": layer.weight, "bias": layer.bias}
        old = {name: node for name, node in given.items() if node}
        # cuDNN would reorder a dense filter on every call.
        channels_last = self._chain.is_linear or (layer.kind == "dense" and self._is_relaid)
        must_cast = any(example(node).dtype != self._dtype for node in old.values())
        changes = layer.steps or layer.is_finished or channels_last or must_cast
        if changes and self._constants.issuperset(old.values()):
            return self._folded(layer, channels_last)
        return {name: self._cast(it, self._writer.as_traced(it)) for name, it in old.items()}

    def unit_filter(self, folded_bias: Value) -> Value:
        bias = self._writer.inputs[folded_bias.node]
        ones = self._writer.folding.call_function(unit_filter, (bias,))
        return Value(self._writer.pass_on(ones), unit_filter(folded_bias.like))

    def _folded(self, layer: Layer, channels_last: bool) -> dict[str, Value]:
        sizes = (*shape(layer.weight), 1, 1) if self._chain.is_linear else shape(layer.weight)
        weight = torch.empty(sizes, dtype=self._dtype, device="meta")
        if channels_last or (
            len(sizes) == 4 and suggests_channels_last(sizes, strides(layer.weight))
        ):
            weight = weight.new_empty_strided(sizes, dense_strides(sizes, True))
        likes = {"weight": weight}
        if layer.bias or layer.steps:
            likes["bias"] = weight.new_empty(sizes[0])

        folding = self._writer.folding
        sources: Any = map_arg((layer.weight, layer.bias, layer.steps), self._writer.constant)
        pair = folding.call_function(fold, (*sources, self._dtype, sizes, weight.stride()))
        values = {}
        for place, (name, like) in enumerate(likes.items()):
            result = folding.call_function(operator.getitem, (pair, place))
            values[name] = Value(self._writer.pass_on(result), like)
        return values

    def _cast(self, old: Node, node: Node, channels_last: bool = False) -> Value:
        if example(old).dtype != self._dtype:  # autocast, which the operator does not apply
            node = self._writer.main.call_method("to", (node, self._dtype))
        steps = dense_strides(shape(old), True) if channels_last else strides(old)
        return Value(node, torch.empty_strided(shape(old), steps, dtype=self._dtype, device="meta"))
