"""Takes out of a captured graph what would hide a chain: idle nodes and needless writes."""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from sepconv.fusion.effects import has_effect, named_arguments
from sepconv.fusion.nodes import arguments, example, is_tensor, operation, storage

_PURE_TWINS: dict[str | None, Any] = {
    **{f"i{name}": getattr(operator, name) for name in ("add", "sub", "mul", "truediv")},
    **{f"{name}_": getattr(torch, name) for name in ("add", "sub", "mul", "div", "clamp")},
    **{f"{name}_": getattr(torch, name) for name in ("relu", "sigmoid", "tanh")},
    "hardtanh_": torch.nn.functional.hardtanh,
}
_DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d"}
_QUERIES = {"getattr", "getitem", "size", "dim", "stride"}


def tidy(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        if not node.users and _is_query(node):
            graph.erase_node(node)
        elif operation(node) in _DROPOUTS:
            _drop_if_idle(node)
        elif operation(node) == "item":
            _inline_if_fixed(node)
    _make_writes_pure(graph)


def _is_query(node: Node) -> bool:
    """Dynamo records these even where it has used their answers while tracing."""
    return operation(node) in _QUERIES or node.target is torch._C._are_functorch_transforms_active


def _drop_if_idle(dropout: Node) -> None:
    given = arguments(dropout, "input", p=0.5, training=True, inplace=False)
    if given and given["training"] is False:
        dropout.replace_all_uses_with(given["input"])
        dropout.graph.erase_node(dropout)


def _inline_if_fixed(item: Node) -> None:
    """With dynamic=True a norm's eps is an input, although Dynamo goes on to guard its value."""
    number = example(item)
    if isinstance(number, torch.SymFloat) and number.node.expr.is_number:
        for user in list(item.users):
            given: Any = (user.args, user.kwargs)
            user.args, user.kwargs = map_arg(given, lambda it: float(number) if it is item else it)


def _make_writes_pure(graph: Graph) -> None:
    """A write to a new tensor that has no alias may as well make another tensor."""
    sharers: dict[int | None, list[Node]] = defaultdict(list)
    seen: set[Node] = set()
    for node in graph.nodes:
        seen.add(node)
        target = node.args[0] if node.args else None
        if (
            isinstance(target, Node)
            and sharers[storage(target)] == [target]
            and target.op.startswith("call")
            and has_effect(node)
            and _make_pure(node, target)
        ):
            for user in set(target.users) - seen:
                user.replace_input_with(target, node)
            sharers[storage(target)].clear()
        for key in _storages(example(node)):
            sharers[key].append(node)


def _make_pure(node: Node, target: Node) -> bool:
    given = named_arguments(node)
    if given.get("inplace") is True and given.get("input") is target:
        node.args, node.kwargs = (given.pop("input"),), {**given, "inplace": False}
        return True
    twin, dtype = _PURE_TWINS.get(operation(node)), example(target).dtype
    # A pure operator promotes types, and an in-place one keeps its target's.
    dtypes = {example(it).dtype for it in node.all_input_nodes if is_tensor(it)}
    if twin is None or not dtype.is_floating_point or dtypes != {dtype}:
        return False
    node.op, node.target = "call_function", twin
    return True


def _storages(value: object) -> set[int | None]:
    if isinstance(value, (tuple, list)):
        return {key for item in value for key in _storages(item)}
    return {storage(value)} - {None}
