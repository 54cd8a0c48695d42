"""The host's share of a benchmark run: compiling the peers beforehand, and calls from Python."""

import math

import pytest
import torch
from torch._dynamo.utils import counters

from sepconv.bench import host_times, warming
from sepconv.bench.measure import compiled_peer
from sepconv.bench.tasks import layer_tasks
from sepconv.bench.workloads import CONFIGS, load_workloads, select_workloads


@pytest.mark.slow
def test_a_warmed_peer_has_not_run_and_comes_from_the_cache(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    workload = select_workloads(["kb86"])[0].shrunk(8, 16)
    job = warming._WarmingJob(layer_tasks([workload], ["float32/nchw"]), device.type)
    runs = []
    with monkeypatch.context() as patch, torch._inductor.config.patch(compile_threads=1):
        patch.setattr("torch._inductor.output_code.CompiledFxGraph.__call__", runs.append)
        job.prepare()
    assert not runs
    counters.clear()
    compiled_peer(workload.case.options)(workload.operands("float32/nchw", device))
    assert counters["inductor"]["fxgraph_cache_hit"] == 1


def test_workers_share_the_peers_unless_they_are_few(monkeypatch):
    jobs = []
    monkeypatch.setattr(warming, "run_jobs", lambda given, *limits: jobs.extend(given) or [])
    warming.warm_peers(layer_tasks(select_workloads(["kb86"]), CONFIGS), 16, math.inf, "cpu")
    assert not jobs
    tasks = layer_tasks(load_workloads(), CONFIGS)
    warming.warm_peers(tasks, 16, math.inf, "cpu")
    assert len(jobs) == 16
    compiled = sorted(it.title for it in tasks if it.workload.has_steps_to_fuse)
    assert sorted(it.title for job in jobs for it in job.tasks) == compiled


def test_a_peer_that_cannot_be_warmed_is_passed_over():
    tasks = layer_tasks(select_workloads(["kb86"]), ["float32/nchw"])
    with torch._inductor.config.patch(compile_threads=1):
        assert warming._WarmingJob(tasks, "no such device").prepare()() is None


@pytest.mark.slow
def test_calls_from_python_take_turns(monkeypatch):
    pytest.importorskip("pytest_benchmark")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-k 1x64x14x14-depthwise-function")
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # which turns pytest-benchmark off
    cases, run_cases = [], host_times._run_cases
    monkeypatch.setattr(host_times, "_run_cases", lambda it: cases.extend(run_cases(it)) or cases)
    (row,) = host_times.measure_eager_calls("now")
    assert row.key == ("depthwise 1x64x14x14", "function")
    assert [it["params"]["implementation"] for it in cases] == ["sepconv", "torch"] * 9
