"""The hardware floor: a time that no kernel can beat by much."""

from sepconv.problem import Problem

# Multiply-adds per second on an H100 or H200 (SXM). On other GPUs the floor counts bytes alone.
CUDA_CORE_RATE = 33.5e12
TF32_RATE = 200e12
HALF_RATE = 400e12


def floor_us(problem: Problem, bandwidth: float, architecture: int) -> float:
    """The longest of the times for memory, depthwise arithmetic and pointwise arithmetic."""
    return _floor_us(problem, problem.bytes_moved / bandwidth, 1, architecture)


def step_floor_us(problem: Problem, bandwidth: float, architecture: int) -> float:
    """Backward reads the input and the output gradient, and writes the input gradient.

    It has twice the arithmetic of the forward pass.
    """
    bytes_moved = 2 * problem.bytes_moved + problem.input.elements * problem.element_bytes
    return _floor_us(problem, bytes_moved / bandwidth, 3, architecture)


def _floor_us(problem: Problem, memory_seconds: float, passes: int, architecture: int) -> float:
    seconds = [memory_seconds]
    if architecture == 90:
        seconds.append(passes * problem.depthwise_multiply_adds / CUDA_CORE_RATE)
        if problem.pointwise:
            float32_rate = TF32_RATE if problem.pointwise.tf32 else CUDA_CORE_RATE
            rate = HALF_RATE if problem.element_bytes == 2 else float32_rate
            seconds.append(passes * problem.pointwise_multiply_adds / rate)
    return 1e6 * max(seconds)
