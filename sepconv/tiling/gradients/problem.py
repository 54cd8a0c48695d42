"""One frozen description of a depthwise layer's backward pass."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from sepconv.layout import dense_strides
from sepconv.problem import Axis, Depthwise, Problem, View

# The places of the results among the pointers of kernels/call.cuh
BIAS_GRADIENT, WEIGHT_GRADIENT, PARTIAL_SUMS, INPUT_GRADIENT = 2, 3, 4, 5


class Wanted(NamedTuple):
    input: bool
    weight: bool
    bias: bool


@dataclass(frozen=True)
class Backward:
    forward: Problem  # its output is the output's gradient
    wanted: Wanted

    @property
    def depthwise(self) -> Depthwise:
        assert self.forward.depthwise is not None
        return self.forward.depthwise

    @property
    def channels_last(self) -> bool:
        return is_pixel_major(self.forward.input)

    @cached_property
    def input_gradient(self) -> View:
        shape = self.forward.input.shape
        return View(shape, dense_strides(shape, self.channels_last))

    @cached_property
    def weight_gradient(self) -> View:
        """Autograd would copy a gradient that lacks its parameter's strides."""
        weight = self.depthwise.weight
        like = torch.empty_strided(weight.shape, weight.strides, device="meta")
        return View(weight.shape, torch.empty_like(like).stride())

    @property
    def filter_sums(self) -> int:
        """How many weight and bias gradients there are."""
        cells = self.wanted.weight * self.depthwise.taps + self.wanted.bias
        return self.forward.output.shape[1] * cells

    def with_batch(self, batch: int) -> "Backward":
        return replace(self, forward=self.forward.with_batch(batch))

    def of_input(self) -> "Backward":
        return replace(self, wanted=Wanted(input=True, weight=False, bias=False))

    def of_filter(self) -> "Backward":
        return replace(self, wanted=self.wanted._replace(input=False))

    def as_forward(self) -> Problem | None:
        """The input gradient as a forward call with the flipped filter, if it is one."""
        stage = self.depthwise
        rows, cols = _reversed(stage.rows), _reversed(stage.cols)
        if rows is None or cols is None or self.forward.multiplier > 1:
            return None
        flipped = Depthwise(stage.weight, None, rows, cols, None, is_flipped=True)
        return Problem(self.forward.dtype, self.forward.output, flipped, None, self.input_gradient)


def is_pixel_major(input: View) -> bool:
    """Whether the backward pass works in NHWC. The input decides, since it is never copied."""
    return input.is_channels_last or input.is_channels_dense


def _reversed(axis: Axis) -> Axis | None:
    before, after = (axis.span() - 1 - side for side in axis.padding)
    if axis.stride > 1 or min(before, after) < 0:
        return None
    return replace(axis, size=axis.outputs, padding=(before, after))
