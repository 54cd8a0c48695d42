"""The disk cache of compiled code. Any trouble with it costs a rebuild, never a result.

An entry is named by a hash of everything that went into it and starts with a checksum. It is
published by an atomic rename, so there is no lock for a killed process to leave behind.
"""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from sepconv.settings import cache_dir

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_WRITABLE_BY_OTHERS = 0o022


def cached(ingredients: object, build: Callable[[], bytes]) -> bytes:
    """What `build` returns. The repr of `ingredients` must decide that completely."""
    key = hashlib.sha256(repr(ingredients).encode()).hexdigest()
    try:
        entry = cache_dir() / "kernels" / key
    except RuntimeError:  # the user has no home folder
        return build()
    with contextlib.suppress(OSError):
        if (payload := _read(entry)) is not None:
            return payload
    payload = build()
    with contextlib.suppress(OSError):
        _publish(entry, payload)
    return payload


def _checksum(entry: Path, payload: bytes) -> bytes:
    return hashlib.sha256(entry.name.encode() + payload).digest()


def _read(entry: Path) -> bytes | None:
    with entry.open("rb") as file:
        # Entries are code, so one that somebody else could have written is not run.
        status = os.fstat(file.fileno())
        if status.st_uid != os.geteuid() or status.st_mode & _WRITABLE_BY_OTHERS:
            return None
        checksum, payload = file.read(_CHECKSUM_BYTES), file.read()
    return payload if checksum == _checksum(entry, payload) else None


def _publish(entry: Path, payload: bytes) -> None:
    entry.parents[1].mkdir(mode=0o700, parents=True, exist_ok=True)
    entry.parent.mkdir(mode=0o700, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=entry.parent, suffix=".draft")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(_checksum(entry, payload) + payload)
        Path(draft).replace(entry)
    finally:
        Path(draft).unlink(missing_ok=True)
