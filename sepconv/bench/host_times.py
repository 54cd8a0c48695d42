"""Times that include the host. Each is taken in a fresh process."""

import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from sepconv.bench.results import EagerCall, FirstCall
from sepconv.bench.timing import timing_of

CALLS_PER_ROUND = 50
FIRST_CALL_WORKLOADS = ("kb82", "kb86")  # a depthwise kernel, and the slowest kind to compile


def measure_eager_calls(run: str) -> list[EagerCall]:
    samples: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for benchmark in _run_cases(Path(__file__).with_name("eager_calls.py")):
        case = benchmark["params"]
        sides = samples[f"{case['operator']} {case['shape']}", case["interface"]]
        sides[case["implementation"]].append(1e6 * benchmark["stats"]["median"] / CALLS_PER_ROUND)
    rows = []
    for key, sides in samples.items():
        (ours, spread), (theirs, _) = timing_of(sides["sepconv"]), timing_of(sides["torch"])
        rows.append(EagerCall(run, *key, round(ours, 1), round(theirs, 1), round(spread, 4)))
    return rows


def _run_cases(cases: Path) -> list[dict[str, Any]]:
    """What pytest-benchmark records of each case."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "times.json")
        _python(
            *("-m", "pytest", str(cases), "-qx", "--import-mode=importlib"),
            *("-c", os.devnull, "--noconftest", "-p", "no:cacheprovider"),
            *("-p", "pytest_benchmark.plugin", "--benchmark-quiet"),
            *(f"--benchmark-json={output}", f"--benchmark-storage={folder}"),
            PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",  # some plugins reorder the cases
            TORCHINDUCTOR_COMPILE_THREADS="1",  # a pool would start up while we time
        )
        benchmarks: list[dict[str, Any]] = json.loads(output.read_bytes())["benchmarks"]
    return benchmarks


def measure_first_calls(run: str) -> list[FirstCall]:
    rows = []
    for name in FIRST_CALL_WORKLOADS:
        with tempfile.TemporaryDirectory() as cache:
            # The driver keeps a cache of NVRTC's work too, which would flatter the cold figure.
            environment = {"SEPCONV_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
            cold, cached = (
                float(_python("-m", "sepconv.bench.first_call", name, **environment))
                for _ in range(2)
            )
        rows.append(FirstCall(run, name, round(cold, 1), round(cached, 1)))
    return rows


def _python(*arguments: str, **environment: str) -> str:
    command = [sys.executable, *arguments]
    result = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=False
    )
    if result.returncode != 0:
        raise ChildProcessError(
            f"python {' '.join(arguments[:2])} failed (is sepconv's `bench` extra installed?):\n"
            f"{result.stdout}{result.stderr}"
        )
    return result.stdout
