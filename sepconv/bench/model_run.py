"""A run of the whole-model benchmark."""

import itertools
import math
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from sepconv.bench.model_jobs import FORMS, FirstForwardJob, ModelJob
from sepconv.bench.results import FirstForward, ModelCell, put
from sepconv.bench.run import count_wrong, start_run
from sepconv.bench.workers import Failure, run_jobs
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
_WORKER_BYTES = 4 * 2**30  # of GPU memory, on average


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


def run_models(
    jobs: Sequence[ModelJob], folder: Path, workers: int | None, time_limit: float | None
) -> tuple[int, int]:
    """Saves after every job. Returns how many results were wrong, and how many are missing."""
    start = time.monotonic()
    results, path, run = start_run(folder)
    torch.cuda.empty_cache()
    jobs = [replace(job, run=run.started) for job in jobs]
    wrong = missing = 0
    for job, result in _results(jobs, workers or _most_workers(), start + (time_limit or math.inf)):
        if isinstance(result, Failure):  # a stored result stays
            missing += 1
            text = f"not measured: {result.reason}"
        elif isinstance(result, FirstForward):
            put(results.first_forwards, result)
            text = f"{result.seconds} s"
        else:
            put(results.models, result)
            wrong += count_wrong(result.forms.values())
            missing += sum(it.ms is None for it in result.forms.values())
            text = _times(result)
        results.save(path)
        print(f"[{time.monotonic() - start:.0f} s] {job}: {text}", flush=True)
    return wrong, missing


def _results(jobs: Sequence[ModelJob], workers: int, deadline: float) -> Iterator[tuple[Any, Any]]:
    first = (FIRST_FORWARD_MODEL, "inference", "eager")
    if job := next((it for it in jobs if (it.name, it.task, it.mode) == first), None):
        with tempfile.TemporaryDirectory() as cache:
            cold = [FirstForwardJob(job, form, cache) for form in FORMS["inference"]]
            yield from run_jobs(cold, len(cold), deadline)
    yield from run_jobs(jobs, workers, deadline)


def _most_workers() -> int:
    free, _ = torch.cuda.mem_get_info()
    return max(1, min(os.cpu_count() or 1, free // _WORKER_BYTES))


def _times(cell: ModelCell) -> str:
    return ", ".join(f"{form} {it.failure or f'{it.ms} ms'}" for form, it in cell.forms.items())
