"""What a run prints as it goes."""

import time
from collections.abc import Sequence

from sepconv.bench.markdown import counted, one_line
from sepconv.bench.results import (
    OUT_OF_MEMORY,
    Cell,
    FirstForward,
    ModelCell,
    Row,
    flags_of,
)
from sepconv.bench.tasks import Task


class Progress:
    def __init__(self, total: int, rank: int | None) -> None:
        self.done = 0
        self._total = total
        self._who = "" if rank is None else f"rank {rank}, "
        self._start = time.monotonic()

    def say(self, text: str) -> None:
        place = f"{self._who}{self.done}/{self._total}, {time.monotonic() - self._start:.0f} s"
        # One write, so that the lines of several processes stay whole
        print(f"[{place}] {one_line(text)}\n", end="", flush=True)

    def advance(self, task: Task, text: str) -> None:
        self.done += 1
        self.say(f"{task.title}: {text}")


def summary_of(rows: Sequence[Row]) -> str:
    flags = sorted({flag for row in rows for flag in flags_of(row)})
    text = _times(rows[0]) if len(rows) == 1 else counted(len(rows), "row")
    return f"{text} (FLAGGED: {', '.join(flags)})" if flags else text


def _times(row: Row) -> str:
    if isinstance(row, Cell):
        if all(it == OUT_OF_MEMORY for it in row.variants.values()):
            return "too large for the free memory of this GPU"
        return ", ".join(f"{k} {it.failure or f'{it.us} us'}" for k, it in row.measurements.items())
    if isinstance(row, ModelCell):
        return ", ".join(f"{k} {it.failure or f'{it.ms} ms'}" for k, it in row.forms.items())
    return f"{row.seconds} s" if isinstance(row, FirstForward) else "measured"
