"""Which code is running: versions, the commit, and a digest for a copy that has no commit."""

import hashlib
import json
import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch

import sepconv
from sepconv.runtime.source import kernel_files

_PACKAGE = Path(sepconv.__file__).parent


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]


def versions() -> dict[str, str]:
    """Whatever is not installed is left out."""
    found = {
        "sepconv": sepconv.__version__,
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "CUDA": torch.version.cuda,
    }
    with suppress(RuntimeError):  # the wrong cuDNN is on the library path
        found["cuDNN"] = torch.backends.cudnn.version()
    with suppress(ImportError, RuntimeError):
        from sepconv.runtime import nvrtc

        found["NVRTC"] = ".".join(map(str, nvrtc.version()))
    for package in ("cuda-bindings", "triton", "timm"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return {name: str(version) for name, version in found.items() if version}


def source_digest() -> str:
    modules = [path.read_bytes() for path in sorted(_PACKAGE.rglob("*.py"))]
    return digest((modules, sorted(kernel_files().items())))


def commit() -> str | None:
    """Of a clone, or of an installation from a git URL."""
    # Without this test, git would find any repository that holds the virtual environment.
    if (_PACKAGE.parent / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            changes = _git("status", "--porcelain", "--", "sepconv", "kernels")
            return _git("rev-parse", "--short=12", "HEAD") + ("-dirty" if changes else "")
        return None
    with suppress(metadata.PackageNotFoundError, KeyError):
        origin = json.loads(metadata.distribution("sepconv").read_text("direct_url.json") or "{}")
        return str(origin["vcs_info"]["commit_id"][:12])
    return None


def _git(*arguments: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(_PACKAGE.parent), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
