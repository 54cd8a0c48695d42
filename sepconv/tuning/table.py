"""The tuning table of one GPU model, on disk. docs/tuning.md describes the format."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from sepconv.files import json_name, locked, make_private_folder, publish
from sepconv.settings import cache_dir

FORMAT = 1
# What an entry's variant may be, besides a name in the registry
RULES, TWO_STAGES, PYTORCH = "rules", "two stages", "torch"


class TableError(Exception):
    """A table exists, but cannot be used."""


class Entry(NamedTuple):
    layer: str
    batch: int
    variant: str
    kernel: str
    tile: str
    us: float
    rules_us: float


def table_folder() -> Path:
    try:
        return cache_dir() / "tuning"
    except RuntimeError as error:
        raise FileNotFoundError("there is no home folder; set SEPCONV_CACHE_DIR") from error


def table_path(gpu: str) -> Path:
    return table_folder() / json_name(gpu)


def read_table(path: Path) -> list[Entry]:
    """A missing table is an empty one."""
    try:
        document = json.loads(path.read_bytes())
        if document["format"] != FORMAT:
            raise TableError(
                f"{path} has format {document['format']!r}, and this sepconv reads format {FORMAT}"
            )
        if not isinstance(document["entries"], list):
            raise TypeError("the entries are not a list")
        return [_entry(stored) for stored in document["entries"]]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise TableError(f"{path} cannot be read ({error.strerror})") from error
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise TableError(f"{path} is damaged ({type(error).__name__}: {error})") from error


def _entry(stored: Any) -> Entry:
    entry = Entry(**stored)
    texts = (entry.layer, entry.variant, entry.kernel, entry.tile)
    if not (
        all(type(text) is str and text.isprintable() for text in texts)
        and all(type(time) in (int, float) for time in (entry.us, entry.rules_us))
        and type(entry.batch) is int
        and 0 < entry.batch < 2**63
    ):
        raise ValueError(f"an entry has a field of the wrong kind: {stored}")
    return entry


def store(gpu: str, entry: Entry) -> None:
    """Replaces the entry for this layer and batch, and keeps all others."""
    path = table_path(gpu)
    make_private_folder(path.parent)
    with locked(path.parent):
        merged = {(it.layer, it.batch): it for it in (*read_table(path), entry)}
        entries = [it._asdict() for it in sorted(merged.values())]
        text = json.dumps({"format": FORMAT, "gpu": gpu, "entries": entries}, indent=1)
        publish(path, f"{text}\n".encode(), durable=True)
