"""Compiles CUDA C++ to machine code with NVRTC. It needs no GPU and no CUDA toolkit."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from cuda.bindings import nvrtc

from sepconv.errors import BuildError
from sepconv.runtime.cache import cached
from sepconv.runtime.source import kernel_files

_OPTIONS = ("--std=c++17",)
_TARGETS = {90: "sm_90a"}  # which has the warpgroup products


@cache
def version() -> tuple[int, ...]:
    return tuple(_checked(nvrtc.nvrtcVersion()))


def architectures() -> list[int]:
    return list(_checked(nvrtc.nvrtcGetSupportedArchs())[0])


def cubin(source: str, architecture: int) -> bytes:
    """Machine code for a source that may include the files of kernels/, from the disk cache."""
    ingredients = (source, kernel_files(), version(), _OPTIONS, architecture)
    return cached(ingredients, lambda: compile_source(source, architecture)[0])


def compile_source(
    source: str, architecture: int, extra_options: Sequence[str] = ()
) -> tuple[bytes, str]:
    """Machine code and the compiler's log."""
    files = kernel_files()
    texts, names = [text.encode() for text in files.values()], [name.encode() for name in files]
    target = _TARGETS.get(architecture, f"sm_{architecture}")
    options = [o.encode() for o in (*_OPTIONS, f"-arch={target}", *extra_options)]
    (program,) = _checked(
        nvrtc.nvrtcCreateProgram(source.encode(), b"instantiation.cu", len(files), texts, names)
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        raw_log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        log = raw_log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise BuildError(f"NVRTC failed for sm_{architecture} ({status.name}):\n{log}")
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, get_size: Any, get_bytes: Any) -> bytes:
    buffer = bytearray(_checked(get_size(program))[0])
    _checked(get_bytes(program, buffer))
    return bytes(buffer)


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise BuildError(f"NVRTC failed: {result[0].name}")
    return result[1:]
