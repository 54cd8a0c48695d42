"""A benchmark run: it measures what is left of its share of the tasks, and saves as it goes."""

import math
import time
import traceback
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from sepconv.bench import store
from sepconv.bench.environment import digest
from sepconv.bench.gpu import Gpu
from sepconv.bench.markdown import counted
from sepconv.bench.progress import Progress, summary_of
from sepconv.bench.results import (
    OUT_OF_MEMORY,
    ModelCell,
    Results,
    Row,
    Run,
    failures_of,
    flags_of,
    is_wrong,
)
from sepconv.bench.tasks import LayerTask, ModelTask, Task
from sepconv.bench.team import Team
from sepconv.bench.wall_clock import synchronize
from sepconv.bench.workers import OUT_OF_TIME, Failure, failure_of


@dataclass(frozen=True)
class Settings:
    folder: Path
    restart: bool = False
    time_limit: float | None = None  # seconds
    workers: int | None = None  # for whole models
    commit: str | None = None  # in place of the one that git knows


class Outcome(NamedTuple):
    """Counts over the whole team, and over the interrupted runs that this one resumed."""

    wrong: int = 0
    failed: int = 0
    too_large: int = 0
    flagged: int = 0
    postponed: int = 0  # by the time limit


def run_tasks(tasks: Sequence[Task], gpu: Gpu, team: Team, settings: Settings) -> Outcome:
    deadline = time.monotonic() + (settings.time_limit or math.inf)
    run = gpu.start_run()
    # Results of other code or other libraries must not pass for part of this run.
    setup = run.source, run.versions, run.driver, run.tuning, run.seed
    work = digest((setup, [(it.table, it.key, it.details) for it in tasks]))
    rank = team.rank if team.size > 1 else None
    run = replace(run, commit=settings.commit or run.commit, rank=rank, unfinished=work)

    # This also finds a damaged file or a read-only folder before anything is measured.
    with store.updating(settings.folder, gpu.name) as results:
        if settings.restart:
            store.mark_finished(results, work)
        earlier = store.unfinished_part(results, work)
    share = _Share(team.share(tasks, gpu.name), gpu, run, settings, deadline)
    left = share.resume(earlier)
    share.measure_layers([it for it in left if isinstance(it, LayerTask)])
    with team.turn():  # work on other cores would disturb the host's times
        share.measure_the_rest([it for it in left if not isinstance(it, LayerTask)])

    outcome = Outcome(**sum(team.gather(share.counts), Counter[str]()))
    part = store.unfinished_part(store.stored_results(settings.folder, gpu.name), work)
    _collect(part, work, team, settings.folder, is_complete=not outcome.postponed)
    return outcome


def _collect(part: Results, work: str, team: Team, folder: Path, is_complete: bool) -> None:
    """The leader takes in every process's rows, since other hosts may have other folders."""
    parts = team.gather((part, work))
    for other, its_work in parts if team.leads else [(part, work)]:
        with store.updating(folder, other.gpu) as results:
            for table, row in other.rows() if other is not part else ():
                store.add_row(results, table, row, other.runs[row.run])
            if is_complete:
                store.mark_finished(results, its_work)
    team.wait()


class _Share:
    """The tasks of one process."""

    def __init__(
        self, tasks: Sequence[Task], gpu: Gpu, run: Run, settings: Settings, deadline: float
    ) -> None:
        self.counts = Counter[str]()  # by field of Outcome
        self._tasks, self._gpu, self._run = tasks, gpu, run
        self._settings, self._deadline = settings, deadline
        self._progress = Progress(len(tasks), run.rank)
        self._progress.say(f"{gpu.name}: {run.bandwidth / 1e12:.2f} TB/s")
        if run.flags:
            self._progress.say(f"FLAGGED: the GPU was already {run.load_percent}% busy")
        if run.driver is None:
            self._progress.say("NVML does not answer, so throttling and sharing are unknown")
        if run.tuning:
            self._progress.say("auto follows a tuning table; `sepconv tune --list` shows it")

    def resume(self, earlier: Results) -> list[Task]:
        """Returns the tasks that are left."""
        left = []
        for task in self._tasks:
            if rows := task.rows_in(earlier):
                self._progress.done += 1
                self._count(rows)
            else:
                left.append(task)
        if self._progress.done:
            began = min(run.started for run in earlier.runs.values())
            self._progress.say(f"Resuming the run of {began}; --restart would measure it all again")
        return left

    def measure_layers(self, tasks: Sequence[LayerTask]) -> None:
        if tasks:
            self._progress.say(f"Building the kernels for {counted(len(tasks), 'row')}")
            self._gpu.build(tasks, self._deadline)
        for task in tasks:
            self._measure(task)

    def measure_the_rest(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            if not isinstance(task, ModelTask):
                self._measure(task)
        if models := [it for it in tasks if isinstance(it, ModelTask)]:
            self._progress.say(f"Preparing {counted(len(models), 'job')} on whole models")
            limits = self._settings.workers, self._deadline
            for task, result in self._gpu.measure_models(models, self._run, *limits):
                self._record(task, result)

    def _measure(self, task: Task) -> None:
        result: list[Row] | Failure
        try:
            is_late = time.monotonic() >= self._deadline
            result = OUT_OF_TIME if is_late else self._gpu.measure(task, self._run)
        except Exception as error:
            synchronize()  # this ends the run if the error has spoiled the process's GPU context
            traceback.print_exc()
            result = failure_of(error)
        self._record(task, result)

    def _record(self, task: Task, result: list[Row] | Failure) -> None:
        if result == OUT_OF_TIME:
            self.counts["postponed"] += 1
        elif isinstance(result, Failure):  # a stored result stays
            self.counts["failed"] += 1
            self._progress.advance(task, f"not measured: {result.reason}")
        else:
            with store.updating(self._settings.folder, self._gpu.name) as results:
                added = [store.add_row(results, task.table, row, self._run) for row in result]
            self._count(result)
            note = "" if all(added) else "; it keeps its result from an earlier run"
            self._progress.advance(task, summary_of(result) + note)

    def _count(self, rows: Sequence[Row]) -> None:
        for row in rows:
            failures = failures_of(row)
            self.counts["wrong"] += sum(map(is_wrong, failures))
            self.counts["too_large"] += OUT_OF_MEMORY.failure in failures
            self.counts["flagged"] += bool(flags_of(row))
            if isinstance(row, ModelCell):  # a variant may refuse a layer, but no form a model
                self.counts["failed"] += sum(not is_wrong(it) for it in failures)
