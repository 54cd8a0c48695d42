"""A child process under compute-sanitizer's memcheck."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from sepconv.verify.candidates import serve
from sepconv.verify.candidates.trial import CannotVerify, Failure, Outcome
from sepconv.verify.candidates.worker import Limits, Worker

# With PyTorch's cache, or without a gap, an overrun lands unseen in another allocation.
ENVIRONMENT = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
OPTIONS = (
    "--tool=memcheck",
    "--padding=4096",
    "--error-exitcode=1",
    "--report-api-errors=no",  # libraries probe the driver, and each miss would be an error
    "--show-backtrace=device",
    "--print-limit=1",
)
_SLOWDOWN = 5
_REPORT_SECONDS = 60
_PREFIX = "========="


def find_sanitizer() -> str:
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "bin")
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if program is None:
        raise CannotVerify(
            f"--sanitize needs the CUDA toolkit's compute-sanitizer, on the PATH or in {toolkit}"
        )
    return program


class SanitizedWorker(Worker):
    def __init__(self, setup: serve.Setup, limits: Limits) -> None:
        super().__init__(setup, limits._replace(step=_SLOWDOWN * limits.step))

    def load(self) -> Outcome:
        """The candidate has loaded before, so only a bad access can be its own fault now."""
        outcome = super().load()
        if isinstance(outcome, Failure) and not outcome.kind.startswith("out-of-bounds"):
            raise CannotVerify(f"under compute-sanitizer, {outcome.message}\n{self._log_tail()}")
        return outcome

    def finish(self) -> Failure | None:
        """Ends the process. Only the sanitizer's own summary counts as a pass."""
        lines = self._final_report()
        if failure := _access_in(lines):
            return failure
        if "ERROR SUMMARY: 0 errors" not in lines:
            raise self._unusable(lines)
        return None

    def _start(self, address: str, environment: dict[str, str]) -> int:
        code = f"import sys; sys.path[:] = {sys.path!r}; import {serve.__name__} as it; "
        command = [find_sanitizer(), *OPTIONS, sys.executable, "-c", f"{code}it.serve({address!r})"]
        with self._log.open("ab") as log:
            self._tool = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment | ENVIRONMENT,
                start_new_session=True,
            )
        return self._tool.pid

    def _status(self, wait: float = 0) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            self._tool.wait(wait)
        return self._tool.returncode

    def _kill(self) -> None:
        self._tool.kill()
        self._tool.wait()

    def _after_fatal(self, failure: Failure) -> Failure:
        if failure.kind == "hang":
            return super()._after_fatal(failure)
        lines = self._final_report()
        if access := _access_in(lines):
            return access
        if any(line.startswith("Error: ") and "process" not in line for line in lines):
            raise self._unusable(lines)
        return super()._after_fatal(failure)

    def _final_report(self) -> list[str]:
        """The sanitizer's lines, which are complete only once it has exited."""
        if self._connection is not None:
            self._connection.close()
        self._status(_REPORT_SECONDS)
        self.stop()
        lines = self._log.read_text(errors="replace").splitlines()
        return [line.removeprefix(_PREFIX).strip() for line in lines if line.startswith(_PREFIX)]

    def _unusable(self, lines: list[str]) -> CannotVerify:
        said = "\n".join(lines) or self._log_tail()
        return CannotVerify(f"compute-sanitizer gave no verdict:\n{said}")


def _access_in(lines: list[str]) -> Failure | None:
    for index, line in enumerate(lines):
        if re.match(r"Invalid __\w+__|Out-of-range|Misaligned", line):
            report = re.sub(r"0x[0-9a-f]{9,}", "0x...", "\n".join(filter(None, lines[index:][:8])))
            message = f"compute-sanitizer: {' '.join(report.splitlines()[:2])}"
            is_read = " read " in line
            return Failure(
                "out-of-bounds read" if is_read else "out-of-bounds write", message, report
            )
    return None
