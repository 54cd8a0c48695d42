"""One frozen description of a call: shapes, strides and types, and what follows from them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch

from sepconv.layout import dense_strides, suggests_channels_last, without_height
from sepconv.request import Pair

Operator = Literal["depthwise", "pointwise", "separable"]
VECTOR_BYTES = 16  # the widest memory access


@dataclass(frozen=True)
class View:
    """Where a tensor's elements lie. Strides are in elements, the alignment in bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    alignment: int = VECTOR_BYTES

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def as_called(self, axes: int) -> "View":
        """A 1-D call's images and weights lack the height that a problem gives them."""
        if axes == 1 and len(self.shape) == 4:
            return View(without_height(self.shape), without_height(self.strides))
        return self

    @property
    def is_channels_last(self) -> bool:
        return suggests_channels_last(self.shape, self.strides)

    @property
    def is_dense_nchw(self) -> bool:
        dense = dense_strides(self.shape, channels_last=False)
        return all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, dense, strict=True)
        )

    @property
    def is_channels_dense(self) -> bool:
        """Whether channels, and not columns, are neighbours in memory."""
        return self.strides[1] == 1 and self.strides[3] != 1

    @property
    def is_planar(self) -> bool:
        """Whether a pixel's channels lie apart. Unlike `is_channels_dense`, it ignores columns."""
        return self.strides[1] != 1

    def with_batch(self, batch: int) -> "View":
        return replace(self, shape=(batch, *self.shape[1:]))

    def with_images_as_rows(self) -> "View":
        (batch, channels, _, width), (image, channel, _, col) = self.shape, self.strides
        return View((1, channels, batch, width), (0, channel, image, col), self.alignment)

    def is_dense_along(self, axis: int) -> bool:
        return self.strides[axis] == 1 or self.shape[axis] == 1

    def vector_along(self, axis: int, element_bytes: int) -> int:
        """The most elements that one aligned access may take along an axis, anywhere."""
        if self.strides[axis] != 1:
            return 1
        steps = [s for i, s in enumerate(self.strides) if i != axis and self.shape[i] > 1]
        return math.gcd(self.alignment // element_bytes, self.shape[axis], *steps)

    def has_whole_vectors(self, axis: int, element_bytes: int) -> bool:
        return self.vector_along(axis, element_bytes) * element_bytes == VECTOR_BYTES

    def as_one_row(self) -> "View | None":
        """The same elements with each plane as a single row, if its rows are evenly spaced."""
        (batch, channels, height, width), (image, channel, row, col) = self.shape, self.strides
        if height > 1 and width > 1 and row != width * col:
            return None
        strides = (image, channel, 0, col if width > 1 else row)
        return View((batch, channels, 1, height * width), strides, self.alignment)


@dataclass(frozen=True)
class Axis:
    """How a depthwise filter moves along the height or the width."""

    size: int
    taps: int
    stride: int
    dilation: int
    padding: Pair  # before, after

    def span(self, outputs: int = 1) -> int:
        """How many inputs lie under this many neighbouring outputs."""
        return (outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    @property
    def padded_size(self) -> int:
        return self.size + sum(self.padding)

    @property
    def outputs(self) -> int:
        return (self.padded_size - self.span()) // self.stride + 1

    @property
    def taps_inside(self) -> int:
        """The number of (output, tap) pairs that meet the input and not its padding."""
        total = 0
        for tap in range(self.taps):
            offset = tap * self.dilation - self.padding[0]
            first = max(0, -(offset // self.stride))
            last = min(self.outputs - 1, (self.size - 1 - offset) // self.stride)
            total += max(0, last - first + 1)
        return total


@dataclass(frozen=True)
class Depthwise:
    weight: View
    bias: View | None
    rows: Axis
    cols: Axis
    activation: str | None
    is_flipped: bool = False  # the filter is read backwards on both axes, for an input gradient

    @property
    def taps(self) -> int:
        return self.rows.taps * self.cols.taps

    @property
    def is_strided(self) -> bool:
        return max(self.rows.stride, self.cols.stride) > 1


@dataclass(frozen=True)
class Pointwise:
    weight: View
    bias: View | None
    residual: View | None  # broadcast to the output's shape
    activation: str | None
    tf32: bool


@dataclass(frozen=True)
class Problem:
    dtype: torch.dtype
    input: View
    depthwise: Depthwise | None
    pointwise: Pointwise | None
    given_output: View | None = None  # in place of a dense one

    @property
    def operator(self) -> Operator:
        if self.depthwise is None:
            return "pointwise"
        return "depthwise" if self.pointwise is None else "separable"

    @property
    def element_bytes(self) -> int:
        return self.dtype.itemsize

    @property
    def multiplier(self) -> int:
        return self.intermediate.shape[1] // self.input.shape[1]

    @cached_property
    def intermediate(self) -> View:
        """What the depthwise stage hands to the pointwise stage."""
        stage = self.depthwise
        if stage is None:
            return self.input
        return _result(self.input, stage.weight, stage.rows.outputs, stage.cols.outputs)

    @cached_property
    def output(self) -> View:
        if self.given_output is not None:
            return self.given_output
        if self.pointwise is None:
            return self.intermediate
        return _result(self.intermediate, self.pointwise.weight, *self.intermediate.shape[2:])

    @property
    def channels_last(self) -> bool:
        """Whether the output's channels, and not its columns, are neighbours in memory."""
        return self.output.strides[3] != 1

    @property
    def changes_layout(self) -> bool:
        """Whether channels are neighbours in memory in just one of the input and the output."""
        has_both = min(self.input.shape[1], math.prod(self.input.shape[2:])) > 1
        return has_both and self.input.is_channels_dense != self.channels_last

    def with_batch(self, batch: int) -> "Problem":
        pointwise = self.pointwise
        if pointwise and pointwise.residual:
            pointwise = replace(pointwise, residual=pointwise.residual.with_batch(batch))
        output = self.given_output and self.given_output.with_batch(batch)
        return Problem(self.dtype, self.input.with_batch(batch), self.depthwise, pointwise, output)

    def with_images_as_rows(self) -> "Problem":
        """A depthwise problem whose images are single unpadded rows, as one image."""
        assert self.depthwise is not None
        rows = Axis(self.input.shape[0], taps=1, stride=1, dilation=1, padding=(0, 0))
        depthwise = replace(self.depthwise, rows=rows)
        input, output = self.input.with_images_as_rows(), self.output.with_images_as_rows()
        return Problem(self.dtype, input, depthwise, None, output)

    def stages(self) -> tuple["Problem", "Problem"]:
        """A separable problem as two."""
        return replace(self, pointwise=None), replace(self, input=self.intermediate, depthwise=None)

    @property
    def bytes_moved(self) -> int:
        """The least traffic: the input read once and the output written once."""
        return (self.input.elements + self.output.elements) * self.element_bytes

    @property
    def depthwise_multiply_adds(self) -> int:
        if self.depthwise is None:
            return 0
        planes = math.prod(self.intermediate.shape[:2])
        return planes * self.depthwise.rows.taps_inside * self.depthwise.cols.taps_inside

    @property
    def pointwise_multiply_adds(self) -> int:
        return 0 if self.pointwise is None else self.output.elements * self.intermediate.shape[1]


def _result(input: View, weight: View, height: int, width: int) -> View:
    shape = (input.shape[0], weight.shape[0], height, width)
    return View(shape, dense_strides(shape, input.is_channels_last or weight.is_channels_last))
