"""What the report says of where its rows come from, and how far to trust them."""

from collections.abc import Iterable, Sequence

from sepconv.bench.markdown import counted, inert, table
from sepconv.bench.report.figures import grouped
from sepconv.bench.results import Results, Row, Run, conditions_of, flags_of

NOT_RECORDED = "not recorded"


def run_of(row: Row, results: Results) -> str:
    """The number of a row's run, and what was amiss while it was timed."""
    flags = _flags(row, results)
    return _number(row.run, results) + (f" **({inert(', '.join(flags))})**" if flags else "")


def provenance(results: Results) -> str:
    """A few sentences, so that nobody takes a mixture of runs for one."""
    rows = [row for _, row in results.rows()]
    runs = [results.runs[key] for key in results.runs_in_use()]
    if not rows:
        return "There are no rows."
    first, last = (inert(pick(run.started for run in runs)) for pick in (min, max))
    when = f"at {first}" if first == last else f"between {first} and {last}"
    commits = sorted({_recorded(run.commit) for run in runs})
    sentences = [
        f"{counted(len(rows), 'row')} from {counted(len(runs), 'run')} {when}.",
        f"Commit{'s' * (len(commits) > 1)}: {', '.join(commits)}.",
        f"Throttling and sharing: {_state(rows, results)}.",
    ]
    if any(run.tuning for run in runs):
        sentences.append("In some rows `auto` followed a tuning table.")
    if unfinished := sum(bool(run.unfinished) for run in runs):
        sentences.append(
            f"**{counted(unfinished, 'unfinished run')}:** each saved only the rows that it "
            "completed."
        )
    return " ".join(sentences)


def run_sections(results: Results) -> list[str]:
    rows_of = grouped((row for _, row in results.rows()), lambda row: row.run)
    runs = {key: run for key, run in results.runs.items() if key in rows_of}
    states = (
        [
            _number(key, results),
            inert(key) + (" **(unfinished)**" if run.unfinished else ""),
            str(len(rows_of[key])),
            f"{run.bandwidth / 1e12:.2f} TB/s",
            _clocks(rows_of[key], run),
            _recorded(run.power_limit_watts, " W"),
            _recorded(run.load_percent, "%"),
            _state(rows_of[key], results),
        ]
        for key, run in runs.items()
    )
    software = (
        [
            _number(key, results),
            *map(_recorded, (run.commit, run.source, run.seed)),
            "none" if run.tuning == "" else _recorded(run.tuning),
            _recorded(run.driver),
            inert(", ".join(f"{name} {version}" for name, version in run.versions.items())),
        ]
        for key, run in runs.items()
    )
    header = ["Run", "Started", "Rows", "Measured bandwidth", "Clocks", "Power limit"]
    return [
        "## Runs",
        table([*header, "Load before", "Throttling and sharing"], states),
        table(["Run", "Commit", "Source", "Seed", "Tuning table", "Driver", "Versions"], software),
    ]


def _number(run: str, results: Results) -> str:
    return str(list(results.runs).index(run) + 1)


def _flags(row: Row, results: Results) -> list[str]:
    return flags_of(row) + results.runs[row.run].flags


def _state(rows: Sequence[Row], results: Results) -> str:
    def is_unknown(row: Row) -> bool:
        return any(None in (it.throttled, it.shared) for it in conditions_of(row))

    timed = sum(bool(conditions_of(row)) for row in rows)
    flags = [found for row in rows if (found := _flags(row, results))]
    unknown = sum(map(is_unknown, rows))
    words = []
    if flags:
        causes = inert(", ".join(sorted({cause for it in flags for cause in it})))
        words.append(f"**{counted(len(flags), 'row')} flagged** ({causes})")
    if unknown or not timed:
        words.append("unknown" + (f" for {counted(unknown, 'row')}" * (unknown < timed)))
    return "; ".join(words) or "none seen"


def _clocks(rows: Sequence[Row], run: Run) -> str:
    def span(name: str, values: Iterable[int | None], most: int | None) -> str:
        seen = sorted({value for value in values if value})
        ends = " to ".join(map(str, dict.fromkeys(seen[:1] + seen[-1:])))
        return f"{name} {ends}{f' of {most}' if most else ''} MHz" if seen else ""

    readings = [it for row in rows for it in conditions_of(row)]
    spans = (
        span("SM", (it.sm_mhz for it in readings), run.max_sm_mhz),
        span("memory", (it.memory_mhz for it in readings), run.max_memory_mhz),
    )
    return ", ".join(filter(None, spans)) or NOT_RECORDED


def _recorded(value: object, unit: str = "") -> str:
    return NOT_RECORDED if value is None else inert(f"{value}{unit}")
