"""The typical call that stands for a real one when its kernel is chosen.

There are few of them for each layer, so a new batch or image size seldom needs another build.
"""

import math
from dataclasses import replace

from sepconv.layout import dense_strides
from sepconv.problem import Axis, Problem, View
from sepconv.request import Pair
from sepconv.tiling.arithmetic import ceil_div

SIDES = (7, 8, 10, 14, 16, 20, 28)  # small planes, whose size decides how well a tile is filled
OBLONG_SIDES = (16,)
POINTWISE_SIDES = (7, 14, 28)
LARGE_SIDE, SEVENS_SIDE = 64, 56  # most large planes are a multiple of 8 or of 7
THIN_SIDE = 2  # up to here, the usual patches would lie mostly outside the plane
# From how many typical images on, which batch stands for them
BATCHES = {0: 1, 4: 8, 20: 32, 56: 128}
LARGE_BATCH = max(BATCHES.values())


def typical(problem: Problem, batch: int | None = None) -> Problem:
    """The same layer on a typical plane. The default batch gives it about as many pixels."""
    assert problem.pointwise is not None
    channels_last, (rows, cols) = not problem.input.is_planar, _plane(problem)
    if batch is None:
        reached = zip(batch_thresholds(problem), BATCHES.values(), strict=True)
        batch = max(it for least, it in reached if problem.input.shape[0] >= least)

    depthwise = problem.depthwise
    if depthwise:
        down, across = _resized(depthwise.rows, rows), _resized(depthwise.cols, cols)
        depthwise, rows, cols = replace(depthwise, rows=down, cols=across), down.size, across.size
    shape = (batch, problem.input.shape[1], rows, cols)
    input = View(shape, dense_strides(shape, channels_last), problem.input.alignment)
    return Problem(problem.dtype, input, depthwise, replace(problem.pointwise, residual=None))


def batch_thresholds(problem: Problem) -> list[int]:
    """The batch sizes from which the problem has another typical call."""
    pixels, typical_pixels = math.prod(problem.output.shape[2:]), math.prod(_plane(problem))
    return [max(1, ceil_div(least * typical_pixels, pixels)) for least in BATCHES]


def _plane(problem: Problem) -> Pair:
    height, width = problem.output.shape[2:]
    channels_last = not problem.input.is_planar
    if not problem.depthwise:  # which sees a plane as one row
        side = next((it for it in POINTWISE_SIDES if it * it >= height * width), SEVENS_SIDE)
        return 1, _aligned_like(height * width, side * side, channels_last)
    # A model whose images vary in size has oblong planes, and must not build for each of them.
    sides = SIDES if height == width else OBLONG_SIDES
    large = SEVENS_SIDE if height == width and height % 7 == 0 else LARGE_SIDE
    side = next((it for it in sides if it >= max(height, width)), large)
    if min(height, width) <= THIN_SIDE and side == large:
        side *= side // 4  # a sequence
    rows = height if height <= THIN_SIDE else side
    return rows, width if width <= THIN_SIDE else _aligned_like(width, side, channels_last)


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
