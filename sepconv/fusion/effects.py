"""In-place operators and other effects, which no read may be moved across."""

import inspect
import operator
from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, Node

from sepconv.fusion.nodes import arguments, example, is_tensor, operation, storage
from sepconv.fusion.own_calls import is_own_call

_AUGMENTED = {
    f"i{name}"
    for name in (
        *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"),
        *("and", "or", "xor", "lshift", "rshift"),
    )
}
_WRITERS = {*_AUGMENTED, "setitem", "delitem", "setattr", "backward"}
_PURE_TWINS: dict[str | None, Any] = {
    **{f"i{name}": getattr(operator, name) for name in ("add", "sub", "mul", "truediv")},
    **{f"{name}_": getattr(torch, name) for name in ("add", "sub", "mul", "div", "clamp")},
    **{f"{name}_": getattr(torch, name) for name in ("relu", "sigmoid", "tanh")},
    "hardtanh_": torch.nn.functional.hardtanh,
}
_DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d"}


def has_effect(node: Node) -> bool:
    """Whether it may write to a tensor or change a mode. An unknown function may."""
    if node.op in ("placeholder", "get_attr", "output") or is_own_call(node):
        return False
    name = operation(node)
    if name is None or name.startswith("_"):
        return True
    if name in _WRITERS or (name.endswith("_") and name not in ("and_", "or_", "not_")):
        return not isinstance(example(node), (torch.SymInt, torch.SymFloat))
    given = _named_arguments(node)
    updates_statistics = given.get("running_mean") is not None and (
        given.get("training") or given.get("use_input_stats")
    )
    return bool(
        given.get("inplace")
        or updates_statistics
        or given.get("out") is not None
        or given.get("max_norm") is not None
    )


def remove_needless_effects(graph: Graph) -> None:
    """Drops idle dropouts, and makes an in-place operator pure if its target has no alias."""
    for node in list(graph.nodes):
        if operation(node) in _DROPOUTS:
            given = arguments(node, "input", p=0.5, training=True, inplace=False)
            if given and given["training"] is False:
                node.replace_all_uses_with(given["input"])
                graph.erase_node(node)

    position = {node: index for index, node in enumerate(graph.nodes)}
    sharers: dict[int | None, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for key in _storages(example(node)):
            sharers[key].append(node)
    for node in graph.nodes:
        target = node.args[0] if node.args else None
        if not (isinstance(target, Node) and is_tensor(target) and has_effect(node)):
            continue
        earlier = [it for it in sharers[storage(target)] if position[it] < position[node]]
        if earlier == [target] and target.op.startswith("call") and _make_pure(node, target):
            for user in list(target.users):
                if position[user] > position[node]:
                    user.replace_input_with(target, node)
            sharers[storage(target)].remove(target)


def _make_pure(node: Node, target: Node) -> bool:
    if node.op == "call_function" and (given := _named_arguments(node)).get("inplace") is True:
        node.args, node.kwargs = (given.pop("input"),), {**given, "inplace": False}
        return True
    twin = _PURE_TWINS.get(operation(node))
    # A pure operator promotes types, and an in-place one keeps its target's.
    others = [it for it in node.all_input_nodes if is_tensor(it)]
    dtype = example(target).dtype
    if twin is None or not dtype.is_floating_point:
        return False
    if any(example(it).dtype != dtype for it in others):
        return False
    node.op, node.target = "call_function", twin
    return True


def _named_arguments(node: Node) -> dict[str, Any]:
    if operation(node) == "batch_norm":  # torch.batch_norm has no signature to inspect
        training = node.args[5] if len(node.args) > 5 else node.kwargs.get("training")
        return {"running_mean": len(node.all_input_nodes) > 1 or None, "training": training}
    if not inspect.isfunction(node.target):
        return dict(node.kwargs)
    bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def _storages(value: object) -> set[int | None]:
    if isinstance(value, (tuple, list)):
        return {key for item in value for key in _storages(item)}
    return {storage(value)} - {None}
