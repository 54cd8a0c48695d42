"""Our own calls in a graph. A captured one has them for converted layers and for our modules."""

from typing import Any

import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from sepconv import custom_op, functional
from sepconv.request import Operands, Options


def is_own_call(node: Node) -> bool:
    return getattr(node.target, "overloadpacket", node.target) is torch.ops.sepconv.convolve


def read_own_call(node: Node) -> tuple[Operands, Options, str | None]:
    """The operands, which are nodes, the options and the variant."""
    arguments: Any = node.args
    return Operands(*arguments[:6]), custom_op.unpack_options(*arguments[6:-1]), arguments[-1]


def write_operator_call(graph: Graph, nodes: Any, options: Options, variant: str | None) -> Node:
    """For a graph that will be traced again, where our functions would call PyTorch's."""
    tracer = GraphAppendingTracer(graph)
    proxies = [node and Proxy(node, tracer) for node in nodes]
    output: Any = torch.ops.sepconv.convolve_as_laid_out(
        *proxies, *custom_op.pack_options(options), variant
    )
    return output.node  # type: ignore[no-any-return]


def write_function_call(graph: Graph, nodes: Any, options: Options, variant: str | None) -> Node:
    input, depthwise, depthwise_bias, pointwise, pointwise_bias, residual = nodes
    *geometry, first, last = options
    function: Any
    if pointwise is None:
        function = functional.depthwise_conv1d if options.axes == 1 else functional.depthwise_conv2d
        given, named = (input, depthwise, depthwise_bias, *geometry), {"activation": first}
    elif depthwise is None:
        function = functional.pointwise_conv2d
        given, named = (input, pointwise, pointwise_bias), {"activation": last}
    else:
        function = functional.separable_conv2d
        given = (input, depthwise, pointwise, depthwise_bias, pointwise_bias, *geometry)
        named = {"mid_activation": first, "activation": last}
    named |= {"residual": residual, "variant": variant}
    return graph.call_function(function, given, {name: it for name, it in named.items() if it})
