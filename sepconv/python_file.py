"""Runs a user's Python file as a module, and leaves nothing beside it."""

import itertools
import linecache
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

_numbers = itertools.count()


def run_python_file(path: Path) -> ModuleType:
    """Always compiles the source, so no cached bytecode is read. Its exceptions pass through."""
    path = path.absolute()
    module = ModuleType(f"_sepconv_file_{next(_numbers)}")
    module.__file__ = str(path)
    # Given bytes, compile() honours a byte order mark, a coding line and any line ending.
    code = compile(path.read_bytes(), path, "exec", dont_inherit=True)
    linecache.checkcache(str(path))
    sys.modules[module.__name__] = module  # dataclasses and inspect look it up
    with importing_beside(path):
        exec(code, vars(module))
    return module


@contextmanager
def importing_beside(path: Path) -> Iterator[None]:
    """Lets a file import its neighbours, as a script can, without writing their bytecode."""
    folder, earlier = str(path.resolve().parent), sys.dont_write_bytecode
    sys.path.insert(0, folder)
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.dont_write_bytecode = earlier
        if folder in sys.path:
            sys.path.remove(folder)


def one_line(error: BaseException) -> str:
    """An exception's type and the first line of its message."""
    first = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first}" if first else type(error).__name__
