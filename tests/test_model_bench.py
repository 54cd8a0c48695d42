"""The whole-model benchmark: its workers, its check, and what it stores and reports."""

import math
import os
import time
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from torch import nn

import sepconv
from sepconv.bench import gpu
from sepconv.bench.model_jobs import FirstForwardJob, ModelJob
from sepconv.bench.report import render
from sepconv.bench.results import (
    Conditions,
    FirstForward,
    ModelCell,
    ModelTime,
    Results,
    Run,
    load_results,
)
from sepconv.bench.run import Outcome, Settings, run_tasks
from sepconv.bench.tasks import model_tasks
from sepconv.bench.team import Team
from sepconv.bench.workers import OUT_OF_TIME, Failure, run_jobs
from sepconv.cli import main
from sepconv.settings import cache_dir
from tests.replay import ReplayedGpu

TINY = ModelJob("test_efficientnet", "float32/nchw", 2, "inference", "eager", (40, 40), "cpu")


class OneBlock(ModelJob):
    """Few kernels to build, and little to emulate."""

    def model_and_input(self):
        layers = nn.Conv2d(4, 4, 3, groups=4), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 8, 1)
        return nn.Sequential(*layers).eval(), torch.randn(2, 4, 8, 8)


@dataclass(frozen=True)
class Logged:
    """A job that writes down its progress, and may go wrong."""

    log: Path
    name: str

    def prepare(self):
        is_first_try = not self.log.exists() or self.name not in self.log.read_text()
        self.write("prepared")
        if self.name == "crashes":
            os._exit(7)
        if self.name == "starves" and is_first_try:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return self.measure

    def measure(self):
        self.write("measured")
        if self.name == "raises":
            raise ValueError("no good")
        return self.name

    def write(self, event):
        with self.log.open("a") as file:
            print(event, self.name, file=file)


@pytest.mark.slow
def test_a_wave_is_prepared_before_it_is_measured_and_failures_end_only_their_job(tmp_path):
    log = tmp_path / "log"
    jobs = [Logged(log, name) for name in ("first", "raises", "crashes", "starves")]
    assert [(job.name, result) for job, result in run_jobs(jobs, 2, math.inf)] == [
        ("first", "first"),
        ("raises", Failure("ValueError: no good")),
        ("crashes", Failure("the process ended with status 7")),
        ("starves", "starves"),
    ]
    events = [line.split()[0] for line in log.read_text().splitlines()]
    assert events[:4] == ["prepared", "prepared", "measured", "measured"]


def test_nothing_starts_after_the_deadline(tmp_path):
    job = Logged(tmp_path / "log", "late")
    assert list(run_jobs([job], 1, time.monotonic())) == [(job, OUT_OF_TIME)]
    assert not job.log.exists()


@pytest.fixture
def naive(monkeypatch):
    """It needs the fewest builds."""
    monkeypatch.setenv("SEPCONV_VARIANT", "naive")


@pytest.mark.slow
def test_a_run_of_a_tiny_model_stores_what_it_could_measure(naive, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gpu, "read_conditions", Conditions)
    monkeypatch.setattr(ReplayedGpu, "measure_models", gpu.Gpu.measure_models)
    block = OneBlock(**vars(TINY))
    tasks = model_tasks([block, replace(block, task="step"), replace(TINY, name="no_such_model")])
    outcome = run_tasks(tasks, ReplayedGpu(), Team(), Settings(tmp_path, workers=1))
    assert outcome._replace(flagged=0) == Outcome(failed=1)  # flags follow this machine's load
    assert "not measured: WorkloadError: no model 'no_such_model'" in capsys.readouterr().out
    inference, step = (cell.forms for cell in load_results(tmp_path / "some-gpu.json").models)
    assert (list(inference), list(step)) == (["plain", "convert", "fuse"], ["plain", "convert"])
    assert inference["plain"].launches == step["plain"].launches == 0
    assert inference["fuse"].launches > 0
    assert step["convert"].launches > inference["convert"].launches > 0


def scale_one_output(model):
    model.blocks[1][0].register_forward_hook(lambda _, inputs, output: output.flip(1))
    return model


def scale_its_gradient(model):
    model.conv_stem.weight.register_hook(lambda grad: 1.5 * grad)
    return model


@pytest.mark.parametrize(
    ("task", "convert", "failure"),
    [
        ("inference", scale_one_output, "wrong result: the output is off"),
        ("step", scale_its_gradient, "wrong result: the gradient is off"),
        ("step", lambda model: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_faulty_form_is_not_timed_and_the_others_are(task, convert, failure, monkeypatch):
    monkeypatch.setattr(sepconv, "convert", convert)
    monkeypatch.setattr(sepconv, "fuse", lambda model: model)
    forms = replace(TINY, task=task).prepare()().forms
    assert forms["convert"].ms is None and forms["convert"].failure.startswith(failure)
    assert forms["plain"].ms is not None


def test_the_first_forward_builds_into_an_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(sepconv, "convert", lambda model: lambda _: caches.append(cache_dir()))
    caches = []
    for _ in range(2):
        assert FirstForwardJob(TINY, "convert", str(tmp_path)).prepare()().form == "convert"
    assert sorted(caches) == sorted(tmp_path.iterdir())


def test_the_report_shows_means_losses_and_failures(tmp_path):
    def cell(name, ours):
        forms = {"plain": ModelTime(8.0, device_ms=7.0), "fuse": ours}
        return ModelCell("then", name, "9x9", "float32/nchw", 64, "inference", "eager", forms)

    stored = Results("Some GPU", {"then": Run("then", {}, 3e12)})
    stored.models = [
        cell("wins", ModelTime(1.0, device_ms=0.5, launches=30, hand_overs=2)),
        cell("loses", ModelTime(16.0)),
        cell("fails", ModelTime(failure="a|b")),
    ]
    stored.first_forwards = [FirstForward("then", "wins", "float32/nchw", 64, "fuse", 4.0)]
    stored.save(tmp_path / "gpu.json")
    report = render(load_results(tmp_path / "gpu.json"))
    for line in (
        "| fuse, inference, eager | 64 | **2.00x** (2) |",
        "| loses 9x9 | float32/nchw | 64 | fuse, inference, eager | 0.50x |",
        r"| fails 9x9 | float32/nchw | 64 | fuse, inference, eager | a\|b |",
        "| wins 9x9 | float32/nchw | 64 | 8.00 | 1.00 | **8.00x** | - / - | "
        "0.50 / 7.00 | 30 | 2 | 1 |",
        "| wins | float32/nchw | 64 | fuse | 4.0 | 1 |",
    ):
        assert line in report


@pytest.mark.gpu
def test_a_run_on_the_gpu_has_device_times(tmp_path):
    options = f"--models {TINY.name} --batch 2 --config bfloat16/nhwc --mode eager"
    assert main(["bench", *options.split(), "--reports", str(tmp_path)]) == 0
    cells = load_results(*tmp_path.glob("*.json")).models
    assert [all(it.device_ms for it in cell.forms.values()) for cell in cells] == [True, True]
