"""The disk cache of compiled code. Any trouble with it costs a rebuild, never a result.

An entry is named by a hash of everything that went into it and starts with a checksum. It is
published by an atomic rename, so there is no lock for a killed process to leave behind.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from sepconv.files import make_private_folder, publish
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
        make_private_folder(entry.parent)
        publish(entry, _checksum(entry, payload) + payload)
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
