"""The typical call that stands for a real one when its kernel is chosen.

There are few of them for each layer, so a new batch or image size seldom needs another build.
"""

import math
from dataclasses import replace

from sepconv.layout import dense_strides
from sepconv.problem import Axis, Problem, View

SIDES = (7, 8, 10, 14, 16, 20, 28)  # small planes, whose size decides how well a tile is filled
LARGE_SIDE = 56
# (the batch that stands for them, the batches below which it does)
BATCHES = ((1, 4), (8, 32), (128, math.inf))
LARGE_BATCH = BATCHES[-1][0]


def typical(problem: Problem, batch: int | None = None) -> Problem:
    """The same layer on a square plane. The default batch gives it about as many pixels."""
    assert problem.pointwise is not None
    images, _, height, width = problem.output.shape
    channels_last = problem.input.strides[1] == 1
    if problem.depthwise:
        side = next((it for it in SIDES if it >= max(height, width)), LARGE_SIDE)
        rows, cols = side, _aligned_like(width, side, channels_last)
    else:  # which sees a plane as one row
        side = next((it for it in SIDES[::3] if it * it >= height * width), LARGE_SIDE)
        rows, cols = 1, _aligned_like(height * width, side * side, channels_last)
    like = images * height * width / (rows * cols)
    batch = batch or next(it for it, below in BATCHES if like < below)

    depthwise = problem.depthwise
    if depthwise:
        down, across = _resized(depthwise.rows, rows), _resized(depthwise.cols, cols)
        depthwise, rows, cols = replace(depthwise, rows=down, cols=across), down.size, across.size
    shape = (batch, problem.input.shape[1], rows, cols)
    input = View(shape, dense_strides(shape, channels_last), problem.input.alignment)
    return Problem(problem.dtype, input, depthwise, replace(problem.pointwise, residual=None))


def _aligned_like(width: int, at_least: int, channels_last: bool) -> int:
    """A row of a plane keeps its alignment, which decides the width of its vectors."""
    vector = math.gcd(width, 8)
    if channels_last:
        return at_least
    return min(
        range(at_least - 8, at_least + 9),
        key=lambda it: (it < 1 or math.gcd(it, 8) != vector, abs(it - at_least)),
    )


def _resized(axis: Axis, outputs: int) -> Axis:
    size = axis.span(outputs) + axis.stride - 1 - sum(axis.padding)
    if size < 1:
        return replace(axis, size=axis.span(outputs), padding=(0, 0))
    return replace(axis, size=size)
