"""The environment variables. Each is read when it is needed, so a change takes effect at once."""

import os
from pathlib import Path

_VARIANT_KEY, _EMULATE_KEY = (
    os.fsencode(name) if os.name == "posix" else name
    for name in ("SEPCONV_VARIANT", "SEPCONV_EMULATE")
)


def raw_settings() -> tuple[object, object]:
    """The variables that decide a route, unparsed, for use in a key."""
    try:
        variables = os.environ._data  # type: ignore[attr-defined]
    except AttributeError:  # os.environ has been replaced
        return os.environ.get("SEPCONV_VARIANT"), os.environ.get("SEPCONV_EMULATE")
    # os.environ.get() raises and catches two exceptions for a variable that is not set.
    return variables.get(_VARIANT_KEY), variables.get(_EMULATE_KEY)


def variant_setting() -> str | None:
    return None if raw_settings()[0] is None else os.environ.get("SEPCONV_VARIANT")


def emulating() -> bool:
    value = os.environ.get("SEPCONV_EMULATE", "").strip()
    if value not in ("", "0", "1"):
        raise ValueError(f"SEPCONV_EMULATE={value!r} is not understood; set it to 1 or 0")
    return value == "1"


def cache_dir() -> Path:
    user_caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("SEPCONV_CACHE_DIR") or user_caches / "sepconv").expanduser()
