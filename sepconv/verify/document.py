"""A report's parts, written as plain text or as markdown. All text in them stays text."""

import re
from collections.abc import Iterable, Sequence
from textwrap import indent
from typing import NamedTuple

from sepconv.bench.markdown import inert, table


class Heading(NamedTuple):
    text: str
    level: int = 2


class Items(NamedTuple):
    items: Sequence[str]


class Code(NamedTuple):
    text: str
    language: str = "text"


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


Part = Heading | Items | Code | Table


def as_text(parts: Iterable[Part]) -> str:
    return _printable("\n\n".join(map(_text, parts)))


def as_markdown(parts: Iterable[Part]) -> str:
    return _printable("\n\n".join(map(_markdown, parts)))


def _text(part: Part) -> str:
    match part:
        case Heading(text):
            return _one_line(text)
        case Items(items):
            return "\n".join(f"  {_one_line(item)}" for item in items)
        case Code(text, "python"):
            return text.rstrip()  # not indented, so that it can be pasted
        case Code(text):
            return indent(text.rstrip(), "    ")
        case Table(header, rows):
            widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
            lines = ("  ".join(map(str.ljust, row, widths)) for row in (header, *rows))
            return "\n".join(f"  {line}".rstrip() for line in lines)


def _markdown(part: Part) -> str:
    match part:
        case Heading(text, level):
            return f"{'#' * level} {inert(text)}"
        case Items(items):
            return "\n".join(f"- {inert(item)}" for item in items)
        case Code(text, language):
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
            return f"{fence}{language}\n{text.rstrip()}\n{fence}"
        case Table(header, rows):
            return table([*map(inert, header)], ([*map(inert, row)] for row in rows))


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _printable(text: str) -> str:
    """A candidate's message may hold escape sequences that a terminal would obey."""
    return "".join(it if it.isprintable() or it in "\n\t" else repr(it)[1:-1] for it in text)
