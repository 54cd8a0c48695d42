"""One thing to try on a candidate, and what can come of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from sepconv.layout import Shape
from sepconv.verify.candidates.wrong_map import WrongMap

Check = Literal[
    "values", "new size", "stream", "backward", "graph", "sanitize", "timing", "eager timing"
]
Kind = Literal[
    "wrong values",
    "wrong shape",
    "wrong type",
    "wrong gradients",
    "unwritten output",
    "reused output",
    "changed input",
    "cached result",
    "stale weights",
    "missing weights",
    "sign shortcut",
    "nondeterminism",
    "wrong stream",
    "out-of-bounds read",
    "out-of-bounds write",
    "refused own case",
    "compile error",
    "exception",
    "out of memory",
    "CUDA error",
    "crash",
    "hang",
]
FATAL: tuple[Kind, ...] = ("CUDA error", "crash", "hang")  # the process is of no more use


class CannotVerify(RuntimeError):
    """The check could not be carried out, which says nothing about the candidate."""


@dataclass(frozen=True)
class Trial:
    input_shape: Shape
    arguments: Mapping[str, Any] = field(default_factory=dict)  # others keep the problem's value
    seed: int = 0
    check: Check = "values"
    dtype: str | None = None  # in place of the problem's
    channels_last: bool = False

    def as_python(self) -> str:
        values = ((it, getattr(self, it.name)) for it in fields(self))
        return f"Trial({', '.join(f'{it.name}={v!r}' for it, v in values if v != it.default)})"

    def __str__(self) -> str:
        input = ["x".join(map(str, self.input_shape)), self.dtype]
        input.append("channels-last" if self.channels_last else None)
        arguments = (f"{name}={value!r}" for name, value in self.arguments.items())
        return ", ".join([f"input {' '.join(filter(None, input))}", *arguments])


class Failure(Exception):
    """The candidate did something wrong."""

    def __init__(
        self, kind: Kind, message: str, details: str = "", map: WrongMap | None = None
    ) -> None:
        super().__init__(kind, message, details, map)  # pickle rebuilds it from these
        self.kind, self.message, self.details, self.map = kind, message, details, map

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


class Refusal(Exception):
    """The candidate declined a case, or lacks an ability, without giving a wrong answer."""


@dataclass(frozen=True)
class Passed:
    weights: Mapping[str, str] = field(default_factory=dict)  # the candidate's name for each
    time_us: float | None = None


Outcome = Passed | Refusal | Failure
