"""The pieces of a run: what is shared among GPUs, and skipped when a run resumes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from sepconv.bench.model_jobs import FirstForwardJob, ModelJob
from sepconv.bench.model_run import first_forward_jobs
from sepconv.bench.results import Key, Results, Row
from sepconv.bench.workloads import Workload


@dataclass(frozen=True)
class Task:
    table: str  # of the results
    key: Key  # how the keys of its rows start
    title: str

    @property
    def details(self) -> object:
        """What else decides the measurement, in a form that prints alike in every process."""
        return None

    def rows_in(self, results: Results) -> list[Row]:
        return [row for row in results.tables[self.table] if row.key[: len(self.key)] == self.key]


@dataclass(frozen=True)
class LayerTask(Task):
    """It is timed on the device. All other tasks are timed by the host's clock."""

    workload: Workload
    config: str

    @property
    def is_step(self) -> bool:
        return self.table == "steps"

    @property
    def details(self) -> object:
        case = self.workload.case
        return case.shapes(), case.options, case.placements


@dataclass(frozen=True)
class ModelTask(Task):
    job: ModelJob | FirstForwardJob

    @property
    def details(self) -> object:
        return self.job


HOST_TASKS = (Task("eager_calls", (), "calls from Python"), Task("first_calls", (), "first calls"))


def layer_tasks(
    workloads: Sequence[Workload], configs: Sequence[str], step: bool = False
) -> list[Task]:
    table, suffix = ("steps", " step") if step else ("cells", "")
    return [
        LayerTask(table, (it.group, it.name, config), f"{it.name} {config}{suffix}", it, config)
        for config, it in product(dict.fromkeys(configs), workloads)
    ]


def model_tasks(jobs: Sequence[ModelJob]) -> list[Task]:
    tasks: list[Task] = []
    for first in first_forward_jobs(jobs):
        key: Key = first.job.name, first.job.config, first.job.batch, first.form
        tasks.append(ModelTask("first_forwards", key, str(first), first))
    for job in jobs:
        key = job.name, job.config, job.batch, job.task, job.mode
        tasks.append(ModelTask("models", key, str(job), job))
    return tasks
