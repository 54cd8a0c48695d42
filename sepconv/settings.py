"""The environment variables. Each is read when it is needed, so a change takes effect at once."""

import os
from pathlib import Path

_VARIANT_KEY = os.fsencode("SEPCONV_VARIANT") if os.name == "posix" else "SEPCONV_VARIANT"


def raw_variant() -> object:
    """SEPCONV_VARIANT in some unparsed form, or None."""
    # os.environ.get() raises and catches two exceptions for a variable that is not set.
    try:
        return os.environ._data.get(_VARIANT_KEY)  # type: ignore[attr-defined]
    except AttributeError:  # os.environ has been replaced
        return os.environ.get("SEPCONV_VARIANT")


def variant_setting() -> str | None:
    return None if raw_variant() is None else os.environ.get("SEPCONV_VARIANT")


def emulating() -> bool:
    value = os.environ.get("SEPCONV_EMULATE", "").strip()
    if value not in ("", "0", "1"):
        raise ValueError(f"SEPCONV_EMULATE={value!r} is not understood; set it to 1 or 0")
    return value == "1"


def cache_dir() -> Path:
    user_caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("SEPCONV_CACHE_DIR") or user_caches / "sepconv").expanduser()
