"""Lays a candidate's report out for reading."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from sepconv.bench.markdown import MISSING, duration
from sepconv.verify.candidates.report import Finding, Report
from sepconv.verify.document import Code, Heading, Items, Part, Table

_DETAIL_LINES = 30
_LISTED_VALUES = 12


def as_data(report: Report) -> dict[str, Any]:
    return {"passed": report.passed, "verdict": report.verdict, **asdict(report)}


def as_parts(report: Report) -> Iterator[Part]:
    yield Heading(report.verdict, level=1)
    yield Items([*_summary(report), *(f"Note: {note}" for note in report.notes)])
    for finding in report.failures:
        yield from _failure(finding)
    if report.refusals:
        yield Heading("Refused cases")
        yield Items([f"{it.cases} like ({it.example}): {it.reason}" for it in report.refusals])
    if report.missing_abilities:
        yield Heading("Missing abilities")
        yield Items([f"{name}: {reason}" for name, reason in report.missing_abilities.items()])
    if report.times:
        yield Heading("Time on the problem's own case")
        yield _times(report)


def _summary(report: Report) -> Iterator[str]:
    yield f"Candidate: {report.candidate}"
    yield f"Problem: {report.problem} ({report.operator})"
    yield f"Device: {report.device}; seed {report.seed}"
    yield f"The problem's own case: {report.own_case}"
    refused = sum(it.cases for it in report.refusals)
    tried, passed = report.cases_tried, report.cases_passed
    yield f"Other cases: {tried} tried, {passed} passed, {refused} refused"
    if report.passed_with:
        listed = (f"{name} {_values(values)}" for name, values in report.passed_with.items())
        yield f"Passed with: {'; '.join(listed)}"
    if report.weights:
        yield f"Weights: {', '.join(f'{ours} is {it}' for ours, it in report.weights.items())}"
    if report.abilities:
        yield f"Also right: {', '.join(report.abilities)}"
    if report.sanitized_cases:
        yield f"Run under compute-sanitizer: {report.sanitized_cases} cases"


def _values(values: list[Any]) -> str:
    if len(values) > _LISTED_VALUES:
        return f"{len(values)} values from {values[0]} to {values[-1]}"
    return ", ".join(map(str, values)) + " only" * (len(values) == 1)


def _failure(finding: Finding) -> Iterator[Part]:
    yield Heading(f"Failure: {finding.kind}")
    yield Items([f"Cause: {finding.message}", *([f"Case: {finding.case}"] if finding.case else [])])
    if finding.map:
        yield Code("\n".join(finding.map.lines()))
    if lines := finding.details.strip("\n").splitlines():
        # A compiler's first errors matter most, and a traceback's last lines.
        is_build = finding.kind == "compile error"
        yield Code("\n".join(lines[:_DETAIL_LINES] if is_build else lines[-_DETAIL_LINES:]))
    if finding.found_in:
        yield Items([f"Shrunk from: {finding.found_in}"])
    if finding.found_map:
        yield Code("\n".join(finding.found_map.lines()))
    yield Items(["This script reproduces it:"])
    yield Code(finding.script, "python")


def _times(report: Report) -> Table:
    theirs = report.times[0].us
    rows = [
        [
            it.name,
            duration(it.us),
            f"{it.us / theirs:.2f}" if it.us and theirs else MISSING,
            it.note,
        ]
        for it in report.times
    ]
    return Table(["What", "Time (us)", "Over the candidate's time", "Note"], rows)
