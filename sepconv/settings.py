"""The environment variables. Each is read when it is needed, so a change takes effect at once."""

import os
from pathlib import Path


def variant_setting() -> str | None:
    return os.environ.get("SEPCONV_VARIANT")


def emulating() -> bool:
    value = os.environ.get("SEPCONV_EMULATE", "").strip()
    if value not in ("", "0", "1"):
        raise ValueError(f"SEPCONV_EMULATE={value!r} is not understood; set it to 1 or 0")
    return value == "1"


def cache_dir() -> Path:
    user_caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("SEPCONV_CACHE_DIR") or user_caches / "sepconv").expanduser()
