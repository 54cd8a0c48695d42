"""record(): which kernels really ran."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from sepconv.plan import Plan


@dataclass(frozen=True)
class Call:
    """One launch, or one hand-over to PyTorch (variant "torch", and no kernel)."""

    variant: str
    kernel: str | None
    reason: str
    plan: Plan | None = field(default=None, repr=False, compare=False)


# Shared by all threads, since autograd runs backward on threads of its own.
_open_records: tuple[list[Call], ...] = ()
_lock = threading.Lock()


@contextmanager
def record() -> Iterator[list[Call]]:
    """Collects a Call for each launch or hand-over that any thread makes inside the block."""
    global _open_records
    calls: list[Call] = []
    with _lock:
        _open_records += (calls,)
    try:
        yield calls
    finally:
        with _lock:
            _open_records = tuple(other for other in _open_records if other is not calls)


def note(call: Call) -> None:
    for calls in _open_records:
        calls.append(call)
