"""The stored results of one GPU model. docs/benchmark.md describes the format."""

import json
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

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


@dataclass(frozen=True)
class ModelTime:
    """One form of a model. Either its times per iteration, or the reason why there are none."""

    ms: float | None = None  # wall-clock
    spread: float | None = None
    device_ms: float | None = None
    launches: int = 0
    hand_overs: int = 0
    error: float | None = None  # the distance from the plain model, as a share of its bound
    failure: str | None = None


@dataclass(frozen=True)
class ModelCell:
    """One task of a whole model, measured in one run."""

    run: str
    name: str
    image: str
    config: str
    batch: int
    task: str
    mode: str
    forms: dict[str, ModelTime]

    @property
    def key(self) -> tuple[object, ...]:
        return self.name, self.image, self.config, self.batch, self.task, self.mode


@dataclass(frozen=True)
class FirstForward:
    run: str
    name: str
    config: str
    batch: int
    form: str
    seconds: float

    @property
    def key(self) -> tuple[object, ...]:
        return self.name, self.config, self.batch, self.form


Row = TypeVar("Row", Cell, ModelCell, FirstForward)


def put(rows: list[Row], row: Row) -> None:
    """Replaces the earlier measurement of this row, and leaves all others."""
    by_key = {it.key: it for it in rows}
    by_key[row.key] = row
    rows[:] = by_key.values()


@dataclass
class Results:
    gpu: str
    runs: dict[str, Run] = field(default_factory=dict)
    cells: list[Cell] = field(default_factory=list)
    eager_calls: list[EagerCall] = field(default_factory=list)
    first_calls: list[FirstCall] = field(default_factory=list)
    steps: list[Cell] = field(default_factory=list)
    models: list[ModelCell] = field(default_factory=list)
    first_forwards: list[FirstForward] = field(default_factory=list)

    def runs_in_use(self) -> set[str]:
        tables = (rows for rows in vars(self).values() if isinstance(rows, list))
        return {row.run for rows in tables for row in rows}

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
            [_cell(**cell) for cell in document.get("steps", [])],
            [_model_cell(**cell) for cell in document.get("models", [])],
            [FirstForward(**row) for row in document.get("first_forwards", [])],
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


def _model_cell(forms: dict[str, Any], **stored: Any) -> ModelCell:
    return ModelCell(forms={name: ModelTime(**it) for name, it in forms.items()}, **stored)
