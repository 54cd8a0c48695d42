"""The rules by which `auto` picks a variant. Nothing is timed at call time."""

from sepconv.plan import DeviceLimits
from sepconv.problem import Problem


def preference(problem: Problem, device: DeviceLimits) -> tuple[str, str] | None:
    """A variant and the reason for it, or None to run a separable call as two stages."""
    if problem.operator == "depthwise":
        return "register", "the fastest depthwise variant"
    return "fused", "the layer is narrow enough to be bound by memory"
