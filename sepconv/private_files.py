"""Files in the folders of the user's cache, which only their owner may read or write."""

import os
import tempfile
from pathlib import Path


def make_private_folder(folder: Path) -> None:
    """Makes the cache folder and this one inside it, if they are missing."""
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)


def publish(path: Path, content: bytes, durable: bool = False) -> None:
    """Replaces a file by atomic rename. A durable one is on the disk before it takes the name."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, suffix=".draft")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(descriptor)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)
