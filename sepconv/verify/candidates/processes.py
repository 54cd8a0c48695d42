"""Ends a child together with all that it started."""

import os
import signal
from contextlib import suppress
from pathlib import Path


def kill_session(leader: int) -> None:
    """A process group is not enough: ninja gives each compiler a group of its own."""
    killed = {os.getpid()}
    while members := _members(leader) - killed:
        for member in members:
            with suppress(ProcessLookupError):
                os.kill(member, signal.SIGKILL)
        killed |= members


def _members(session: int) -> set[int]:
    members = set()
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(ProcessLookupError, PermissionError):
            if os.getsid(int(entry.name)) == session:
                members.add(int(entry.name))
    return members


def describe_end(status: int | None) -> str:
    if status is None:
        return "the process stopped answering"
    if status < 0:
        return f"the process was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"the process exited with status {status}"
