"""`sepconv info`."""

import argparse
import os
import platform
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import sepconv
from sepconv import runtime
from sepconv.bench import environment
from sepconv.bench.conditions import driver_version
from sepconv.cli.command import Commands, add_command
from sepconv.dispatch import allows_tf32
from sepconv.settings import cache_dir
from sepconv.tuning.table import table_folder

_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CXX", "NVIDIA_TF32_OVERRIDE")  # besides our own
_EXPECTED = ("CUDA", "cuDNN", "NVRTC", "cuda-bindings")


def add_to(commands: Commands) -> None:
    add_command(commands, "info", _info, help="print what a bug report needs")


def _info(arguments: argparse.Namespace) -> int:
    for section in (_software, _gpus, _settings):
        for name, value in _as_far_as_it_goes(section):
            print(f"{name + ':':22} {value}")
    return 0


def _as_far_as_it_goes(
    section: Callable[[], Iterator[tuple[str, object]]],
) -> Iterator[tuple[str, object]]:
    try:
        yield from section()
    except Exception as error:  # a broken installation is what this command is for
        yield "Error", f"{type(error).__name__}: {error}"


def _software() -> Iterator[tuple[str, object]]:
    versions = environment.versions()
    yield from versions.items()
    yield from ((name, "not found") for name in _EXPECTED if name not in versions)
    yield "Commit", environment.commit() or "unknown"
    yield "Source digest", environment.source_digest()
    yield "Installed in", Path(sepconv.__file__).parent
    yield "System", platform.platform()
    yield "C++ compiler", shutil.which(os.environ.get("CXX") or "c++") or "not found"


def _gpus() -> Iterator[tuple[str, object]]:
    yield "Driver", driver_version() or "unknown"
    if not torch.cuda.is_available():
        yield "GPU", "none that PyTorch can use"
        return
    for index in range(torch.cuda.device_count()):
        it = torch.cuda.get_device_properties(index)
        size = f"{it.multi_processor_count} SMs, {it.total_memory / 2**30:.0f} GiB"
        yield f"GPU {index}", f"{it.name}, sm_{it.major}{it.minor}, {size}"
        backend = runtime.backend_for(torch.device("cuda", index), False)
        yield f"GPU {index} uses", f"PyTorch: {backend}" if isinstance(backend, str) else "sepconv"


def _settings() -> Iterator[tuple[str, object]]:
    yield "TF32 convolutions", "on" if allows_tf32() else "off"
    for name, value in sorted(os.environ.items()):
        if name.startswith("SEPCONV_") or name in _VARIABLES:
            yield name, repr(value)
    yield "Cache folder", cache_dir()
    yield "Cached kernels", len(list(cache_dir().glob("kernels/*")))
    yield (
        "Tuning tables",
        ", ".join(sorted(it.stem for it in table_folder().glob("*.json"))) or "none",
    )
