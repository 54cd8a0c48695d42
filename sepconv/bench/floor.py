"""The hardware floor: a time that no kernel can beat by much."""

from sepconv.problem import Problem

# Multiply-adds per second on an H100 or H200 (SXM). On other GPUs the floor counts bytes alone.
CUDA_CORE_RATE = 33.5e12
TF32_RATE = 200e12
HALF_RATE = 400e12


def floor_us(problem: Problem, bandwidth: float, architecture: int) -> float:
    """The longest of the times for memory, depthwise arithmetic and pointwise arithmetic."""
    seconds = [problem.bytes_moved / bandwidth]
    if architecture == 90:
        seconds.append(problem.depthwise_multiply_adds / CUDA_CORE_RATE)
        if problem.pointwise:
            float32_rate = TF32_RATE if problem.pointwise.tf32 else CUDA_CORE_RATE
            rate = HALF_RATE if problem.element_bytes == 2 else float32_rate
            seconds.append(problem.pointwise_multiply_adds / rate)
    return 1e6 * max(seconds)
