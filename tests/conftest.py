import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from sepconv.arguments import pack_call
from sepconv.describe import describe
from sepconv.plan import Kernel, Plan
from sepconv.request import Operands, Options
from sepconv.runtime.source import kernel_files
from sepconv.variants import VARIANTS
from sepconv.verify.check import backend_of, tf32_set

HERE = Path(__file__).parent


@pytest.fixture
def randn(device):
    return lambda *shape, **options: torch.randn(shape, device=device, **options)


@pytest.fixture
def dtype(variant):
    """The first type that the test's variant takes."""
    return VARIANTS[variant].dtypes[0] if variant in VARIANTS else torch.float32


@pytest.fixture
def naive_in_true_float32(monkeypatch):
    """`naive` needs few builds, whatever the layers."""
    monkeypatch.setenv("SEPCONV_VARIANT", "naive")
    with tf32_set(False):
        yield


@pytest.fixture
def plan_test_kernel(monkeypatch):
    """Plans a launch of tests/kernels/<name>.cu, whose template is <Name> unless one is given."""

    def plan(
        name, constants, blocks=1, threads=64, shared_bytes=0, template="", tiling=b"", maps=()
    ):
        file = f"{name}.cu"
        monkeypatch.setitem(kernel_files(), file, (HERE / "kernels" / file).read_text())
        unit = torch.empty(1, 1, 1, 1)
        unused = pack_call(describe(Operands(unit, unit), Options(), tf32=False))
        kernel = Kernel(name, file, template or name.capitalize())
        arguments = unused + tiling
        return Plan(kernel, constants, blocks, threads, shared_bytes, arguments, tensor_maps=maps)

    return plan


@pytest.fixture
def run_test_kernel(plan_test_kernel):
    """Launches tests/kernels/<name>.cu with a flat input and output."""

    def run(name, constants, input, output, *shape, **launch):
        plan = plan_test_kernel(name, constants, *shape, **launch)
        backend_of(input.device).load(plan)(Operands(input), output)
        return output

    return run


@pytest.fixture
def start_python():
    """Starts a fresh interpreter that can import sepconv."""

    def start(code, **environment):
        return subprocess.Popen(
            [sys.executable, "-c", code],
            env={**os.environ, **environment},
            cwd=HERE.parent,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    return start


@pytest.fixture
def run_python(start_python):
    def run(code, **environment):
        process = start_python(code, **environment)
        output, _ = process.communicate()
        assert process.returncode == 0, output
        return output

    return run


@pytest.fixture(scope="session")
def torchrun():
    """Runs a module in two processes, and returns what they print."""

    def run(module, *arguments, **environment):
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        result = subprocess.run(
            [*command, *loopback, "-m", module, *arguments],
            cwd=HERE.parent,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | environment,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


@pytest.fixture
def no_charts(monkeypatch):
    """Drawing takes most of a report's time."""
    monkeypatch.setattr("sepconv.bench.report._draw", lambda chart: "")


@pytest.fixture
def nothing_compiled():
    torch.compiler.reset()
