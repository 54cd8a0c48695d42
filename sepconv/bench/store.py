"""A folder of results files, which several processes may change."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from sepconv.bench.results import (
    OUT_OF_MEMORY,
    Cell,
    Results,
    ResultsError,
    Row,
    Run,
    failures_of,
    is_wrong,
    load_results,
    put,
    results_path,
)
from sepconv.files import locked


def results_files(path: Path) -> list[Path]:
    """A folder's files, or else the file itself. There is at least one."""
    if not (files := _files_in(path) if path.is_dir() else [path]):
        raise ResultsError(f"{path} holds no results file")
    return files


def _files_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.json"))


def load_folder(folder: Path) -> dict[str, Results]:
    """By the stem of each file, which also names its page and its charts."""
    return {source.stem: load_results(source) for source in _files_in(folder)}


def stored_results(folder: Path, gpu: str) -> Results:
    path = results_path(folder, gpu)
    return load_results(path) if path.exists() else Results(gpu)


@contextmanager
def updating(folder: Path, gpu: str) -> Iterator[Results]:
    """The file is read again each time, since another process may have added to it."""
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        results = stored_results(folder, gpu)
        yield results
        if results.runs_in_use():
            results.save(results_path(folder, gpu))


def add_row(results: Results, table: str, row: Row, run: Run) -> bool:
    """False if the stored row stays: a GPU that is full today must not erase earlier times."""
    rows = results.tables[table]
    if any(it.key == row.key and _is_starved_repeat(row, it) for it in rows):
        return False
    results.runs[row.run] = run
    put(rows, row)
    return True


def _is_starved_repeat(new: Row, old: Row) -> bool:
    if not (isinstance(new, Cell) and isinstance(old, Cell)) or not new.has_layer_of(old):
        return False
    starved, was_starved = (OUT_OF_MEMORY in it.measurements.values() for it in (new, old))
    return starved and not was_starved and not any(map(is_wrong, failures_of(new)))


def merge_files(folder: Path, sources: Sequence[Path]) -> list[tuple[Path, int]]:
    """Of two measurements of a row, the later stays. Returns how many rows each file gave."""
    loaded = [(source, load_results(source)) for source in sources]  # all, or nothing
    counts = []
    for source, other in loaded:
        with updating(folder, other.gpu) as results:
            times = {(name, it.key): results.runs[it.run].started for name, it in results.rows()}
            taken = sum(
                add_row(results, name, row, other.runs[row.run])
                for name, row in other.rows()
                if other.runs[row.run].started > times.get((name, row.key), "")
            )
            # A run that was taken in half done may have been completed since.
            for key in results.runs.keys() & other.runs.keys():
                if not other.runs[key].unfinished:
                    results.runs[key] = replace(results.runs[key], unfinished=None)
        counts.append((source, taken))
    return counts


def unfinished_part(results: Results, work: str) -> Results:
    """The rows that runs of this work have measured since it was last complete."""
    runs = {key: run for key, run in results.runs.items() if run.unfinished == work}
    part = Results(results.gpu, runs)
    for table, row in results.rows():
        if row.run in runs:
            part.tables[table].append(row)
    return part


def mark_finished(results: Results, work: str) -> None:
    for key, run in unfinished_part(results, work).runs.items():
        results.runs[key] = replace(run, unfinished=None)
