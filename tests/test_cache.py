"""Whatever happens to the disk cache, the result is right."""

import errno
import os
import signal
import stat

import pytest

from sepconv.runtime import cache

CONVOLVE = """
import torch, sepconv
device = "cuda" if torch.cuda.is_available() else "cpu"
ones = lambda *shape: torch.ones(shape, device=device)
assert (sepconv.depthwise_conv2d(ones(1, 2, 5, 5), ones(2, 1, 3, 3), variant="naive") == 9).all()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SEPCONV_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "kernels"


def store(payload=b"code"):
    return cache.cached("key", lambda: payload)


def test_an_entry_is_reused_for_the_same_ingredients_only():
    assert store() == store(b"rebuilt") == b"code"
    assert cache.cached("other key", lambda: b"other") == b"other"


def test_the_key_does_not_depend_on_the_folder(folder, tmp_path, monkeypatch):
    store()
    monkeypatch.setenv("SEPCONV_CACHE_DIR", str(folder.parent.rename(tmp_path / "moved")))
    assert store(b"rebuilt") == b"code"


def test_it_is_private(folder):
    store()
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())]
    assert modes == [0o700, 0o600]


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b"", lambda b: b[:-1] + b"x"])
def test_a_damaged_entry_is_replaced(folder, damage):
    store()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert store(b"rebuilt") == store(b"again") == b"rebuilt"


def test_an_entry_that_others_could_write_is_not_run(folder, monkeypatch):
    store()
    next(folder.iterdir()).chmod(0o666)
    assert store(b"rebuilt") == b"rebuilt"
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    assert store(b"mine") == b"mine"


@pytest.mark.parametrize(("step", "code"), [("open", errno.EROFS), ("replace", errno.ENOSPC)])
def test_a_read_only_or_full_folder(folder, monkeypatch, step, code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patched:
        patched.setattr(os, step, fail)
        assert store() == b"code"
    assert not list(folder.iterdir())


def test_a_file_in_place_of_the_folder(folder):
    folder.parent.write_text("not a folder")
    assert store() == b"code"


@pytest.mark.slow
def test_eight_processes_at_once(folder, start_python):
    for process in [start_python(CONVOLVE) for _ in range(8)]:
        output, _ = process.communicate()
        assert process.returncode == 0, output
    assert {path.suffix for path in folder.iterdir()} == {""}


@pytest.mark.slow
def test_a_killed_build_leaves_nothing_in_the_way(folder, start_python, run_python):
    die_while_publishing = "import os; os.replace = lambda *_: os.kill(os.getpid(), 9)\n"
    process = start_python(
        "import torch\n" + die_while_publishing + CONVOLVE, PYTHONDONTWRITEBYTECODE="1"
    )
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    assert [path.suffix for path in folder.iterdir()] == [".draft"]
    run_python(CONVOLVE)
