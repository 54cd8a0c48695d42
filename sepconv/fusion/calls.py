"""Writes the calls that replace a chain."""

import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from sepconv.fusion.builds import ExpectedCall
from sepconv.fusion.chains import TO_CHANNELS_FIRST, TO_CHANNELS_LAST, Chain
from sepconv.fusion.folding import fold, unit_filter
from sepconv.fusion.layers import Layer
from sepconv.fusion.nodes import example, shape, strides, traced
from sepconv.fusion.own_calls import write_function_call, write_operator_call
from sepconv.fusion.writer import Writer
from sepconv.layout import dense_strides, suggests_channels_last
from sepconv.request import Operands, Options


class Value(NamedTuple):
    node: Node  # of the main graph
    like: Tensor  # on the meta device, for the early build


class CallWriter:
    def __init__(self, writer: Writer, constants: set[Node], is_eager: bool) -> None:
        self.expected: list[ExpectedCall] = []
        self._writer, self._graph = writer, writer.main
        self._constants, self._is_eager = constants, is_eager

    def write(self, chain: Chain) -> Node:
        input = self._operand(chain, chain.input)
        if not chain.is_ours:
            return self._write_dense(chain, input.node)
        values = {"input": self._permute(input, TO_CHANNELS_FIRST) if chain.is_linear else input}
        options: dict[str, Any] = {}
        for layer in chain.layers:
            values |= {
                f"{layer.kind}_{name}": it for name, it in self._weights(chain, layer).items()
            }
            options[f"{layer.kind}_activation"] = layer.activation
            if layer.kind == "depthwise":
                options |= {"stride": layer.stride, "padding": layer.sides}
                options["dilation"] = layer.dilation
            if layer.residual:
                residual = self._operand(chain, layer.residual)
                is_last = layer.residual_axis == 3
                values["residual"] = (
                    self._permute(residual, TO_CHANNELS_FIRST) if is_last else residual
                )
        output = self._call(chain, values, Options(**options))
        if chain.axis == 3:
            return self._graph.call_method("permute", (output, TO_CHANNELS_LAST))
        return output

    def _write_dense(self, chain: Chain, input: Node) -> Node:
        (layer,) = chain.layers
        weights = self._weights(chain, layer)
        weight, bias = weights["weight"].node, weights.get("bias")
        early_bias = bias.node if bias and not layer.activation else None
        if layer.kind == "linear":
            output = self._graph.call_function(F.linear, (input, weight, early_bias))
            if chain.axis == len(shape(chain.output)) - 1:
                return output
            return self._graph.call_method("permute", (output, TO_CHANNELS_FIRST))
        is_even = all(before == after for before, after in layer.sides)
        padding = tuple(before for before, _ in layer.sides) if is_even else "same"
        sums = self._graph.call_function(
            F.conv2d if len(layer.sides) == 2 else F.conv1d,
            (input, weight, early_bias, layer.stride, padding, layer.dilation, layer.groups),
        )
        if bias is None or layer.activation is None:
            return sums
        dtype, filter_shape = bias.like.dtype, (len(bias.like), 1, 1, 1)
        ones = self._writer.folding.call_function(unit_filter, (self._writer.inputs[bias.node],))
        values = {
            "input": Value(sums, self._like(chain.output, dtype)),
            "depthwise_weight": Value(
                self._writer.pass_on(ones), bias.like.new_empty(filter_shape)
            ),
            "depthwise_bias": bias,
        }
        return self._call(chain, values, Options(depthwise_activation=layer.activation))

    def _call(self, chain: Chain, values: dict[str, Value], options: Options) -> Node:
        variant, device = chain.layers[0].variant, example(chain.output).device
        likes = Operands(**{name: value.like for name, value in values.items()})
        padding: Any = map_arg(options.padding, lambda node: traced(example(node)))
        self.expected.append(
            ExpectedCall(likes, options._replace(padding=padding), variant, device)
        )

        nodes: Any = {name: value.node for name, value in values.items()}
        padding = map_arg(options.padding, self._writer.value)
        write = write_function_call if self._is_eager else write_operator_call
        return write(self._graph, Operands(**nodes), options._replace(padding=padding), variant)

    def _weights(self, chain: Chain, layer: Layer) -> dict[str, Value]:
        given = {"weight": layer.weight, "bias": layer.bias}
        old = {name: node for name, node in given.items() if node}
        dtype, sizes, steps = (
            example(chain.output).dtype,
            shape(layer.weight),
            strides(layer.weight),
        )
        if layer.kind == "pointwise" and chain.is_linear:
            sizes, steps = (*sizes, 1, 1), (sizes[1], 1, 1, 1)
        # cuDNN would reorder a dense filter on every call.
        reorders = layer.kind == "dense" and chain.output in self._writer.relaid
        is_ready = not (layer.steps or reorders or layer.is_finished) and sizes == shape(
            layer.weight
        )
        if not self._constants.issuperset(old.values()) or (
            is_ready and all(example(node).dtype == dtype for node in old.values())
        ):
            return {name: self._operand(chain, node, relay=False) for name, node in old.items()}

        is_channels_last = len(sizes) == 4 and (reorders or suggests_channels_last(sizes, steps))
        like = torch.empty(sizes, dtype=dtype, device="meta")
        if is_channels_last:
            like = like.new_empty_strided(sizes, dense_strides(sizes, True))
        folding = self._writer.folding
        operands: Any = map_arg((layer.weight, layer.bias, layer.steps), self._writer.constant)
        pair = folding.call_function(fold, (*operands, dtype, sizes, like.stride()))
        likes = {"weight": like}
        if layer.bias or layer.steps:
            likes["bias"] = like.new_empty(sizes[0])
        return {
            name: Value(
                self._writer.pass_on(folding.call_function(operator.getitem, (pair, at))), it
            )
            for at, (name, it) in enumerate(likes.items())
        }

    def _operand(self, chain: Chain, old: Node, relay: bool = True) -> Value:
        dtype = example(chain.output).dtype
        if relay and chain.output in self._writer.relaid and len(shape(old)) == 4:
            node = self._writer.in_channels_last(old)
            like = self._like(old, dtype, channels_last=True)
        else:
            node, like = self._writer.as_traced(old), _meta(shape(old), strides(old), dtype)
        if example(old).dtype != dtype:  # autocast, which the operator does not apply
            node = self._graph.call_method("to", (node, dtype))
        return Value(node, like)

    def _like(self, old: Node, dtype: torch.dtype, channels_last: bool = False) -> Tensor:
        is_changed = channels_last or old in self._writer.relaid
        return _meta(
            shape(old), dense_strides(shape(old), True) if is_changed else strides(old), dtype
        )

    def _permute(self, value: Value, axes: tuple[int, ...]) -> Value:
        return Value(
            self._graph.call_method("permute", (value.node, axes)), value.like.permute(axes)
        )


def _meta(sizes: tuple[int, ...], steps: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(sizes, steps, dtype=dtype, device="meta")
