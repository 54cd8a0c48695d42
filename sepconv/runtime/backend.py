"""What the GPU and the emulator have in common."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from sepconv.plan import DeviceLimits, Plan

Launcher = Callable[[Sequence[Tensor | None], Tensor], None]


class Backend(Protocol):
    limits: DeviceLimits

    def load(self, plan: Plan) -> Launcher:
        """Builds the plan's kernel, and returns a function of (operands, output) that runs it."""

    def prepare(self, plans: Sequence[Plan]) -> None:
        """Builds these kernels side by side, if a later wait for one of them would matter."""
