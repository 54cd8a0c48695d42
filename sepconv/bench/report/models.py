"""The report's sections on whole models."""

from collections.abc import Sequence
from typing import NamedTuple

from sepconv.bench.markdown import MISSING, bold, inert, percent, ratio, table
from sepconv.bench.report.figures import LEVEL, grouped, mean, quotient
from sepconv.bench.report.runs import run_of
from sepconv.bench.results import ModelCell, ModelTime, Results


class Form(NamedTuple):
    """One of our forms of a model."""

    cell: ModelCell
    form: str

    @property
    def times(self) -> tuple[ModelTime, ModelTime]:
        return self.cell.forms[self.form], self.cell.plain

    @property
    def speed_up(self) -> float | None:
        ours, plain = self.times
        return quotient(plain.ms, ours.ms)

    @property
    def title(self) -> str:
        return inert(f"{self.form}, {self.cell.task}, {self.cell.mode}")

    @property
    def use(self) -> str:
        return inert(
            f"{self.form} for {'training' if self.cell.task == 'step' else self.cell.task}"
        )

    @property
    def name(self) -> str:
        cell = self.cell
        return f"{cell.name} {cell.config} batch {cell.batch} {cell.mode} {cell.task}"

    @property
    def subject(self) -> list[str]:
        cell = self.cell
        return [inert(f"{cell.name} {cell.image}"), inert(cell.config), str(cell.batch)]


_SUBJECT = ("Model", "Config", "Batch")


def our_forms(results: Results) -> list[Form]:
    return [row for row in _forms(results) if row.form != "plain"]


def _forms(results: Results) -> list[Form]:
    return [Form(cell, form) for cell in results.models for form in cell.forms]


def model_sections(results: Results) -> list[str]:
    if not results.models and not results.first_forwards:
        return []
    ours = our_forms(results)
    tables = ["### Summary", *model_summary(results), *_losses(ours), *_failures(_forms(results))]
    return [
        "## Whole models",
        "Wall-clock milliseconds per iteration, by `sepconv bench --models`. A step is forward "
        "plus backward. The peer is the plain model in the same mode, eager or compiled.",
        *(tables + _details(ours, results) if results.models else []),
        *_first_forwards(results),
    ]


def model_summary(results: Results) -> list[str]:
    rows = our_forms(results)
    groups = grouped((it for it in rows if it.speed_up), lambda it: (it.title, it.cell.batch))
    configs = list(grouped(rows, lambda it: it.cell.config))

    def speed_up(group: Sequence[Form], config: str) -> str:
        values = [it.speed_up for it in group if it.cell.config == config]
        return f"{bold(ratio(mean(values)))} ({len(values)})" if values else MISSING

    lines = (
        [title, str(batch), *(speed_up(group, config) for config in configs)]
        for (title, batch), group in sorted(groups.items())
    )
    return [
        "The geometric mean of the speed-ups over the plain model, with the number of models in "
        "brackets.",
        table(["Form", "Batch", *map(inert, configs)], lines),
    ]


def _losses(rows: Sequence[Form]) -> list[str]:
    slower = [(row.speed_up, row) for row in rows if row.speed_up and row.speed_up < LEVEL]
    lines = [
        [*row.subject, row.title, ratio(speed_up)]
        for speed_up, row in sorted(slower, key=lambda pair: pair[0])
    ]
    return [
        f"### Where a model is more than {1 - LEVEL:.0%} behind the plain one",
        table([*_SUBJECT, "Form", "Speed-up"], lines) if lines else "Nowhere.",
    ]


def _failures(rows: Sequence[Form]) -> list[str]:
    lines = [[*row.subject, row.title, inert(why)] for row in rows if (why := row.times[0].failure)]
    return ["### Not timed", table([*_SUBJECT, "Form", "Why"], lines)] if lines else []


def _details(rows: Sequence[Form], results: Results) -> list[str]:
    header = [*_SUBJECT, "Plain", "sepconv", "Speed-up", "Spread"]
    header += ["On the device, sepconv / plain", "Our launches", "Hand-overs", "Run"]

    def line(row: Form) -> list[str]:
        ours, plain = row.times
        return [
            *row.subject,
            _ms(plain.ms),
            _ms(ours.ms),
            bold(ratio(row.speed_up)),
            f"{percent(ours.spread)} / {percent(plain.spread)}",
            f"{_ms(ours.device_ms)} / {_ms(plain.device_ms)}",
            *map(str, (ours.launches, ours.hand_overs)),
            run_of(row.cell, results),
        ]

    blocks = []
    for title in sorted({row.title for row in rows}):
        blocks += [f"### {title}", table(header, (line(it) for it in rows if it.title == title))]
    return blocks


def _first_forwards(results: Results) -> list[str]:
    if not results.first_forwards:
        return []
    lines = (
        [
            *map(inert, (it.name, it.config, str(it.batch), it.form)),
            f"{it.seconds:.1f}",
            run_of(it, results),
        ]
        for it in results.first_forwards
    )
    return [
        "### The first forward pass",
        "In a fresh process with an empty kernel cache, `convert` or `fuse` included.",
        table([*_SUBJECT, "Form", "Seconds", "Run"], lines),
    ]


def _ms(value: float | None) -> str:
    return MISSING if value is None else f"{value:.2f}"
