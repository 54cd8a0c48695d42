"""Tests run on the GPU if there is one, and on the emulator otherwise."""

import os
import zlib
from collections import Counter

import pytest
import torch
from hypothesis import HealthCheck, seed, settings

from sepconv.verify.storage import GUARD_ELEMENTS

_slow_examples = settings(deadline=None, database=None, suppress_health_check=list(HealthCheck))
settings.register_profile("brief", _slow_examples, max_examples=8, derandomize=True)
settings.register_profile("quick", _slow_examples, max_examples=25, derandomize=True)
settings.register_profile(
    "deep", _slow_examples, max_examples=400, derandomize=False, print_blob=True
)


def pytest_addoption(parser):
    parser.addoption(
        "--brief", action="store_true", help="a third of the examples, and no slow tests"
    )
    parser.addoption(
        "--deep", action="store_true", help="many more examples, freshly drawn, and every build"
    )
    parser.addoption(
        "--no-guards",
        action="store_true",
        help="allocate tensors without NaN guards, so that compute-sanitizer sees every overrun",
    )


def pytest_configure(config):
    depths = [it for it in ("brief", "deep") if config.getoption(it)]
    if len(depths) > 1:
        raise pytest.UsageError("--brief and --deep exclude each other")
    settings.load_profile(depths[0] if depths else "quick")
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)
        os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start


def pytest_collection_modifyitems(config, items):
    if not config.getoption("brief"):
        return
    seen = Counter()
    for item in items:
        triple, place = divmod(seen[item.function], 3)
        seen[item.function] += 1
        # The place moves on, or a parameter with three values would always have its first.
        is_passed_over = item.get_closest_marker("sampled") and place != triple % 3
        if is_passed_over or item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.skip(reason="left out by --brief"))


def pytest_report_header():
    where = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU emulator"
    return f"sepconv: kernels run on {where}, torch {torch.__version__}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("torchscript") and not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no TorchScript")


@pytest.fixture(autouse=True)
def _known_settings(monkeypatch, tmp_path):
    # The user's own tuning tables must not steer `auto`.
    monkeypatch.setattr("sepconv.tuning.table.cache_dir", lambda: tmp_path / "untuned")
    monkeypatch.delenv("SEPCONV_VARIANT", raising=False)
    monkeypatch.setenv("SEPCONV_EMULATE", "1")
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture(scope="session")
def guard(request):
    return 0 if request.config.getoption("no_guards") else GUARD_ELEMENTS


@pytest.fixture
def own_draws(request):
    """Seeded runs would give every parametrisation of a test the same cases."""
    if not settings().derandomize:
        return lambda test: test
    return seed(zlib.crc32(request.node.name.encode()))
