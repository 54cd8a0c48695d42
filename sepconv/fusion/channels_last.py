"""Plans to run the convolutions of an NCHW graph in channels-last, where they are faster."""

import math

from torch.fx import Graph, Node

from sepconv.fusion import choices
from sepconv.fusion.chains import Chain
from sepconv.fusion.effects import has_effect
from sepconv.fusion.nodes import has_kernels, is_image, operation, shape

# These give the same values in any layout, in a new tensor, and are fast in channels-last.
_INDIFFERENT = {
    *("add", "sub", "mul", "div", "truediv", "neg", "clamp", "cat", "pad", "batch_norm"),
    *("relu", "relu6", "hardtanh", "leaky_relu", "hardswish", "silu", "gelu", "mish", "elu"),
    *("sigmoid", "hardsigmoid", "tanh", "mean", "interpolate"),
    *("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d"),
}
_PLANE_AXES = [(kind(axes),) for kind in (tuple, list) for axes in ((2, 3), (-2, -1))]


def plan_channels_last(graph: Graph, chain_of: dict[Node, Chain]) -> set[Node]:
    """The nodes whose layout changes. Any other node that reads one must get an NCHW copy."""
    if any(map(has_effect, graph.nodes)):  # a write would miss the copies
        return set()
    changed: set[Node] = set()
    copied: set[Node] = set()
    moved = 0
    for node in graph.nodes:
        chain = chain_of.get(node)
        if chain and node is not chain.output:
            continue
        sources = _sources(chain) if chain else node.all_input_nodes
        if chain and _may_change(chain):
            changed.add(node)
            copied.update({chain.input} - changed)
            moved += chain.is_ours * (_elements(chain.input) + _elements(node))
        elif not chain and _is_indifferent(node) and not changed.isdisjoint(sources):
            changed.add(node)
        elif chain or not takes_any_layout(node):
            copied.update(changed.intersection(sources))
    pays = sum(map(_elements, copied)) < choices.MAX_COPIED_SHARE * moved
    return changed if pays else set()


def takes_any_layout(node: Node) -> bool:
    return _is_indifferent(node) or _is_global_pool(node) or operation(node) in ("size", "dim")


def _sources(chain: Chain) -> list[Node]:
    return [it for node in chain.nodes for it in node.all_input_nodes]


def _is_indifferent(node: Node) -> bool:
    return operation(node) in _INDIFFERENT and is_image(node, channels_last=False)


def _is_global_pool(node: Node) -> bool:
    return operation(node) == "mean" and node.args[1:2] in _PLANE_AXES and len(shape(node)) == 2


def _may_change(chain: Chain) -> bool:
    layer = chain.layers[0]
    # cuDNN's grouped convolutions can be many times slower in channels-last.
    is_suited = chain.is_ours or (layer.kind == "dense" and layer.groups == 1)
    return (
        is_suited
        and not chain.is_linear
        and has_kernels(chain.output)
        and is_image(chain.output, channels_last=False)
    )


def _elements(node: Node) -> int:
    """A 1x1 plane is the same in both layouts."""
    return math.prod(shape(node)) if math.prod(shape(node)[2:]) > 1 else 0
