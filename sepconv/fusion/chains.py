"""Finds the runs of nodes that one call can replace, by following each value to its only user."""

from dataclasses import dataclass
from itertools import accumulate

from torch.fx import Graph, Node

from sepconv.fusion import neighbours
from sepconv.fusion.effects import has_effect
from sepconv.fusion.layers import Layer, may_be_pointwise, read_layers
from sepconv.fusion.nodes import (
    example,
    has_kernels,
    has_strides,
    is_tensor,
    only_user,
    shape,
    strides,
)

TO_CHANNELS_FIRST, TO_CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)


@dataclass
class Chain:
    """It runs where its last node stood."""

    input: Node
    layers: list[Layer]
    nodes: list[Node]
    axis: int  # of the channels in the last node
    is_linear: bool = False  # a Linear layer became a pointwise one, so the input is NHWC

    @property
    def output(self) -> Node:
        return self.nodes[-1]

    @property
    def is_ours(self) -> bool:
        return self.layers[0].kind in ("depthwise", "pointwise")


def find_chains(graph: Graph, constants: set[Node], is_eager: bool) -> list[Chain]:
    finder = _Finder(graph, constants, is_eager)
    return [chain for node in graph.nodes if (chain := finder.chain_from(node))]


class _Finder:
    def __init__(self, graph: Graph, constants: set[Node], is_eager: bool) -> None:
        self._constants, self._is_eager = constants, is_eager
        self._taken: set[Node] = set()
        # A chain reads its input late, so it must lie between two effects.
        counts = accumulate(map(has_effect, graph.nodes))
        self._era = dict(zip(graph.nodes, counts, strict=True))

    def chain_from(self, node: Node) -> Chain | None:
        read = None if node in self._taken else read_layers(node)
        if read is None:
            return None
        input, layers = read
        is_linear = layers[0].kind == "linear"
        chain = Chain(input, layers, [node], len(shape(node)) - 1 if is_linear else 1)
        if is_linear:
            chain = self._as_pointwise(chain) or chain
        else:
            self._absorb_padding(chain)
        self._extend(chain)
        self._taken.update(chain.nodes)
        return chain

    def _as_pointwise(self, linear: Chain) -> Chain | None:
        """A Linear layer's chain as our call, if that saves a pass."""
        old = linear.layers[0]
        if not (self._may_fold(old) and may_be_pointwise(old, linear.input, linear.output)):
            return None
        layer = Layer("pointwise", old.weight, old.bias)
        chain = Chain(linear.input, [layer], [linear.output], linear.axis, is_linear=True)
        self._extend(chain)
        return chain if layer.activation or layer.residual else None

    def _absorb_padding(self, chain: Chain) -> None:
        pad, layer = chain.input, chain.layers[0]
        read = neighbours.read_zero_padding(pad, len(layer.sides))
        if read is None or self._next(pad) is not chain.output or layer.residual is pad:
            return
        input, sides = read
        if any(map(any, sides)) and layer.kind != "depthwise":
            return
        pairs = zip(sides, layer.sides, strict=True)
        layer.sides = tuple((a + c, b + d) for (a, b), (c, d) in pairs)
        chain.input = input
        chain.nodes.insert(0, pad)

    def _extend(self, chain: Chain) -> None:
        while (node := self._next(chain.output)) and (
            self._absorb_permutation(chain, node)
            or self._absorb_epilogue(chain, node)
            or self._absorb_pointwise(chain, node)
        ):
            chain.nodes.append(node)

    def _next(self, value: Node) -> Node | None:
        node = only_user(value)
        if node is None or node in self._taken or self._era[node] != self._era[value]:
            return None
        return node if is_tensor(node) and not example(node).requires_grad else None

    def _absorb_permutation(self, chain: Chain, node: Node) -> bool:
        """ConvNeXt turns a Linear layer's result back into an image before it scales it."""
        if chain.axis != 3 or neighbours.read_permutation(node) != TO_CHANNELS_FIRST:
            return False
        chain.axis = 1
        return True

    def _absorb_epilogue(self, chain: Chain, node: Node) -> bool:
        value, layer = chain.output, chain.layers[-1]
        if layer.activation or not _is_alike(node, value):
            return False
        if activation := neighbours.read_activation(node):
            if chain.is_ours or self._may_finish(layer):
                layer.activation = activation
            return layer.activation is not None
        if layer.residual:
            return False
        step = neighbours.read_step(node, value, chain.axis, self._constants)
        if step and self._may_fold(layer):
            layer.steps.append(step)
            return True
        residual = neighbours.read_residual(node, value)
        if layer.kind == "pointwise" and residual and (chain.axis == 1 or _is_4d(residual)):
            layer.residual, layer.residual_axis = residual, chain.axis
        return layer.residual is not None

    def _absorb_pointwise(self, chain: Chain, node: Node) -> bool:
        depthwise = chain.layers[-1]
        if depthwise.kind != "depthwise":
            return False
        if padding := neighbours.read_zero_padding(node, len(depthwise.sides)):
            return not any(map(any, padding[1])) and _is_alike(node, chain.output)
        read = read_layers(node)
        if read is None or read[0] is not chain.output:
            return False
        layer = read[1][0]
        if layer.kind != "pointwise" or layer.variant != depthwise.variant:
            return False
        if layer.residual is chain.output or example(node).dtype != example(chain.output).dtype:
            return False
        chain.layers.append(layer)
        return True

    def _may_fold(self, layer: Layer) -> bool:
        return all(it in self._constants for it in (layer.weight, layer.bias) if it)

    def _may_finish(self, layer: Layer) -> bool:
        return (
            self._is_eager
            and layer.kind == "dense"
            and len(layer.sides) == 2
            and bool(layer.bias or layer.steps)
            and self._may_fold(layer)
            and has_kernels(layer.weight)
        )


def _is_alike(node: Node, value: Node) -> bool:
    """Whether the node keeps the value's type, shape and layout."""
    return (
        example(node).dtype == example(value).dtype
        and shape(node) == shape(value)
        and has_strides(node, strides(value))
    )


def _is_4d(node: Node) -> bool:
    return len(shape(node)) == 4
