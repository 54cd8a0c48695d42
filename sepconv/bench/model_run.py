"""Which whole models are measured, and in how many processes."""

import itertools
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sepconv.bench.model_jobs import FORMS, FirstForwardJob, ModelJob
from sepconv.bench.results import FirstForward, ModelCell
from sepconv.bench.workers import Failure, most_workers, run_jobs
from sepconv.request import Pair

MODELS = (
    "mobilenetv1_100",
    "mobilenetv2_100",
    "efficientnet_b0",
    "convnext_tiny",
    "legacy_xception",
)
CONFIGS = ("float32/nchw", "bfloat16/nhwc")
BATCHES = (1, 64)
FIRST_FORWARD_MODEL = "mobilenetv2_100"


def model_jobs(
    names: Sequence[str],
    configs: Sequence[str],
    batches: Sequence[int],
    tasks: Sequence[str],
    modes: Sequence[str],
    size: Pair | None,
) -> list[ModelJob]:
    """A wave is as slow as its slowest job, so jobs of one mode and task are neighbours."""
    every = itertools.product(modes, tasks, sorted(batches, reverse=True), configs, names)
    return [
        ModelJob(name, config, batch, task, mode, size)
        for mode, task, batch, config, name in dict.fromkeys(every)
    ]


def first_forward_jobs(jobs: Sequence[ModelJob]) -> list[FirstForwardJob]:
    """measure_first_forwards() gives them their cache folder."""
    wanted = (FIRST_FORWARD_MODEL, "inference", "eager")
    job = next((it for it in jobs if (it.name, it.task, it.mode) == wanted), None)
    return [FirstForwardJob(job, form, cache="") for form in FORMS["inference"]] if job else []


def measure_models(
    jobs: Sequence[ModelJob], run: str, workers: int | None, deadline: float
) -> Iterator[tuple[ModelJob, ModelCell | Failure]]:
    given = {replace(job, run=run): job for job in jobs}
    for job, result in run_jobs(list(given), workers or most_workers(), deadline):
        yield given[job], result


def measure_first_forwards(
    jobs: Sequence[FirstForwardJob], run: str, deadline: float
) -> Iterator[tuple[FirstForwardJob, FirstForward | Failure]]:
    with tempfile.TemporaryDirectory() as cache:
        given = {replace(it, job=replace(it.job, run=run), cache=cache): it for it in jobs}
        for job, result in run_jobs(list(given), len(given), deadline):
            yield given[job], result
