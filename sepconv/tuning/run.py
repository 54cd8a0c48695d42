"""A tuning run: a contest for each distinct problem, with the result saved as it comes."""

import itertools
import json
import os
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from sepconv.bench.floor import floor_us
from sepconv.bench.timing import measure_bandwidth, rotation
from sepconv.bench.workloads import Workload
from sepconv.dispatch import forget_routes
from sepconv.plan import DeviceLimits
from sepconv.problem import Problem
from sepconv.runtime.source import instantiation
from sepconv.tuning.contenders import Contender, contenders_for
from sepconv.tuning.contest import WRONG, Contest, Timer, Verdict, time_on_gpu
from sepconv.tuning.lookup import layer_key
from sepconv.tuning.table import PYTORCH, RULES, TWO_STAGES, Entry, read_table, store, table_path
from sepconv.variants import VARIANTS
from sepconv.verify.check import backend_of, tf32_set

Key = tuple[str, int]  # a layer and a batch size
CONTESTANTS = (*VARIANTS, PYTORCH)


@dataclass(frozen=True)
class Settings:
    variants: Collection[str] = CONTESTANTS  # what may challenge the rules' choice
    tf32: bool = True
    check_all: bool = False
    dry_run: bool = False
    log: Path | None = None


class Outcome(NamedTuple):
    wrong: int  # contenders
    skipped: int  # problems


class _Job(NamedTuple):
    workload: Workload
    config: str
    problem: Problem
    contenders: list[Contender]


def tune(
    workloads: Sequence[Workload],
    configs: Sequence[str],
    settings: Settings,
    device: torch.device,
    timer: Timer = time_on_gpu,
) -> Outcome:
    backend = backend_of(device)
    limits = backend.limits
    if not settings.dry_run:
        read_table(table_path(limits.name))  # a table that cannot be merged stops the run now
    if settings.log:
        settings.log.touch()  # as does a log that cannot be written
    jobs = _jobs(workloads, configs, settings, limits)
    bandwidth = measure_bandwidth() if settings.log and device.type == "cuda" else None
    winners: dict[Key, Contender] = {}

    def decide(job: _Job) -> Verdict:
        torch.manual_seed(0)
        inputs = rotation(job.workload.operands(job.config, device), job.problem)
        contenders = [_with_stages(contender, winners) for contender in job.contenders]
        contest = Contest(inputs, job.workload.case.options, backend, timer)
        return contest.decide(contenders, settings.check_all)

    wrong = 0
    with _building(jobs, device, limits) as builds, tf32_set(settings.tf32):
        for number, (key, job) in enumerate(jobs.items(), 1):
            heading = f"[{number}/{len(jobs)}] {job.workload.name} {job.config}"
            if any(_key(stage) not in winners for stage in _stages(job.problem)):
                print(f"{heading}: skipped, as one of its stages was", flush=True)
                continue
            wait(builds.get(key, []))
            try:
                verdict = decide(job)
            except torch.OutOfMemoryError:
                print(f"{heading}: skipped, out of memory", flush=True)
                continue
            winners[key] = verdict.winner
            if not settings.dry_run:
                store(limits.name, _entry(key, verdict))
                forget_routes()
            if settings.log:
                floor = bandwidth and floor_us(job.problem, bandwidth, limits.architecture)
                _log(settings.log, job, verdict, floor)
            wrong += sum((trial.failure or "").startswith(WRONG) for trial in verdict.trials)
            print(f"{heading}: {_summary(verdict)}", flush=True)
    return Outcome(wrong, len(jobs) - len(winners))


def _jobs(
    workloads: Sequence[Workload], configs: Sequence[str], settings: Settings, limits: DeviceLimits
) -> dict[Key, _Job]:
    """A separable layer comes after its stages, since it must beat the best that they can do."""
    jobs: dict[Key, _Job] = {}
    for config, whole in itertools.product(configs, workloads):
        for workload in (*whole.stages(), whole):
            problem = workload.problem(config, settings.tf32 and limits.has_tensor_cores)
            if _key(problem) not in jobs:
                contenders = contenders_for(problem, limits, settings.variants)
                jobs[_key(problem)] = _Job(workload, config, problem, contenders)
    return jobs


def _key(problem: Problem) -> Key:
    return layer_key(problem), problem.input.shape[0]


def _stages(problem: Problem) -> tuple[Problem, ...]:
    return problem.stages() if problem.operator == "separable" else ()


def _with_stages(contender: Contender, winners: dict[Key, Contender]) -> Contender:
    if contender.variant != TWO_STAGES:
        return contender
    return replace(contender, stages=tuple(winners[_key(it)] for it in contender.problem.stages()))


@contextmanager
def _building(
    jobs: dict[Key, _Job], device: torch.device, limits: DeviceLimits
) -> Iterator[dict[Key, list[Future[None]]]]:
    """Fills the disk cache on other threads, in the order of the jobs, while this one times."""
    if device.type != "cuda":
        yield {}
        return
    from sepconv.runtime import nvrtc

    def build(source: str) -> None:
        nvrtc.cubin(source, limits.architecture)

    sources = {
        key: [instantiation(it.plan) for it in job.contenders if it.plan]
        for key, job in jobs.items()
    }
    pool = ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) - 1))
    try:
        distinct = dict.fromkeys(itertools.chain(*sources.values()))
        futures = {source: pool.submit(build, source) for source in distinct}
        yield {key: [futures[source] for source in texts] for key, texts in sources.items()}
    finally:
        pool.shutdown(cancel_futures=True)


def _entry(key: Key, verdict: Verdict) -> Entry:
    # Kept rules are stored too, or this batch size would follow the entry of another.
    winner = verdict.winner
    choice = (
        (RULES, "", "") if verdict.keeps_rules else (winner.variant, winner.kernel, winner.tile)
    )
    return Entry(*key, *choice, round(verdict.us, 2), round(verdict.rules_us, 2))


def _summary(verdict: Verdict) -> str:
    rules = verdict.trials[0].contender.label
    lines = [
        f"keeps {rules}, {verdict.us:.1f} us"
        if verdict.keeps_rules
        else f"{verdict.winner.label}, {verdict.us:.1f} us, replaces {rules}, "
        f"{verdict.rules_us:.1f} us"
    ]
    lines += [f"  {it.contender.label}: {it.failure}" for it in verdict.trials if it.failure]
    return "\n".join(lines)


def _log(path: Path, job: _Job, verdict: Verdict, floor: float | None) -> None:
    layer, batch = _key(job.problem)
    trials = [
        {
            "variant": trial.contender.variant,
            "kernel": trial.contender.kernel,
            "tile": trial.contender.tile,
            "us": trial.us and round(trial.us, 2),
            "failure": trial.failure,
            "won": trial.contender is verdict.winner,
        }
        for trial in verdict.trials
    ]
    names = {"group": job.workload.group, "name": job.workload.name, "config": job.config}
    line = {**names, "layer": layer, "batch": batch, "floor_us": floor, "trials": trials}
    with path.open("a", encoding="utf-8") as log:
        print(json.dumps(line), file=log)
