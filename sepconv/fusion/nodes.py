"""Reads the nodes of a graph that Dynamo captured.

Symbolic sizes are read at their traced values. Comparing the symbols would add guards, and Dynamo
already guards what we ask about: ranks, broadcasting and the order of strides.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from sepconv.layout import dense_strides
from sepconv.settings import emulating


def example(value: object) -> Any:
    """What a node gave while it was traced. A literal stands for itself."""
    return value.meta.get("example_value") if isinstance(value, Node) else value


def is_tensor(value: object) -> bool:
    """Whether it is a plain strided tensor whose sizes do not depend on data."""
    tensor = example(value)
    return (
        isinstance(tensor, torch._subclasses.FakeTensor)
        and tensor.layout == torch.strided
        and None not in shape(value)
    )


def shape(value: object) -> tuple[int, ...]:
    return tuple(map(_traced, example(value).shape))


def strides(value: object) -> tuple[int, ...]:
    return tuple(map(_traced, example(value).stride()))


def is_reshaped_in_place(node: Node) -> bool:
    """Then its example has the later shape, not the one that earlier readers saw."""
    return any(operation(user) in _RESHAPERS for user in node.users)


def is_static(node: Node) -> bool:
    return all(type(size) is int for size in example(node).shape)


def has_strides(node: Node, wanted: tuple[int, ...]) -> bool:
    axes = zip(shape(node), strides(node), wanted, strict=True)
    return all(size == 1 or stride == other for size, stride, other in axes)


def is_image(node: Node, channels_last: bool) -> bool:
    """Whether it is a dense 4-D tensor in this layout."""
    if not is_tensor(node) or len(shape(node)) != 4:
        return False
    return has_strides(node, dense_strides(shape(node), channels_last))


def has_kernels(node: Node) -> bool:
    """Whether our kernels, rather than PyTorch's, would run on this tensor."""
    return bool(example(node).is_cuda) or emulating()


def storage(value: object) -> int | None:
    """Equal for tensors that share memory."""
    tensor = example(value)
    if isinstance(tensor, Tensor) and tensor.layout == torch.strided:
        return tensor.untyped_storage()._cdata  # type: ignore[no-any-return]
    return None


def operation(node: Node) -> str | None:
    """The name of a tensor method, or of a function of PyTorch or of Python's operator module.

    It is the same for `torch.relu`, `F.relu` and `Tensor.relu`. Any other node has none.
    """
    if node.op == "call_method":
        return str(node.target)
    module = getattr(node.target, "__module__", None)
    if node.op == "call_function" and module in _MODULES:
        return getattr(node.target, "__name__", None)
    return None


def arguments(node: Node, *required: str, **optional: Any) -> dict[str, Any] | None:
    """The node's arguments by name, or None if they do not fit this signature."""
    names = (*required, *optional)
    given = {**optional, **dict(zip(names, node.args, strict=False)), **node.kwargs}
    return given if len(node.args) <= len(names) and given.keys() == set(names) else None


def only_user(node: Node) -> Node | None:
    """The one node that reads its values."""
    return next(iter(node.users)) if len(node.users) == 1 else None


def _traced(size: Any) -> Any:
    return size.node.hint if isinstance(size, torch.SymInt) else size


_RESHAPERS = {"squeeze_", "unsqueeze_", "transpose_", "t_", "resize_", "as_strided_", "set_"}
_MODULES = {
    *("torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "torch._C._linalg"),
    *("_operator", "builtins", "math"),
}
