"""A test case: one call, fully described, that can be made again on any device."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from sepconv.describe import axes_of
from sepconv.functional import public_call
from sepconv.problem import Operator
from sepconv.request import Operands, Options, Pair
from sepconv.verify.storage import GUARD_ELEMENTS, GuardedTensor, Placement

Data = Literal["normal", "integers", "non_finite"]


@dataclass(frozen=True)
class Case:
    operator: Operator
    input_shape: tuple[int, int, int, int]
    filter_size: Pair = (3, 3)
    multiplier: int = 1
    out_channels: int = 1  # of the pointwise stage
    options: Options = field(default_factory=Options)
    extras: frozenset[str] = frozenset()  # which of the biases and the residual it has
    dtype: torch.dtype = torch.float32
    tf32: bool = True
    placements: Mapping[str, Placement] = field(default_factory=dict)  # by operand
    data: Data = "normal"
    seed: int = 0
    small_device: bool = False  # plan for one multiprocessor with 64 KB of shared memory
    plain_instructions: bool = False  # plan for a GPU without wgmma and bulk copies

    def shapes(self) -> dict[str, tuple[int, ...]]:
        batch, channels, *size = self.input_shape
        weights: dict[str, tuple[int, ...]] = {}
        extras: dict[str, tuple[int, ...]] = {}
        if self.operator != "pointwise":
            channels *= self.multiplier
            size = [axis.outputs for axis in axes_of(size, self.filter_size, self.options)]
            weights["depthwise_weight"] = (channels, 1, *self.filter_size)
            extras["depthwise_bias"] = (channels,)
        if self.operator != "depthwise":
            weights["pointwise_weight"] = (self.out_channels, channels, 1, 1)
            extras["pointwise_bias"] = (self.out_channels,)
            extras["residual"] = (batch, self.out_channels, *size)
        present = {name: shape for name, shape in extras.items() if name in self.extras}
        return {"input": self.input_shape, **weights, **present}

    @property
    def output_shape(self) -> tuple[int, ...]:
        if self.operator != "depthwise":
            return replace(self, extras=frozenset({"residual"})).shapes()["residual"]
        channels = self.input_shape[1] * self.multiplier
        return replace(self, operator="separable", out_channels=channels).output_shape


class CaseTensors:
    """A case's operands in guarded storage."""

    def __init__(self, case: Case, device: torch.device, guard: int = GUARD_ELEMENTS) -> None:
        self._data = case.data
        self._generator = torch.Generator().manual_seed(case.seed)
        self.guarded = {
            name: GuardedTensor(
                shape,
                *case.placements.get(name, Placement()).strides_and_offset(shape),
                guard,
                dtype=case.dtype,
                device=device,
            )
            for name, shape in case.shapes().items()
        }
        self.operands = Operands(**{name: it.tensor for name, it in self.guarded.items()})

    def refill(self) -> Operands:
        for guarded in self.guarded.values():
            guarded.fill(self.draw)
        if self._data == "non_finite":
            self.guarded["input"].fill(self.draw_non_finite)
        return self.operands

    def draw(self, shape: Sequence[int]) -> Tensor:
        if self._data == "integers":
            return torch.randint(-2, 3, shape, generator=self._generator)
        return torch.randn(shape, dtype=torch.float64, generator=self._generator)

    def draw_non_finite(self, shape: Sequence[int]) -> Tensor:
        values = self.draw(shape)
        for special in (math.nan, math.inf, -math.inf):
            values.view(-1)[torch.randint(values.numel(), (), generator=self._generator)] = special
        return values


def map_operands(change: Callable[[Tensor], Tensor], operands: Operands) -> Operands:
    return Operands._make(None if tensor is None else change(tensor) for tensor in operands)


def call_public_function(operands: Operands, options: Options, variant: str | None) -> Tensor:
    function, given, named = public_call(operands, options, variant)
    return function(*given, **named)
