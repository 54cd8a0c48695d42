"""What the sections of a report share."""

import re
from collections.abc import Iterable, Sequence

from sepconv.bench.results import Results

LEVEL = 0.98  # of the peer's speed; closer than this is within the noise of a run
MISSING = "-"


def run_number(run: str, results: Results) -> str:
    return str(list(results.runs).index(run) + 1)


def duration(value: float | None) -> str:
    return MISSING if value is None else f"{value:.{0 if value >= 100 else 1}f}"


def inert(text: str) -> str:
    """Stored text, made inert in markdown. An underscore inside a word already is."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
