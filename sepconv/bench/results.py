"""The stored results of one GPU model. docs/benchmark.md describes the format."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sepconv.bench.decoding import decode
from sepconv.files import ORDINARY, json_name, publish
from sepconv.problem import Problem

FORMAT = 1
WRONG = "wrong result"  # how the failure of a check starts
BUSY_PERCENT = 10  # a desktop alone stays below this load
UNSTEADY_SPREAD = 0.1  # a quiet host stays below this

Key = tuple[object, ...]


class ResultsError(Exception):
    """Results cannot be read, or cannot be used as asked."""


@dataclass(frozen=True)
class Run:
    """One process's visit to one GPU. None stands for something that was not recorded."""

    started: str
    versions: dict[str, str]
    bandwidth: float  # bytes per second
    commit: str | None = None
    source: str | None = None  # a digest of sepconv's code
    seed: int | None = None
    tuning: str | None = None  # a digest of the tuning table that `auto` followed, or ""
    architecture: int | None = None
    driver: str | None = None
    max_sm_mhz: int | None = None
    max_memory_mhz: int | None = None
    power_limit_watts: int | None = None
    load_percent: int | None = None  # of the GPU, before the run began
    rank: int | None = None  # under torchrun
    unfinished: str | None = None  # until it is complete, a digest of the work that it belongs to

    @property
    def key(self) -> str:
        return self.started if self.rank is None else f"{self.started} rank {self.rank}"

    @property
    def flags(self) -> list[str]:
        return ["busy GPU"] if (self.load_percent or 0) >= BUSY_PERCENT else []


@dataclass(frozen=True)
class Conditions:
    """The GPU's state as a measurement ended. None stands for unknown."""

    sm_mhz: int | None = None
    memory_mhz: int | None = None
    throttled: list[str] | None = None  # the causes
    shared: bool | None = None  # with another process

    @property
    def flags(self) -> list[str]:
        return [*(self.throttled or []), *(["shared GPU"] if self.shared else [])]


@dataclass(frozen=True)
class Measurement:
    """Either a time, or the reason why there is none."""

    us: float | None = None
    spread: float | None = None
    peak_bytes: int | None = None
    kernels: list[str] = field(default_factory=list)  # "torch" stands for a hand-over
    error: float | None = None  # the largest error of any element, as a share of its bound
    failure: str | None = None
    conditions: Conditions = Conditions()


OUT_OF_MEMORY = Measurement(failure="out of memory")


@dataclass(frozen=True)
class Work:
    """What the forward pass of a layer has to do."""

    operator: str
    bytes_moved: int
    multiply_adds: int

    @staticmethod
    def of(problem: Problem) -> "Work":
        multiply_adds = problem.depthwise_multiply_adds + problem.pointwise_multiply_adds
        return Work(problem.operator, problem.bytes_moved, multiply_adds)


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
    work: Work | None = None
    options: str | None = None  # what `layer` leaves out

    @property
    def key(self) -> tuple[str, str, str]:
        return self.group, self.name, self.config

    @property
    def peer_us(self) -> float | None:
        return min((peer.us for peer in self.peers.values() if peer.us), default=None)

    @property
    def auto(self) -> Measurement:
        return self.variants.get("auto", Measurement())

    @property
    def measurements(self) -> dict[str, Measurement]:
        return self.peers | self.variants

    def has_layer_of(self, other: "Cell") -> bool:
        """A name does not tell, since a workload file may have been edited."""
        options = {self.options, other.options} - {None}
        return self.layer == other.layer and len(options) < 2


@dataclass(frozen=True)
class EagerCall:
    run: str
    layer: str
    interface: str
    sepconv_us: float
    torch_us: float
    spread: float | None = None  # of sepconv's time
    conditions: Conditions = Conditions()

    @property
    def key(self) -> Key:
        return self.layer, self.interface


@dataclass(frozen=True)
class FirstCall:
    run: str
    name: str
    cold_ms: float
    cached_ms: float
    conditions: Conditions = Conditions()

    @property
    def key(self) -> Key:
        return (self.name,)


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
    conditions: Conditions = Conditions()

    @property
    def key(self) -> Key:
        return self.name, self.config, self.batch, self.task, self.mode, self.image

    @property
    def plain(self) -> ModelTime:
        return self.forms.get("plain", ModelTime())


@dataclass(frozen=True)
class FirstForward:
    run: str
    name: str
    config: str
    batch: int
    form: str
    seconds: float
    conditions: Conditions = Conditions()

    @property
    def key(self) -> Key:
        return self.name, self.config, self.batch, self.form


Row = Cell | EagerCall | FirstCall | ModelCell | FirstForward


def put[AnyRow: Row](rows: list[AnyRow], row: AnyRow) -> None:
    """Replaces the earlier measurement of this row, and leaves all others."""
    by_key: dict[Key, AnyRow] = {it.key: it for it in rows}
    by_key[row.key] = row
    rows[:] = by_key.values()


def conditions_of(row: Row) -> list[Conditions]:
    if isinstance(row, Cell):
        return [it.conditions for it in row.measurements.values() if it.us]
    return [row.conditions]


def flags_of(row: Row) -> list[str]:
    flags = sorted({flag for it in conditions_of(row) for flag in it.flags})
    is_unsteady = any(it and it > UNSTEADY_SPREAD for it in _host_spreads(row))
    return flags + ["unsteady host"] * is_unsteady


def _host_spreads(row: Row) -> list[float | None]:
    if isinstance(row, ModelCell):
        return [it.spread for it in row.forms.values()]
    return [row.spread] if isinstance(row, EagerCall) else []


def failures_of(row: Row) -> list[str]:
    if isinstance(row, Cell):
        return [it.failure for it in row.measurements.values() if it.failure]
    if isinstance(row, ModelCell):
        return [it.failure for it in row.forms.values() if it.failure]
    return []


def is_wrong(failure: str | None) -> bool:
    return (failure or "").startswith(WRONG)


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

    @property
    def tables(self) -> dict[str, list[Any]]:
        return {name: rows for name, rows in vars(self).items() if isinstance(rows, list)}

    def rows(self) -> Iterator[tuple[str, Row]]:
        """Each with the name of its table."""
        return ((name, row) for name, rows in self.tables.items() for row in rows)

    def runs_in_use(self) -> set[str]:
        return {row.run for _, row in self.rows()}

    def save(self, path: Path) -> None:
        """A row takes one line, so a diff shows which rows a run replaced."""

        def text(value: object) -> str:
            return json.dumps(value, default=vars)

        runs = (f"\n{text(key)}: {text(self.runs[key])}" for key in sorted(self.runs_in_use()))
        members = [f'"format": {FORMAT}', f'"gpu": {text(self.gpu)}']
        members.append(f'"runs": {{{",".join(runs)}\n}}')
        for name, rows in self.tables.items():
            members.append(f'"{name}": [' + ",".join(f"\n{text(it)}" for it in rows) + "\n]")
        path.parent.mkdir(parents=True, exist_ok=True)
        publish(path, ("{\n" + ",\n".join(members) + "\n}\n").encode(), mode=ORDINARY)


def results_path(folder: Path, gpu: str) -> Path:
    return folder / json_name(gpu)


def load_results(path: Path) -> Results:
    try:
        document = json.loads(path.read_bytes())
        if not isinstance(document, dict) or "format" not in document:
            raise ValueError("it has no 'format'")
        if (found := document.pop("format")) != FORMAT:
            raise ResultsError(
                f"{path} has format {found!r}, and this sepconv reads format {FORMAT}"
            )
        results = decode(Results, document)
        if unknown := results.runs_in_use() - results.runs.keys():
            raise ValueError(f"rows belong to runs that are not listed: {sorted(unknown)}")
        return results
    except (ValueError, RecursionError) as error:
        raise ResultsError(f"{path} is not a sepconv results file: {error}") from error
