"""Two sets of results, time by time."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from sepconv.bench.results import (
    Cell,
    EagerCall,
    FirstCall,
    Key,
    ModelCell,
    Results,
    Row,
    flags_of,
    is_wrong,
)

AGREEMENT = 0.03


class Part(NamedTuple):
    title: str
    unit: str
    tolerance: float  # the least change that counts


# The host's clock varies more between processes than within one, and a first call has one sample.
PARTS = {
    "cells": Part("forward", "us", AGREEMENT),
    "steps": Part("step", "us", AGREEMENT),
    "eager_calls": Part("call from Python", "us", 0.10),
    "models": Part("model", "ms", 0.10),
    "first_calls": Part("first call", "ms", 0.25),
    "first_forwards": Part("first forward", "s", 0.25),
}


class Verdict(StrEnum):
    FASTER = "faster"
    SLOWER = "slower"
    CLOSE = "too close to call"
    BROKEN = "broken"
    UNTIMED = "not timed in both"
    SAME = "not measured again"
    OTHER_LAYER = "another layer"
    ONLY_OLD = "only in OLD"
    ONLY_NEW = "only in NEW"


class Time(NamedTuple):
    value: float | None
    spread: float | None = None
    failure: str | None = None
    flags: tuple[str, ...] = ()
    is_ours: bool = True
    run: str = ""
    cell: Cell | None = None  # if it is a layer's time
    pace: float | None = None  # on the host's clock: PyTorch's time, taken in turns with this one


@dataclass(frozen=True)
class Change:
    part: Part
    key: Key
    name: str  # of the variant, form or peer
    old: Time | None
    new: Time | None

    @property
    def is_ours(self) -> bool:
        return any(it.is_ours for it in (self.old, self.new) if it)

    @property
    def is_of_one_layer(self) -> bool:
        old, new = (it.cell if it else None for it in (self.old, self.new))
        return old is None or new is None or old.has_layer_of(new)

    @property
    def ratio(self) -> float | None:
        """The new time over the old, if they are two measurements of one thing."""
        old, new = self.old, self.new
        if not (old and new and old.value and new.value) or old == new or not self.is_of_one_layer:
            return None
        return new.value / old.value

    @property
    def verdict(self) -> Verdict:
        old, new = self.old, self.new
        if old == new:
            return Verdict.SAME
        if new is None:
            return Verdict.ONLY_OLD
        if is_wrong(new.failure):
            return Verdict.BROKEN
        if old is None:
            return Verdict.ONLY_NEW
        if not self.is_of_one_layer:
            return Verdict.OTHER_LAYER
        if (ratio := self.ratio) is None:
            return Verdict.BROKEN if old.value else Verdict.UNTIMED
        # A change that PyTorch's time shares is the host's.
        paced = ratio * old.pace / new.pace if old.pace and new.pace else ratio
        noise = max(self.part.tolerance, (old.spread or 0) + (new.spread or 0))
        if min(_difference(ratio), _difference(paced)) <= noise or (ratio > 1) != (paced > 1):
            return Verdict.CLOSE
        return Verdict.SLOWER if ratio > 1 else Verdict.FASTER

    @property
    def agrees(self) -> bool | None:
        return None if self.ratio is None else _difference(self.ratio) <= AGREEMENT

    @property
    def is_regression(self) -> bool:
        return self.is_ours and self.verdict in (Verdict.SLOWER, Verdict.BROKEN)


def compare(old: Results, new: Results, tolerance: float | None = None) -> list[Change]:
    changes = []
    for table, part in PARTS.items():
        before, after = (_by_key(it, table) for it in (old, new))
        judged = part if tolerance is None else part._replace(tolerance=tolerance)
        changes += [Change(judged, *it, before.get(it), after.get(it)) for it in before | after]
    return changes


def _difference(ratio: float) -> float:
    """The longer time's excess over the shorter, so that the order of the files does not matter."""
    return round(max(ratio, 1 / ratio) - 1, 9)


def _by_key(results: Results, table: str) -> dict[tuple[Key, str], Time]:
    found = {}
    for row in results.tables[table]:
        busy = tuple(results.runs[row.run].flags)
        for name, time in _times(row):
            found[row.key, name] = time._replace(run=row.run, flags=time.flags + busy)
    return found


def _times(row: Row) -> Iterator[tuple[str, Time]]:
    if isinstance(row, Cell):
        for name, it in row.measurements.items():
            time = Time(it.us, it.spread, it.failure, tuple(it.conditions.flags))
            yield name, time._replace(is_ours=name in row.variants, cell=row)
        return
    flags = tuple(flags_of(row))
    if isinstance(row, ModelCell):
        for name, form in row.forms.items():
            time = Time(form.ms, form.spread, form.failure, flags, pace=row.plain.ms)
            yield name, time._replace(is_ours=name != "plain")
    elif isinstance(row, EagerCall):
        yield "auto", Time(row.sepconv_us, row.spread, flags=flags, pace=row.torch_us)
        yield "eager", Time(row.torch_us, flags=flags, is_ours=False)
    elif isinstance(row, FirstCall):
        yield "cold", Time(row.cold_ms, flags=flags)
        yield "cached", Time(row.cached_ms, flags=flags)
    else:
        yield "", Time(row.seconds, flags=flags, is_ours=row.form != "plain")
