"""Names, folders, locks and atomic writes for the files that sepconv keeps."""

import contextlib
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path

PRIVATE, ORDINARY = 0o600, 0o666  # permissions, before the umask


def json_name(gpu: str) -> str:
    return f"{re.sub('[^a-z0-9]+', '-', gpu.lower()).strip('-')}.json"


def make_private_folder(folder: Path) -> None:
    """Makes the cache folder and this one inside it, if they are missing."""
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)


def publish(path: Path, content: bytes, durable: bool = False, mode: int = PRIVATE) -> None:
    """Replaces a file by atomic rename. A durable one is on the disk before it takes the name."""
    draft = path.with_name(f"{uuid.uuid4().hex}.draft")
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes writers take turns. The lock dies with its process, and readers need none."""
    import fcntl  # which Windows lacks

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems cannot lock
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
