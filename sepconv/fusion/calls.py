"""Writes the calls that replace a chain."""

from typing import Any

import torch.nn.functional as F
from torch.fx import Node

from sepconv.fusion.builds import ExpectedCall
from sepconv.fusion.chains import TO_CHANNELS_FIRST, TO_CHANNELS_LAST, Chain
from sepconv.fusion.nodes import example, shape
from sepconv.fusion.operands import OperandWriter, Value
from sepconv.fusion.own_calls import write_function_call, write_operator_call
from sepconv.fusion.writer import Writer
from sepconv.padding import read_padding
from sepconv.request import Operands, Options


class CallWriter:
    def __init__(self, writer: Writer, constants: set[Node], is_eager: bool) -> None:
        self.expected: list[ExpectedCall] = []
        self._writer, self._graph = writer, writer.main
        self._constants, self._is_eager = constants, is_eager

    def write(self, chain: Chain) -> Node:
        operands = OperandWriter(self._writer, self._constants, chain)
        if chain.is_ours:
            return self._write_ours(chain, operands)
        if chain.layers[0].kind == "linear":
            return self._write_linear(chain, operands)
        return self._write_dense(chain, operands)

    def _write_ours(self, chain: Chain, operands: OperandWriter) -> Node:
        input = operands.image(chain.input)
        values = {"input": input.permute(TO_CHANNELS_FIRST) if chain.is_linear else input}
        options: dict[str, Any] = {}
        for layer in chain.layers:
            values |= {f"{layer.kind}_{name}": it for name, it in operands.weights(layer).items()}
            options[f"{layer.kind}_activation"] = layer.activation
            if layer.kind == "depthwise":
                options |= {"stride": layer.stride, "dilation": layer.dilation}
                options["padding"] = read_padding(layer.sides, len(layer.sides))
            if layer.residual:
                values["residual"] = operands.image(layer.residual)
                if layer.residual_axis == 3:
                    values["residual"] = values["residual"].permute(TO_CHANNELS_FIRST)
        output = self._call(chain, values, Options(**options))
        if chain.axis == 3:
            return self._graph.call_method("permute", (output, TO_CHANNELS_LAST))
        return output

    def _write_linear(self, chain: Chain, operands: OperandWriter) -> Node:
        values = operands.image(chain.input), *operands.weights(chain.layers[0]).values()
        output = self._graph.call_function(F.linear, tuple(value.node for value in values))
        if chain.axis == len(shape(chain.output)) - 1:
            return output
        return self._graph.call_method("permute", (output, TO_CHANNELS_FIRST))

    def _write_dense(self, chain: Chain, operands: OperandWriter) -> Node:
        (layer,) = chain.layers
        input, weights = operands.image(chain.input), operands.weights(layer)
        bias = weights["bias"].node if "bias" in weights and not layer.is_finished else None
        is_even = all(before == after for before, after in layer.sides)
        padding = tuple(before for before, _ in layer.sides) if is_even else "same"
        geometry = layer.stride, padding, layer.dilation, layer.groups
        convolve = F.conv2d if len(layer.sides) == 2 else F.conv1d
        sums = self._graph.call_function(
            convolve, (input.node, weights["weight"].node, bias, *geometry)
        )
        if not layer.is_finished:
            return sums
        values = {
            "input": operands.like_output(sums),
            "depthwise_weight": operands.unit_filter(weights["bias"]),
            "depthwise_bias": weights["bias"],
        }
        return self._call(chain, values, Options(depthwise_activation=layer.activation))

    def _call(self, chain: Chain, values: dict[str, Value], options: Options) -> Node:
        variant, device = chain.layers[0].variant, example(chain.output).device
        likes = Operands(**{name: value.like for name, value in values.items()})
        self.expected.append(ExpectedCall(likes, options, variant, device))
        nodes: Any = {name: value.node for name, value in values.items()}
        write = write_function_call if self._is_eager else write_operator_call
        return write(self._graph, Operands(**nodes), options, variant)
