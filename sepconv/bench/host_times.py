"""Times that include the host. Each is taken in a fresh process."""

import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from sepconv.bench.results import EagerCall, FirstCall

CALLS_PER_ROUND = 50
FIRST_CALL_WORKLOADS = ("kb82", "kb86")  # a depthwise kernel, and the slowest kind to compile


def measure_eager_calls(run: str) -> list[EagerCall]:
    cases = Path(__file__).with_name("eager_calls.py")
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "times.json")
        isolated = ("-c", os.devnull, "--noconftest", "-p", "no:cacheprovider")
        storage = (f"--benchmark-json={output}", f"--benchmark-storage={folder}")
        _python("-m", "pytest", "-q", "--import-mode=importlib", *isolated, *storage, str(cases))
        benchmarks = json.loads(output.read_bytes())["benchmarks"]
    times: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    spreads: dict[tuple[str, str], float] = {}
    for benchmark in benchmarks:
        case, stats = benchmark["params"], benchmark["stats"]
        key = f"{case['operator']} {case['shape']}", case["interface"]
        times[key][case["implementation"]] = round(1e6 * stats["median"] / CALLS_PER_ROUND, 1)
        if case["implementation"] == "sepconv":
            spreads[key] = round(stats["iqr"] / stats["median"], 4)
    return [
        EagerCall(run, *key, us["sepconv"], us["torch"], spreads[key]) for key, us in times.items()
    ]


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
