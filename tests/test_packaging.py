"""A built wheel works on its own, outside the checkout."""

import os
import subprocess
import sys
import zipfile
from importlib.metadata import distributions
from pathlib import Path

import pytest

USE_THE_WHEEL = """
import pathlib, torch, sepconv
from sepconv.bench.workloads import load_workloads
from sepconv.runtime.source import KERNEL_DIR

assert KERNEL_DIR == pathlib.Path.cwd() / "sepconv" / "kernels"
assert (KERNEL_DIR.parent / "py.typed").exists() and load_workloads()
ones = lambda *shape: torch.ones(shape, device="cuda" if torch.cuda.is_available() else "cpu")
with sepconv.record() as calls:
    output = sepconv.separable_conv2d(ones(1, 2, 5, 5), ones(2, 1, 3, 3), ones(3, 2, 1, 1))
assert (output == 18).all() and calls[0].kernel == "fused_separable"
"""


def test_the_wheel_runs_a_kernel(tmp_path):
    pytest.importorskip("hatchling")
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", str(tmp_path)]
    subprocess.run(build, cwd=Path(__file__).parents[1], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    (installed,) = distributions(path=[str(tmp_path / "site")])
    assert any(it.startswith("cuda-bindings") and "extra" not in it for it in installed.requires)
    environment = os.environ | {"SEPCONV_VARIANT": "fused", "SEPCONV_CACHE_DIR": str(tmp_path)}
    subprocess.run(
        [sys.executable, "-c", USE_THE_WHEEL], cwd=tmp_path / "site", env=environment, check=True
    )
