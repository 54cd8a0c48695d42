"""What the GPU and the emulator have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from sepconv.plan import DeviceLimits, Plan

Launcher = Callable[[Sequence[Tensor | None], Tensor], None]


@dataclass(frozen=True)
class AddressLauncher:
    """A launcher that needs only the tensors' addresses. A caller that has them saves time."""

    at: Callable[..., None]  # of the operands' addresses, or 0, and the output's

    def __call__(self, operands: Sequence[Tensor | None], output: Tensor) -> None:
        self.at(*[0 if it is None else it.data_ptr() for it in operands], output.data_ptr())


class Backend(Protocol):
    limits: DeviceLimits

    def load(self, plan: Plan) -> Launcher:
        """Builds the plan's kernel, and returns a function of (operands, output) that runs it."""

    def prepare(self, plans: Sequence[Plan]) -> None:
        """Builds these kernels side by side, if a later wait for one of them would matter."""
