"""What a bulk copy must know of a tensor: its axes, and the box that one copy takes."""

from collections.abc import Sequence
from typing import NamedTuple

from sepconv.problem import VECTOR_BYTES, Problem, View
from sepconv.request import Operands

MAP_BYTES = 128
RANK = 4
MAX_BOX_SIDE = 256
BOX_ALIGNMENT = 128  # in shared memory
_MAX_SIZE = 2**30  # a box's coordinates are 32-bit, and may lie past the end
_MAX_STRIDE_BYTES = 2**40
# A kernel's maps are the first of its Tiling, which follows a Call of 256 bytes.
_OFFSETS = {"input": 256, "pointwise_weight": 256 + MAP_BYTES, "output": 256 + MAP_BYTES}
_POINTERS = (*Operands._fields, "output")


class MapAxis(NamedTuple):
    size: int
    stride: int  # in elements
    box: int


class TensorMap(NamedTuple):
    """The innermost axis comes first, and its stride is the size of an element."""

    operand: int
    offset: int  # in the kernel's Arguments
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    box: tuple[int, ...]
    is_swizzled: bool
    rounds_to_tf32: bool


def map_tensor(
    operand: str, problem: Problem, view: View, axes: Sequence[MapAxis], as_factor: bool
) -> TensorMap | None:
    """None if the hardware cannot copy it. A factor arrives as the tensor cores read it."""
    size = problem.element_bytes
    inner, *outer = [*axes] + [MapAxis(1, 0, 1)] * (RANK - len(axes))
    strides = [axis.stride * size if axis.size > 1 else VECTOR_BYTES for axis in outer]
    sizes, _, box = zip(inner, *outer, strict=True)
    is_possible = (
        view.alignment == VECTOR_BYTES
        and inner.stride == 1
        and all(0 < it < _MAX_STRIDE_BYTES and it % VECTOR_BYTES == 0 for it in strides)
        and max(sizes) <= _MAX_SIZE
        and max(box) <= MAX_BOX_SIDE
    )
    if not is_possible:
        return None
    index, offset = _POINTERS.index(operand), _OFFSETS[operand]
    rounds = as_factor and size == 4
    return TensorMap(index, offset, sizes, (size, *strides), box, as_factor, rounds)
