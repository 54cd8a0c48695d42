"""All that a run asks of a real GPU."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

import torch

from sepconv.bench import environment, model_run
from sepconv.bench.conditions import gpu_uuid, read_conditions, read_setup
from sepconv.bench.host_times import measure_eager_calls, measure_first_calls
from sepconv.bench.measure import measure_cell, variants_for
from sepconv.bench.model_jobs import FirstForwardJob, ModelJob
from sepconv.bench.results import Row, Run
from sepconv.bench.step import measure_step, step_plans
from sepconv.bench.tasks import LayerTask, ModelTask, Task
from sepconv.bench.timing import measure_bandwidth
from sepconv.bench.warming import warm_peers
from sepconv.bench.workers import Failure, most_workers
from sepconv.bench.workloads import SEED
from sepconv.errors import UnsupportedError
from sepconv.plan import Plan
from sepconv.runtime.source import instantiation
from sepconv.tuning.table import read_table, table_path
from sepconv.variants import plans_for_any_batch, plans_of
from sepconv.verify.check import backend_of

_HOST_TIMES: dict[str, Callable[[str], Sequence[Row]]] = {
    "eager_calls": measure_eager_calls,
    "first_calls": measure_first_calls,
}


class Gpu:
    def __init__(self) -> None:
        self.name = torch.cuda.get_device_name()
        self.uuid = gpu_uuid()
        self._setup = read_setup()
        self._limits = backend_of(torch.device("cuda")).limits

    def start_run(self) -> Run:
        tuned = read_table(table_path(self._limits.name))
        return Run(
            datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S UTC"),
            environment.versions(),
            round(measure_bandwidth(), -9),
            commit=environment.commit(),
            source=environment.source_digest(),
            seed=SEED,
            tuning=environment.digest(tuned) if tuned else "",
            architecture=self._limits.architecture,
            **self._setup,
        )

    def build(self, tasks: Sequence[LayerTask], deadline: float) -> None:
        """Fills the disk caches on every core, so that no measurement waits for a compiler."""
        from sepconv.runtime import nvrtc

        sources = {instantiation(plan) for task in tasks for plan in self._plans(task)}
        pool = ThreadPoolExecutor(os.cpu_count())
        try:
            cubins = pool.map(partial(nvrtc.cubin, architecture=self._limits.architecture), sources)
            warm_peers(tasks, most_workers(), deadline, "cuda")
            list(cubins)
        finally:
            pool.shutdown(cancel_futures=True)

    def _plans(self, task: LayerTask) -> list[Plan]:
        if task.is_step:
            return step_plans(task.workload, task.config, self._limits)
        problem = task.workload.problem(task.config, self._limits.has_tensor_cores)
        plans = plans_for_any_batch(problem, self._limits)
        for variant in variants_for(task.workload, task.config):
            with suppress(UnsupportedError):
                plans += plans_of(variant, problem, self._limits)
        return plans

    def measure(self, task: Task, run: Run) -> list[Row]:
        if isinstance(task, LayerTask):
            measure = measure_step if task.is_step else measure_cell
            return [measure(task.workload, task.config, run)]
        torch.cuda.empty_cache()  # these run in other processes
        return [_with_conditions(row) for row in _HOST_TIMES[task.table](run.key)]

    def measure_models(
        self, tasks: Sequence[ModelTask], run: Run, workers: int | None, deadline: float
    ) -> Iterator[tuple[Task, list[Row] | Failure]]:
        def named(results: Iterator[tuple[Any, Any]]) -> Iterator[tuple[Task, list[Row] | Failure]]:
            for job, it in results:
                yield by_job[job], it if isinstance(it, Failure) else [_with_conditions(it)]

        torch.cuda.empty_cache()
        by_job = {task.job: task for task in tasks}
        if first := [job for job in by_job if isinstance(job, FirstForwardJob)]:
            yield from named(model_run.measure_first_forwards(first, run.key, deadline))
        if jobs := [job for job in by_job if isinstance(job, ModelJob)]:
            yield from named(model_run.measure_models(jobs, run.key, workers, deadline))


def open_gpu() -> Gpu | None:
    return Gpu() if torch.cuda.is_available() else None


def _with_conditions(row: Any) -> Row:
    noted: Row = replace(row, conditions=read_conditions())
    return noted
