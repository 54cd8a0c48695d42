"""What every variant states about itself."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from sepconv.arguments import MAX_AXIS
from sepconv.plan import DeviceLimits, Kernel, Plan
from sepconv.problem import Operator, Problem

TUNED_TYPES = (torch.float32, torch.float16, torch.bfloat16)


class Preference(NamedTuple):
    variant: str
    reason: str
    plan: Callable[[Problem, DeviceLimits], Plan] | None = None  # in place of the variant's rule


@dataclass(frozen=True)
class Variant:
    """A separable call that has neither a kernel nor a sibling here runs as two stages."""

    name: str
    kernels: Mapping[Operator, tuple[Kernel, ...]]
    plan: Callable[[Problem, DeviceLimits], Plan]
    siblings: Mapping[Operator, str] = field(default_factory=dict)
    dtypes: tuple[torch.dtype, ...] = TUNED_TYPES
    # Other plans that are worth timing. Each is right, but may exceed the device's limits.
    candidates: Callable[[Problem, DeviceLimits], Iterable[Plan]] = lambda problem, device: ()
    # Which limit of its own a problem exceeds, if any
    limit: Callable[[Problem, DeviceLimits], str | None] | None = None

    def __post_init__(self) -> None:
        for operator in ("depthwise", "pointwise"):
            if operator not in self.kernels and operator not in self.siblings:
                raise ValueError(f"variant {self.name!r} needs a {operator} kernel or a sibling")

    def refusal(self, problem: Problem, device: DeviceLimits) -> str | None:
        """Why this variant cannot run the problem, or None if it can."""
        if problem.dtype not in self.dtypes:
            names = ", ".join(str(dtype).removeprefix("torch.") for dtype in self.dtypes)
            return f"it takes {names}, not {problem.dtype}"
        extents = [*problem.input.shape, *problem.intermediate.shape, *problem.output.shape]
        if problem.depthwise:
            for axis in (problem.depthwise.rows, problem.depthwise.cols):
                extents += [axis.padded_size, axis.stride, axis.dilation]
        if max(extents) > MAX_AXIS:
            return (
                f"sizes, strides and dilations are limited to {MAX_AXIS}, but one is {max(extents)}"
            )
        return self.limit(problem, device) if self.limit else None
