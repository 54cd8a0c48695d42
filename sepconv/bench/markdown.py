"""Numbers, names and tables as markdown."""

import re
from collections.abc import Iterable, Sequence

MISSING = "-"

# The last two would turn a bare address into a link.
_ACTIVE = re.compile(r"[\\`*\[\]<>|&~$#]|\b_|_\b|:(?=//)|(?<=www)\.")
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def duration(value: float | None) -> str:
    return MISSING if value is None else f"{value:.{0 if value >= 100 else 1}f}"


def inert(text: str) -> str:
    """Stored text, made inert in markdown. An underscore inside a word already is."""
    return _ACTIVE.sub(r"\\\g<0>", one_line(text))


def one_line(text: str) -> str:
    """Without control characters, which a terminal would obey and an SVG file may not hold."""
    return " ".join(_CONTROLS.sub(" ", text).split())


def ratio(value: float | None) -> str:
    return MISSING if value is None else f"{value:.2f}x"


def percent(share: float | None, digits: int = 0) -> str:
    return MISSING if share is None else f"{share:.{digits}%}"


def bold(text: str) -> str:
    return text if text == MISSING else f"**{text}**"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
