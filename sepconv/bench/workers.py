"""Processes that prepare their jobs side by side, and then measure one at a time."""

import multiprocessing
import os
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import torch


class Job(Protocol):
    def prepare(self) -> Callable[[], object]:
        """Does all that may run beside other jobs, and returns the measurement to be made alone."""


class Failure(NamedTuple):
    reason: str


OUT_OF_MEMORY, OUT_OF_TIME = Failure("out of memory"), Failure("out of time")
_LONGEST_WAIT = 86_400  # seconds; poll() overflows on far larger ones
_EXIT_SECONDS = 5
_WORKER_BYTES = 4 * 2**30  # of GPU memory, on average


def failure_of(error: Exception) -> Failure:
    # The compilers wrap the error in types of their own.
    if "out of memory" in str(error):
        return OUT_OF_MEMORY
    return Failure(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")


def most_workers() -> int:
    free, _ = torch.cuda.mem_get_info()
    return max(1, min(os.cpu_count() or 1, free // _WORKER_BYTES))


def run_jobs[AnyJob: Job](
    jobs: Sequence[AnyJob], count: int, deadline: float
) -> Iterator[tuple[AnyJob, Any]]:
    """Yields each job with its result or a Failure, in waves of `count` jobs.

    Nothing is prepared after the deadline, a time.monotonic(). A job that runs out of memory is
    tried again among fewer others.
    """
    count = min(count, len(jobs))
    workers = [_Worker(max(1, (os.cpu_count() or 1) // count)) for _ in range(count)]
    starved = []
    try:
        for first in range(0, len(jobs), count):
            wave = jobs[first : first + count]
            for job, result in zip(wave, _run_wave(wave, workers, deadline), strict=True):
                if result == OUT_OF_MEMORY and count > 1:
                    starved.append(job)
                else:
                    yield job, result
        # Python warns of the semaphores that a killed process leaves, so they may end themselves.
        for worker in workers:
            worker.hang_up()
        for worker in workers:
            worker.stop(_EXIT_SECONDS)
    finally:
        for worker in workers:
            worker.stop()
    if starved:
        yield from run_jobs(starved, count // 2, deadline)


def _run_wave(jobs: Sequence[Job], workers: Sequence["_Worker"], deadline: float) -> Iterator[Any]:
    if time.monotonic() >= deadline:
        yield from [OUT_OF_TIME] * len(jobs)
        return
    workers = workers[: len(jobs)]
    for worker, job in zip(workers, jobs, strict=True):
        worker.send(job)
    failures = [worker.reply(deadline) for worker in workers]
    for worker, failure in zip(workers, failures, strict=True):
        if failure is None:
            worker.send("measure")
        yield failure or worker.reply(float("inf"))


class _Worker:
    """It is replaced after a failure, since a CUDA error spoils a process for good."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._process: Any = None

    def send(self, message: object) -> None:
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(
                target=_serve, args=(theirs, self._threads), daemon=True
            )
            self._process.start()
            theirs.close()
        with suppress(ConnectionError):  # reply() reports it
            self._pipe.send(message)

    def reply(self, deadline: float) -> Any:
        try:
            wait = min(max(0, deadline - time.monotonic()), _LONGEST_WAIT)
            reply = self._pipe.recv() if self._pipe.poll(wait) else OUT_OF_TIME
        except (EOFError, ConnectionError):
            self._process.join()
            reply = Failure(f"the process ended with status {self._process.exitcode}")
        if isinstance(reply, Failure):
            self.stop()
        return reply

    def hang_up(self) -> None:
        if self._process is not None:
            self._pipe.close()

    def stop(self, patience: float = 0) -> None:
        if self._process is not None:
            self._process.join(patience)
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None


def _serve(pipe: Any, threads: int) -> None:
    from torch._inductor import config

    torch.set_num_threads(threads)
    config.compile_threads = threads
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):  # the run is over
        while True:
            job = pipe.recv()
            try:
                result = _carry_out(job, pipe)
            except EOFError:
                raise
            except Exception as error:
                traceback.print_exc()
                result = failure_of(error)
            pipe.send(result)


def _carry_out(job: Job, pipe: Any) -> object:
    measure = job.prepare()
    pipe.send(None)
    pipe.recv()
    return measure()
