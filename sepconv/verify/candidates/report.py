"""What a verification found. Its fields are those of the JSON output."""

from dataclasses import dataclass, field
from typing import Any

from sepconv.verify.candidates.trial import Kind, Trial
from sepconv.verify.candidates.wrong_map import WrongMap


@dataclass(frozen=True)
class Finding:
    kind: Kind
    message: str
    case: Trial | None  # the smallest that fails; None if the file does not load
    map: WrongMap | None
    details: str  # a traceback, or what the compiler or the candidate printed
    script: str
    found_in: Trial | None = None  # before it was shrunk
    found_map: WrongMap | None = None


@dataclass
class Refused:
    reason: str
    example: Trial
    cases: int = 0


@dataclass(frozen=True)
class Time:
    name: str
    us: float | None
    note: str


@dataclass
class Report:
    candidate: str
    problem: str
    operator: str
    device: str
    seed: int
    failures: list[Finding] = field(default_factory=list)
    own_case: str = "not run"
    cases_tried: int = 0  # besides the problem's own
    cases_passed: int = 0
    refusals: list[Refused] = field(default_factory=list)
    passed_with: dict[str, list[Any]] = field(default_factory=dict)  # values, by argument
    weights: dict[str, str] = field(default_factory=dict)  # the candidate's name for each
    abilities: list[str] = field(default_factory=list)
    missing_abilities: dict[str, str] = field(default_factory=dict)  # with the reason
    sanitized_cases: int = 0
    times: list[Time] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def verdict(self) -> str:
        if self.failures:
            return f"FAILED: {', '.join(it.kind for it in self.failures)}"
        refused = sum(it.cases for it in self.refusals)
        if 2 * refused > self.cases_tried:
            return (
                f"PASSED, but little was checked: it refused {refused} of {self.cases_tried} cases"
            )
        return "PASSED"
