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
    return graph.call_function(*functional.public_call(nodes, options, variant))
