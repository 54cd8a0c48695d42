"""In-place operators and other effects, which no read may be moved across."""

import inspect
from typing import Any

import torch
from torch.fx import Node

from sepconv.fusion.nodes import example, operation
from sepconv.fusion.own_calls import is_own_call

_AUGMENTED = {
    f"i{name}"
    for name in (
        *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"),
        *("and", "or", "xor", "lshift", "rshift"),
    )
}
_WRITERS = {*_AUGMENTED, "setitem", "delitem", "setattr", "backward"}


def has_effect(node: Node) -> bool:
    """Whether it may write to a tensor or change a mode. An unknown function may."""
    if node.op in ("placeholder", "get_attr", "output") or is_own_call(node):
        return False
    name = operation(node)
    if name is None or name.startswith("_"):
        return True
    if name in _WRITERS or (name.endswith("_") and name not in ("and_", "or_", "not_")):
        return not isinstance(example(node), (torch.SymInt, torch.SymFloat))
    given = named_arguments(node)
    updates_statistics = given.get("running_mean") is not None and (
        given.get("training") or given.get("use_input_stats")
    )
    return bool(
        given.get("inplace")
        or updates_statistics
        or given.get("out") is not None
        or given.get("max_norm") is not None
    )


def named_arguments(node: Node) -> dict[str, Any]:
    if operation(node) == "batch_norm":  # torch.batch_norm has no signature to inspect
        training = node.args[5] if len(node.args) > 5 else node.kwargs.get("training")
        return {"running_mean": len(node.all_input_nodes) > 1 or None, "training": training}
    if not inspect.isfunction(node.target):
        return dict(node.kwargs)
    bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)
