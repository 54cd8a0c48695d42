"""Tensors laid out as awkward views, inside buffers that are NaN wherever the view is not."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

GUARD_ELEMENTS = 64
VIEW_KINDS = ("dense", "offset", "channel_slice", "crop", "every_other", "transposed", "expanded")
GRADIENT_KINDS = (*VIEW_KINDS, "scalar")  # the last is what sum().backward() sends


@dataclass(frozen=True)
class Placement:
    channels_last: bool = False
    kind: str = "dense"

    def strides_and_offset(self, shape: Sequence[int]) -> tuple[list[int], int]:
        """For a bias, the kinds that have no meaning in one dimension give a dense tensor."""
        rank = len(shape)
        if self.kind == "scalar":
            return [0] * rank, 0
        order = [0] if rank == 1 else [0, 2, 3, 1] if self.channels_last else [0, 1, 2, 3]
        if self.kind == "transposed" and rank == 4:
            order = [{2: 3, 3: 2}.get(axis, axis) for axis in order]
        wider_axis = {"channel_slice": 1, "aligned_slice": 1, "crop": 3}.get(self.kind, rank)
        margin = 8 if self.kind == "aligned_slice" else 2
        strides, step = [0] * rank, 2 if self.kind == "every_other" else 1
        for axis in reversed(order):
            strides[axis] = step
            step *= shape[axis] + (2 * margin if axis == wider_axis else 0)
        if self.kind == "expanded":
            strides[0] = strides[-1] = 0
        offset = margin * strides[wider_axis] if wider_axis < rank else int(self.kind == "offset")
        return strides, offset


class GuardedTensor:
    def __init__(
        self, shape: Sequence[int], strides: Sequence[int], offset: int, guard: int, **like: Any
    ) -> None:
        extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        self.buffer = torch.full((guard + offset + max(extent, 0) + guard,), math.nan, **like)
        self.tensor = self.buffer.as_strided(shape, strides, guard + offset)
        self.guards = self.buffer[:guard], self.buffer[len(self.buffer) - guard :]

    def fill(self, draw: Callable[[Sequence[int]], Tensor]) -> None:
        """Writes new values at the same addresses."""
        distinct = self.tensor[tuple(slice(None if s else 1) for s in self.tensor.stride())]
        distinct.copy_(draw(distinct.shape))

    def has_intact_guards(self) -> bool:
        return bool(torch.cat(self.guards).isnan().all())

    def bits(self) -> Tensor:
        return self.buffer.view(torch.uint8).clone()


def same_bits(first: Tensor, second: Tensor) -> bool:
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[first.element_size()]
    return first.dtype == second.dtype and torch.equal(first.view(bits), second.view(bits))


@contextmanager
def left_unchanged(tensors: Mapping[str, GuardedTensor]) -> Iterator[None]:
    before = {name: guarded.bits() for name, guarded in tensors.items()}
    yield
    for name, guarded in tensors.items():
        if not torch.equal(guarded.bits(), before[name]):
            raise AssertionError(f"{name} was changed")


class GuardedOutputs(TorchFunctionMode):
    """Gives each output that sepconv allocates NaN contents and NaN guards."""

    def __init__(self, guard: int) -> None:
        super().__init__()
        self._guard = guard
        self._outputs: list[GuardedTensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.new_empty_strided:
            return func(*args, **(kwargs or {}))
        like, shape, strides = args
        dtype = (kwargs or {}).get("dtype") or like.dtype
        output = GuardedTensor(shape, strides, 0, self._guard, dtype=dtype, device=like.device)
        self._outputs.append(output)
        return output.tensor

    def assert_guards_intact(self, launches: int, one_each: bool = True) -> None:
        """In a backward pass, a launch may have several outputs or share one."""
        count = len(self._outputs)
        if count != launches if one_each else launches and not count:
            raise AssertionError(f"{count} allocations for {launches} launches")
        if not all(output.has_intact_guards() for output in self._outputs):
            raise AssertionError("memory beside an output was written")
