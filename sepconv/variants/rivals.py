"""Estimates of what a product kernel competes with, fitted to timings on an H100."""

import math
from typing import NamedTuple

from sepconv.plan import DeviceLimits
from sepconv.problem import VECTOR_BYTES, Problem
from sepconv.tiling.products.estimate import soft_maximum


class Speed(NamedTuple):
    """The rates are for a microsecond on one multiprocessor."""

    launch_us: float
    byte_rate: float
    multiply_add_rate: float
    channel_us: float = 0  # a small call waits for one long sum

    def microseconds(self, bytes_moved: float, multiply_adds: float, device: DeviceLimits) -> float:
        work = soft_maximum(bytes_moved / self.byte_rate, multiply_adds / self.multiply_add_rate)
        return self.launch_us + work / device.multiprocessors


STREAMING = Speed(2.1, 22_700, 63_000)  # our depthwise kernels, and any elementwise one
BIAS_PASS = Speed(2.1, 22_700, 3_000)  # PyTorch does not vectorise a broadcast sum
CUDNN_16_BIT = Speed(2.6, 21_000, 2_630_000, 0.0012)
CUDNN_TF32 = Speed(3.3, 20_400, 1_230_000, 0.0033)
CUDNN_FLOAT32 = Speed(3.0, 10_500, 124_000, 0.024)
LONGEST_SUM = 1024  # cuDNN splits a longer one
LAYOUT_CHANGES = Speed(2.8, 10_700, math.inf)  # of the input and the output together
PLANAR_TF32_SLOWDOWN = 1.7  # of the arithmetic
RAGGED_NHWC_SLOWDOWN = 1.4


def depthwise_us(problem: Problem, device: DeviceLimits) -> float:
    return STREAMING.microseconds(problem.bytes_moved, problem.depthwise_multiply_adds, device)


def pytorch_us(problem: Problem, device: DeviceLimits, fuses_bias: bool) -> float:
    """A pointwise hand-over: the product, and a pass over the output for each later step."""
    pointwise, input, size = problem.pointwise, problem.input, problem.element_bytes
    assert pointwise is not None
    speed = CUDNN_16_BIT if size == 2 else CUDNN_TF32 if pointwise.tf32 else CUDNN_FLOAT32
    is_planar = input.is_planar
    run = math.prod(input.shape[2:]) if is_planar else input.shape[1]
    is_ragged = run * size % VECTOR_BYTES > 0
    # Its tensor-core kernels need whole vectors, and its others NCHW.
    changes_layout = not is_planar if speed is CUDNN_FLOAT32 else is_planar and is_ragged

    multiply_adds: float = problem.pointwise_multiply_adds
    if speed is CUDNN_TF32 and is_planar and not changes_layout:
        multiply_adds *= PLANAR_TF32_SLOWDOWN
    us = speed.microseconds(problem.bytes_moved, multiply_adds, device)
    us += speed.channel_us * min(input.shape[1], LONGEST_SUM)
    if changes_layout:
        us += LAYOUT_CHANGES.microseconds(problem.bytes_moved, 0, device)
    elif is_ragged and not is_planar:
        us *= RAGGED_NHWC_SLOWDOWN
    outputs = problem.output.elements
    if pointwise.bias and not fuses_bias:
        us += BIAS_PASS.microseconds(2 * outputs * size, outputs, device)
    steps = bool(pointwise.residual) + bool(pointwise.activation)
    return us + steps * STREAMING.microseconds(2 * outputs * size, 0, device)
