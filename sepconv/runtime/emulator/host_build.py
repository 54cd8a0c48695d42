"""Builds shared libraries with the host's C++ compiler and ninja, through the disk cache."""

import _ctypes
import ctypes
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import ninja

from sepconv.errors import BuildError
from sepconv.runtime.cache import cached

_FLAGS = "-std=c++17 -O1 -w -shared -fPIC -fwrapv -U_FORTIFY_SOURCE"


def load_library(files: dict[str, str], flags: str = "") -> ctypes.CDLL:
    """Compiles the .cpp files among `files`. Later libraries may use this one's symbols."""
    compiler = os.environ.get("CXX") or "c++"
    flags = f"{_FLAGS} {flags}"
    ingredients = (files, _version(compiler), flags, platform.machine(), platform.libc_ver())
    image = cached(ingredients, lambda: _build(files, f"{compiler} {flags}"))
    with tempfile.NamedTemporaryFile(suffix=".so") as library:
        library.write(image)
        library.flush()
        return ctypes.CDLL(library.name, mode=ctypes.RTLD_GLOBAL)


def unload_library(library: ctypes.CDLL) -> None:
    """ctypes never does this itself. None of the library's functions may be called afterwards."""
    _ctypes.dlclose(library._handle)


@cache
def _version(compiler: str) -> str:
    try:
        return subprocess.check_output([*shlex.split(compiler), "--version"], text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(
            f"the emulator needs a C++17 compiler, but {compiler!r} does not run ({error}); "
            "install g++ or set CXX"
        ) from error


def _build(files: dict[str, str], command: str) -> bytes:
    units = " ".join(name for name in files if name.endswith(".cpp"))
    script = (
        f"rule library\n  command = {command.replace('$', '$$')} $in -o $out\n"
        f"build library.so: library {units}\n"
    )
    with tempfile.TemporaryDirectory() as folder:
        for name, text in {**files, "build.ninja": script}.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
        result = subprocess.run(
            [program, "-C", folder], capture_output=True, text=True, check=False
        )
        if result.returncode != 0:
            raise BuildError(f"the emulator's build failed:\n{result.stdout}{result.stderr}")
        return Path(folder, "library.so").read_bytes()
