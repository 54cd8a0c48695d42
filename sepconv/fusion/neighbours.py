"""Recognises the operators around a layer that it can absorb."""

from collections.abc import Collection
from typing import Any

import torch.nn.functional as F
from torch.fx import Node

from sepconv.fusion.layers import Step
from sepconv.fusion.nodes import (
    arguments,
    example,
    is_reshaped_in_place,
    is_tensor,
    operation,
    shape,
)
from sepconv.request import Sides

_BOUNDED = {(0, 6): "relu6", (0, None): "relu"}


def read_activation(node: Node) -> str | None:
    name = operation(node)
    if name in ("relu", "relu6", "hardswish", "silu"):
        return name
    if name == "gelu":
        return name if node.kwargs.get("approximate", "none") == "none" else None
    if name == "hardtanh" and (it := arguments(node, "input", min_val=-1, max_val=1, inplace=0)):
        return _BOUNDED.get((it["min_val"], it["max_val"]))
    if name in ("clamp", "clip") and (it := arguments(node, "input", min=None, max=None)):
        return _BOUNDED.get((it["min"], it["max"]))
    return None


def read_step(node: Node, value: Node, axis: int, constants: Collection[Node]) -> Step | None:
    """A scale or shift of each of the value's channels, which lie along `axis`."""
    if node.target is F.batch_norm:
        statistics = ("running_mean", "running_var")
        given = arguments(
            node, "input", *statistics, weight=None, bias=None, training=False, momentum=0, eps=1e-5
        )
        if given is None or axis != 1 or given["training"] is not False:
            return None
        operands = [given[name] for name in (*statistics, "weight", "bias", "eps")]
        is_known = all(it in constants for it in operands if isinstance(it, Node))
        return ("norm", *operands) if is_known else None
    name = {"truediv": "div"}.get(str(operation(node)), operation(node))
    other = _other_operand(node, value)
    if name not in ("add", "sub", "mul", "div") or other is None:
        return None
    if name in ("sub", "div") and node.args[0] is not value:
        return None
    if isinstance(other, Node):
        if other not in constants:
            return None
        first = len(shape(value)) - len(shape(other))
        if any(size != 1 and at != axis for at, size in enumerate(shape(other), first)):
            return None
    return name, other


def read_residual(node: Node, value: Node) -> Node | None:
    other = _other_operand(node, value)
    if operation(node) != "add" or not isinstance(other, Node) or not is_tensor(other):
        return None
    if is_reshaped_in_place(other):
        return None
    mine, theirs = example(value), example(other)
    return other if (mine.dtype, mine.device) == (theirs.dtype, theirs.device) else None


def read_permutation(node: Node) -> tuple[int, ...] | None:
    if operation(node) != "permute" or node.kwargs:
        return None
    axes: Any = node.args[1] if len(node.args) == 2 else node.args[1:]
    is_literal = isinstance(axes, (tuple, list)) and all(type(axis) is int for axis in axes)
    return tuple(axis % len(axes) for axis in axes) if is_literal else None


def read_zero_padding(node: Node, axes: int) -> tuple[Node, Sides] | None:
    """The input of an F.pad of the last axes, and (before, after) for each."""
    given = arguments(node, "input", "pad", mode="constant", value=None)
    if operation(node) != "pad" or given is None or not isinstance(given["pad"], (tuple, list)):
        return None
    amounts = [*given["pad"], *[0] * (2 * axes - len(given["pad"]))]
    if given["mode"] != "constant" or given["value"] not in (None, 0) or len(amounts) > 2 * axes:
        return None
    # A negative amount crops, and one that follows a varying size is not a plain integer.
    if not all(type(it) is int and it >= 0 for it in amounts) or 0 in shape(given["input"]):
        return None
    return given["input"], tuple(zip(amounts[-2::-2], amounts[::-2], strict=True))


def _other_operand(node: Node, value: Node) -> Node | float | None:
    if len(node.args) != 2 or node.kwargs not in ({}, {"alpha": 1}):
        return None
    others = [it for it in node.args if it is not value]
    return others[0] if len(others) == 1 and isinstance(others[0], (Node, int, float)) else None
