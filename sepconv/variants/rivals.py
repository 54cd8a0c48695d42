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
CUDNN_16_BIT = Speed(2.6, 20_000, 2_570_000, 0.0011)
CUDNN_TF32 = Speed(3.1, 20_000, 1_170_000, 0.0045)
CUDNN_FLOAT32 = Speed(3.3, 7_500, 130_000, 0.025)
# cuDNN's tensor-core kernels only
PLANAR_SLOWDOWN = 2  # of the arithmetic
RAGGED_SLOWDOWN = 1.5  # on an input that they cannot read in whole vectors


def depthwise_us(problem: Problem, device: DeviceLimits) -> float:
    return STREAMING.microseconds(problem.bytes_moved, problem.depthwise_multiply_adds, device)


def cudnn_us(problem: Problem, device: DeviceLimits) -> float:
    """The product, and a pass over the output for each step that PyTorch takes after it."""
    pointwise, input, size = problem.pointwise, problem.input, problem.element_bytes
    assert pointwise is not None
    speed = CUDNN_16_BIT if size == 2 else CUDNN_TF32 if pointwise.tf32 else CUDNN_FLOAT32
    on_tensor_cores, is_planar = speed is not CUDNN_FLOAT32, input.strides[1] != 1
    multiply_adds = problem.pointwise_multiply_adds
    if on_tensor_cores and is_planar:
        multiply_adds *= PLANAR_SLOWDOWN
    us = speed.microseconds(problem.bytes_moved, multiply_adds, device)
    us += speed.channel_us * input.shape[1]
    run = math.prod(input.shape[2:]) if is_planar else input.shape[1]
    if on_tensor_cores and run * size % VECTOR_BYTES:
        us *= RAGGED_SLOWDOWN
    steps = sum(map(bool, (pointwise.bias, pointwise.residual, pointwise.activation)))
    return us + steps * STREAMING.microseconds(2 * problem.output.elements * size, 0, device)
