"""The parent's side of the child process, which is replaced whenever a candidate ruins it."""

import multiprocessing
import os
import socket
import tempfile
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple, Self

from sepconv.verify.candidates import serve
from sepconv.verify.candidates.processes import describe_end, kill_session
from sepconv.verify.candidates.trial import FATAL, CannotVerify, Failure, Outcome, Passed, Trial

_POLL_SECONDS = 0.1
_EXIT_SECONDS = 10
_OWN_WORK_SECONDS = 600
_LOG_TAIL_BYTES = 12_000


class Limits(NamedTuple):
    """In seconds."""

    step: float = 40  # for the import, a constructor or a call, without its builds
    build: float = 600


class Worker:
    def __init__(self, setup: serve.Setup, limits: Limits) -> None:
        self._setup, self._limits = setup, limits
        self._folder = tempfile.TemporaryDirectory(prefix="sepconv-")
        self._log = Path(self._folder.name, "log")
        self._connection: Connection | None = None
        self._pid: int | None = None
        self.history: list[Trial] = []  # of the latest process

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._folder.cleanup()

    def load(self) -> Outcome:
        """Starts a fresh process, and imports the candidate there."""
        self.stop()
        self.history = []
        self._log.write_bytes(b"")
        self._connect()
        outcome = self._ask(self._setup)
        if not isinstance(outcome, Passed):
            self.stop()
        return outcome

    def run(self, trial: Trial) -> Outcome:
        if self._connection is None and not isinstance(loading := self.load(), Passed):
            return loading
        self.history.append(trial)
        return self._ask(trial)

    def stop(self) -> None:
        if self._pid is not None:
            kill_session(self._pid)
            self._kill()
            self._pid = None
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _start(self, address: str, environment: dict[str, str]) -> int:
        # A server that has imported PyTorch, and never touches CUDA, makes a new child cheap.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([serve.__name__])
        self._process = context.Process(
            target=serve.serve_forked, args=(address, self._log, environment)
        )
        self._process.start()
        assert self._process.pid is not None
        return self._process.pid

    def _status(self, wait: float = 0) -> int | None:
        self._process.join(wait)
        return self._process.exitcode

    def _kill(self) -> None:
        self._process.kill()
        self._process.join(_EXIT_SECONDS)

    def _connect(self) -> None:
        address = Path(self._folder.name, "socket")
        address.unlink(missing_ok=True)
        environment = dict(os.environ)
        if self._setup.device == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        with socket.socket(socket.AF_UNIX) as listener:
            try:
                listener.bind(str(address))
            except OSError as error:
                raise CannotVerify(
                    f"cannot make the socket {address} ({error}); set TMPDIR to a short local path"
                ) from error
            listener.listen()
            listener.settimeout(_POLL_SECONDS)
            self._pid = self._start(str(address), environment)
            deadline = time.monotonic() + _OWN_WORK_SECONDS
            while self._status() is None and time.monotonic() < deadline:
                with suppress(TimeoutError):
                    self._connection = Connection(listener.accept()[0].detach())
                    return
        raise CannotVerify(f"the child process did not start:\n{self._log_tail()}")

    def _ask(self, request: serve.Setup | Trial) -> Outcome:
        outcome = self._exchange(request)
        if isinstance(outcome, Failure) and outcome.kind in FATAL:
            outcome = self._after_fatal(outcome)
            self.stop()
        return outcome

    def _after_fatal(self, failure: Failure) -> Failure:
        """Adds what the process printed last. Of a crash's stack, only the user's frames stay."""
        theirs = f'  File "{self._setup.candidate.parent}'
        lines = [
            line
            for line in self._log_tail().splitlines()
            if line.startswith(theirs) or not line.startswith(('  File "', "Extension modules:"))
        ]
        return Failure(failure.kind, failure.message, "\n".join(lines).strip("\n"))

    def _exchange(self, request: serve.Setup | Trial) -> Outcome:
        connection, step = self._connection, None
        assert connection is not None
        with suppress(EOFError, OSError):
            connection.send(request)
            started = time.monotonic()
            # What the child started may keep the connection open after its death.
            while (has_news := connection.poll(_POLL_SECONDS)) or self._status() is None:
                if not has_news:
                    if time.monotonic() - started > (limit := self._limit_of(step)):
                        return Failure("hang", f"{step or 'the check'} took over {limit:g} s")
                    continue
                reply: Outcome | serve.Step | CannotVerify = connection.recv()
                if isinstance(reply, CannotVerify):
                    raise reply
                if not isinstance(reply, serve.Step):
                    return reply
                step, started = reply.name, time.monotonic()
        end = describe_end(self._status(_EXIT_SECONDS))
        return Failure("crash", f"{end} during {step or 'the check'}")

    def _limit_of(self, step: str | None) -> float:
        if step is None:
            return _OWN_WORK_SECONDS
        return self._limits.build if step == serve.BUILD else self._limits.step

    def _log_tail(self) -> str:
        with self._log.open("rb") as file:
            file.seek(max(0, self._log.stat().st_size - _LOG_TAIL_BYTES))
            return file.read().decode(errors="replace")
