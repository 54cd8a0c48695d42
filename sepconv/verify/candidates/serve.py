"""The child process: it loads the candidate, and answers each trial with an outcome."""

import faulthandler
import fcntl
import logging
import multiprocessing
import os
import resource
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any, NamedTuple

import ninja
import torch

from sepconv.problem_file import load_problem
from sepconv.python_file import importing_beside, one_line
from sepconv.verify.candidates.candidate import (
    Candidate,
    failure_of,
    is_cuda_fault,
    is_out_of_memory,
)
from sepconv.verify.candidates.checks import check_trial
from sepconv.verify.candidates.processes import kill_session
from sepconv.verify.candidates.trial import CannotVerify, Failure, Passed, Refusal

BUILD = "a build"
_MAX_THREADS = 4  # more only slow a small case down


class Setup(NamedTuple):
    candidate: Path
    problem: Path
    device: str


class Step(NamedTuple):
    """What the child does from now on: a step of the candidate, BUILD, or None for our own work."""

    name: str | None


def serve_forked(address: str, log: Path, environment: Mapping[str, str]) -> None:
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    # As in a script. Under the inherited method, a killed child's locks would be reported as leaks.
    multiprocessing.set_start_method("fork", force=True)
    parent = multiprocessing.parent_process()
    assert parent is not None
    if os.fork() == 0:  # a thread could not do this while a hung candidate holds the GIL
        parent.join()
        kill_session(os.getsid(0))
        os._exit(0)
    serve(address)


def serve(address: str) -> None:
    faulthandler.enable(all_threads=False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    torch.set_num_threads(min(_MAX_THREADS, torch.get_num_threads()))
    with Client(address) as connection, suppress(EOFError, ConnectionError):
        setup: Setup = connection.recv()
        watch = partial(_watch, connection, [None])
        _prepare_builds(watch)
        loaded: list[Candidate] = []

        def load() -> Passed:
            problem, device = load_problem(setup.problem), torch.device(setup.device)
            loaded.append(Candidate(setup.candidate, problem, device, watch))
            return Passed()

        with importing_beside(setup.candidate):
            connection.send(_outcome(load))
            while loaded:
                connection.send(_outcome(partial(check_trial, loaded[0], connection.recv())))
                if torch.cuda.is_initialized():
                    with suppress(RuntimeError):  # the outcome has reported a broken context
                        torch.cuda.empty_cache()


def _outcome(attempt: Callable[[], Passed]) -> object:
    try:
        return attempt()
    except (Failure, Refusal) as outcome:
        return type(outcome)(*outcome.args)  # without the traceback, which holds tensors
    except Exception as error:
        if is_cuda_fault(error) or is_out_of_memory(error):
            return failure_of(error, one_line(error))
        return CannotVerify(f"the check itself went wrong:\n{traceback.format_exc()}")


@contextmanager
def _watch(connection: Connection, steps: list[str | None], step: str) -> Iterator[None]:
    steps.append(step)
    connection.send(Step(step))
    try:
        yield
    finally:
        steps.pop()
        connection.send(Step(steps[-1]))


def _prepare_builds(watch: Callable[[str], Any]) -> None:
    # Importing it starts the CUDA driver, which the fork server must never do.
    logging.disable(logging.WARNING)  # that there is no GPU
    from torch.utils import cpp_extension

    logging.disable(logging.NOTSET)
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), ninja.BIN_DIR])
    for name in ("load", "load_inline"):
        setattr(cpp_extension, name, watch(BUILD)(getattr(cpp_extension, name)))
    if hasattr(cpp_extension, "FileBaton"):
        cpp_extension.FileBaton = _FolderLock  # type: ignore[misc,assignment,unused-ignore]


class _FolderLock:
    """Older PyTorch's lock is a file, which would outlive a killed build and hang the next."""

    def __init__(self, path: str) -> None:
        self._folder = Path(path).parent

    def try_acquire(self) -> bool:
        self._descriptor = os.open(self._folder, os.O_RDONLY)
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        return True

    def release(self) -> None:
        os.close(self._descriptor)
