"""Which nodes depend on a model's weights alone, and so need not be computed on every call."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import nn
from torch.fx import Graph, Node

from sepconv.fusion.effects import has_effect
from sepconv.fusion.nodes import is_static, is_tensor, operation, storage
from sepconv.request import PLAIN_TENSORS

# These are deterministic, and take weights that were widened for folding.
_OPERATIONS = {
    *("view", "reshape", "unsqueeze", "squeeze", "flatten", "expand", "getitem", "contiguous"),
    *("add", "sub", "mul", "div", "truediv", "neg", "pow", "sqrt", "rsqrt", "reciprocal"),
    *("to", "float", "type_as", "detach"),
}


def find_constants(graph: Graph, inputs: Sequence[Any], owned: Collection[int] | None) -> set[Node]:
    """`owned` has the ids of the only tensors that may count as weights, if there is a limit."""
    written = {
        storage(it) for node in graph.nodes if has_effect(node) for it in node.all_input_nodes
    }
    values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    constants: set[Node] = set()
    for node in graph.nodes:
        if node in values:
            value = values[node]
            is_constant = _is_weight(node, value) and (owned is None or id(value) in owned)
        else:
            sources = node.all_input_nodes
            is_constant = operation(node) in _OPERATIONS and constants.issuperset(sources)
        if is_constant and is_tensor(node) and storage(node) not in written:
            constants.add(node)
    return constants


def _is_weight(node: Node, value: Any) -> bool:
    is_buffer = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return (
        type(value) in PLAIN_TENSORS
        and bool(isinstance(value, nn.Parameter) or is_buffer)
        and value.is_floating_point()
        and not value.is_inference()  # which has no version to show an edit
        and is_static(node)
    )
