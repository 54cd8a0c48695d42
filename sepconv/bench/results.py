"""The stored results of one GPU model. docs/benchmark.md describes the format."""

import json
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

FORMAT = 1


class ResultsError(Exception):
    """A results file cannot be read."""


@dataclass(frozen=True)
class Run:
    started: str
    versions: dict[str, str]
    bandwidth: float  # bytes per second


@dataclass(frozen=True)
class Measurement:
    """Either a time, or the reason why there is none."""

    us: float | None = None
    spread: float | None = None
    peak_bytes: int | None = None
    kernels: list[str] = field(default_factory=list)  # "torch" stands for a hand-over
    error: float | None = None  # the largest error of any element, as a share of its bound
    failure: str | None = None


@dataclass(frozen=True)
class Cell:
    """One workload in one config, measured in one run."""

    run: str
    group: str
    name: str
    config: str
    layer: str
    floor_us: float
    peers: dict[str, Measurement]
    variants: dict[str, Measurement]

    @property
    def key(self) -> tuple[str, str, str]:
        return self.group, self.name, self.config

    @property
    def peer_us(self) -> float | None:
        return min((peer.us for peer in self.peers.values() if peer.us), default=None)


@dataclass(frozen=True)
class EagerCall:
    run: str
    layer: str
    interface: str
    sepconv_us: float
    torch_us: float


@dataclass(frozen=True)
class FirstCall:
    run: str
    name: str
    cold_ms: float
    cached_ms: float


@dataclass
class Results:
    gpu: str
    runs: dict[str, Run] = field(default_factory=dict)
    cells: list[Cell] = field(default_factory=list)
    eager_calls: list[EagerCall] = field(default_factory=list)
    first_calls: list[FirstCall] = field(default_factory=list)

    def put(self, cell: Cell) -> None:
        """Replaces the earlier measurement of this cell, and leaves all others."""
        cells = {it.key: it for it in (*self.cells, cell)}
        self.cells = list(cells.values())

    def runs_in_use(self) -> set[str]:
        return {
            row.run for rows in (self.cells, self.eager_calls, self.first_calls) for row in rows
        }

    def save(self, path: Path) -> None:
        used = self.runs_in_use()
        document = {"format": FORMAT, **asdict(self)}
        document["runs"] = {key: run for key, run in document["runs"].items() if key in used}
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}.draft")
        draft.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")
        draft.replace(path)


def results_path(folder: Path, gpu: str) -> Path:
    return folder / f"{re.sub('[^a-z0-9]+', '-', gpu.lower()).strip('-')}.json"


def load_results(path: Path) -> Results:
    try:
        document = json.loads(path.read_bytes())
        if document["format"] != FORMAT:
            raise ResultsError(
                f"{path} has format {document['format']!r}, and this sepconv reads format {FORMAT}"
            )
        results = Results(
            document["gpu"],
            {key: Run(**run) for key, run in document["runs"].items()},
            [_cell(**cell) for cell in document["cells"]],
            [EagerCall(**row) for row in document["eager_calls"]],
            [FirstCall(**row) for row in document["first_calls"]],
        )
        if unknown := results.runs_in_use() - results.runs.keys():
            raise ValueError(f"rows belong to runs that are not listed: {sorted(unknown)}")
        return results
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ResultsError(f"{path} is not a sepconv results file: {error!r}") from error


def _cell(**stored: Any) -> Cell:
    for kind in ("peers", "variants"):
        stored[kind] = {name: Measurement(**it) for name, it in stored[kind].items()}
    return Cell(**stored)
