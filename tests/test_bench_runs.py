"""What a run measures, saves and resumes, with the committed results in place of a GPU."""

import shutil
from collections import Counter
from dataclasses import replace

import pytest

from sepconv.bench.results import OUT_OF_MEMORY, Conditions, Measurement, load_results
from sepconv.bench.run import Outcome
from sepconv.cli import main
from tests.replay import H100, ReplayedGpu

pytestmark = pytest.mark.usefixtures("no_charts")

THREE = "--workload kb82 kb83 kb86"
TITLES = [f"{name} float32/nchw" for name in THREE.split()[1:]]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    def run(options, gpu=None):
        monkeypatch.setattr("sepconv.cli.bench.open_gpu", lambda: gpu or ReplayedGpu())
        return main(["bench", *options.split(), "--reports", str(tmp_path)])

    return run


@pytest.fixture
def stored(tmp_path):
    return lambda: load_results(*tmp_path.glob("*.json"))


def for_row(name, change):
    return lambda row: change(row) if getattr(row, "name", "") == name else row


def interrupt(row):
    raise KeyboardInterrupt


def with_auto(measurement, **changes):
    return lambda row: replace(row, variants={"auto": measurement}, **changes)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", {"cells": 2 * 44, "steps": 2 * 27}),
        (
            "--full",
            {"cells": 6 * 44, "steps": 6 * 27, "models": 80, "first_forwards": 3}
            | {"eager_calls": 1, "first_calls": 1},
        ),
        ("--config float16/nchw float16/nchw", {"cells": 44}),
        ("--full --workload kb82 kb86", {"cells": 12, "steps": 6}),
        ("--full --workload kb86", {"cells": 6}),
        ("--full --step --workload large", {"steps": 6 * 7}),
        ("--step --host", {"steps": 27, "eager_calls": 1, "first_calls": 1}),
        ("--models", {"models": 80, "first_forwards": 3}),
        ("--models a b a --batch 8 --config float16/nchw --task step --mode eager", {"models": 2}),
    ],
)
def test_the_options_pick_the_tasks(options, expected, bench, monkeypatch):
    chosen = []
    monkeypatch.setattr(
        "sepconv.cli.bench.run_tasks", lambda tasks, *_: chosen.extend(tasks) or Outcome()
    )
    assert bench(options) == 0
    assert Counter(task.table for task in chosen) == expected


@pytest.mark.parametrize(
    "options", ["--mode eager", "--models --workload kb82", "--host --config float16/nchw"]
)
def test_options_that_do_not_go_together_are_refused(options, bench):
    with pytest.raises(SystemExit, match="2"):
        bench(options)


def test_two_layers_of_one_name_are_refused(bench, tmp_path, capsys):
    path = tmp_path / "kernelbench.toml"
    path.write_text(
        '[[workload]]\nname="kb82"\noperator="depthwise"\ninput=[1,1,9,9]\nkernel_size=3'
    )
    with pytest.raises(SystemExit, match="2"):
        bench(f"--workload kb82 --workloads {path}")
    assert "two different workloads are named 'kb82'" in capsys.readouterr().err


def test_an_interrupted_run_keeps_its_rows_and_resumes_once(bench, stored, tmp_path, capsys):
    assert bench(THREE, ReplayedGpu(change=for_row("kb83", interrupt))) == 130
    assert [it.name for it in stored().cells] == ["kb82"]
    main(["report", "--reports", str(tmp_path)])
    assert "**1 unfinished run:**" in (tmp_path / "README.md").read_text()

    resumed, again = ReplayedGpu(), ReplayedGpu()
    assert bench(THREE, resumed) == 0
    assert resumed.built == resumed.measured == TITLES[1:]
    output = capsys.readouterr().out
    assert "Resuming the run of" in output and "[3/3, " in output
    assert len(stored().runs) == 2 and "unfinished" not in (tmp_path / "README.md").read_text()
    assert bench(THREE, again) == 0 and again.measured == TITLES


def test_every_kind_of_task_resumes(bench):
    options = "--step --workload convnext_14 --host --models mobilenetv2_100 --mode eager"
    is_last = lambda row: getattr(row, "task", "") == "step" and row.batch == 1  # noqa: E731
    assert (
        bench(options, ReplayedGpu(change=lambda it: interrupt(it) if is_last(it) else it)) == 130
    )
    resumed = ReplayedGpu()
    assert bench(options, resumed) == 0
    assert resumed.measured == [
        f"mobilenetv2_100 {config} batch 1 eager step"
        for config in ("float32/nchw", "bfloat16/nhwc")
    ]


@pytest.mark.parametrize(
    ("options", "of_run"),
    [
        (f"{THREE} --restart", {}),
        (f"{THREE} kb87", {}),
        (THREE, {"source": "edited"}),
        (THREE, {"versions": {"torch": "3"}}),
        (THREE, {"tuning": "tuned"}),
    ],
)
def test_other_work_or_other_code_does_not_resume(options, of_run, bench):
    bench(THREE, ReplayedGpu(change=for_row("kb83", interrupt)))
    gpu = ReplayedGpu(**of_run)
    assert bench(options, gpu) == 0 and gpu.measured[:3] == TITLES


def test_the_time_limit_leaves_the_rest_and_a_wrong_result_for_the_next_run(
    bench, monkeypatch, capsys
):
    wrong = ReplayedGpu(change=with_auto(Measurement(failure="wrong result: 1 element")))
    with monkeypatch.context() as patch:
        patch.setattr("time.monotonic", lambda: 100 * len(wrong.measured))
        assert bench(f"{THREE} --time-limit 60", wrong) == 1
    assert "the time limit left 2 tasks" in capsys.readouterr().err
    resumed = ReplayedGpu()
    assert bench(THREE, resumed) == 1 and resumed.measured == TITLES[1:]


def test_a_filtered_run_replaces_its_own_rows_and_no_others(bench, stored, tmp_path):
    shutil.copy(H100, tmp_path)
    before = stored()
    assert bench("--workload kb82 --commit abc123", ReplayedGpu(before.gpu)) == 0
    after = stored()
    changed = [new for old, new in zip(before.rows(), after.rows(), strict=True) if old != new]
    ((table, row),) = changed
    assert (table, row.key) == ("cells", ("kernelbench", "kb82", "float32/nchw"))
    assert after.runs[row.run].commit == "abc123"
    assert all(before.runs[key] == run for key, run in after.runs.items() if key != row.run)


def test_a_workload_that_is_too_large_is_reported_and_the_run_goes_on(bench, tmp_path, capsys):
    gpu = ReplayedGpu(change=for_row("kb82", with_auto(OUT_OF_MEMORY, peers={})))
    assert bench(THREE, gpu) == 0 and gpu.measured == TITLES
    assert "kb82 float32/nchw: too large for the free memory" in capsys.readouterr().out
    page = (tmp_path / "some-gpu.md").read_text()
    assert "| kb82 (kernelbench) | float32/nchw | auto | out of memory |" in page


def test_running_out_of_memory_keeps_stored_times_only_of_the_same_layer(bench, stored, capsys):
    bench("--workload kb82")
    before = stored()
    bench("--workload kb82", ReplayedGpu(change=with_auto(OUT_OF_MEMORY)))
    assert stored() == before and "keeps its result from an earlier run" in capsys.readouterr().out
    bench("--workload kb82", ReplayedGpu(change=with_auto(OUT_OF_MEMORY, layer="larger")))
    assert stored().cells[0].auto == OUT_OF_MEMORY


def test_throttling_and_a_busy_gpu_are_flagged_as_they_happen(bench, capsys):
    slowed = Measurement(1.0, conditions=Conditions(900, 2600, ["power cap"], shared=True))
    assert (
        bench(THREE, ReplayedGpu(change=for_row("kb83", with_auto(slowed)), load_percent=80)) == 0
    )
    output = capsys.readouterr().out
    assert "already 80% busy" in output and "an unsteady host: 1 row" in output
    assert "auto 1.0 us (FLAGGED: power cap, shared GPU)" in output


def test_a_damaged_results_file_stops_the_run_before_it_measures(bench, tmp_path):
    (tmp_path / "some-gpu.json").write_text("{")
    gpu = ReplayedGpu()
    assert bench(THREE, gpu) == 2 and not gpu.measured
    assert (tmp_path / "some-gpu.json").read_text() == "{"


def test_a_measurement_that_fails_does_not_end_the_run(bench, stored, capsys):
    def fails(row):
        raise RuntimeError("canUse32BitIndexMath")

    assert bench(THREE, ReplayedGpu(change=for_row("kb83", fails))) == 2
    assert [it.name for it in stored().cells] == ["kb82", "kb86"]
    assert "kb83 float32/nchw: not measured: RuntimeError: canUse32" in capsys.readouterr().out


def test_an_error_that_spoils_the_gpu_leaves_the_run_to_be_resumed(bench, monkeypatch):
    def faults(*_):
        raise RuntimeError("an illegal memory access")

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="illegal"):
        patch.setattr("sepconv.bench.run.synchronize", faults)
        bench(THREE, ReplayedGpu(change=for_row("kb83", faults)))
    resumed = ReplayedGpu()
    assert bench(THREE, resumed) == 0 and resumed.measured == TITLES[1:]


def test_a_report_that_cannot_be_written_does_not_hide_a_wrong_result(bench, tmp_path, capsys):
    (tmp_path / "coverage.json").write_text("{}")
    assert bench(THREE) == 2 and "coverage.json is not a sepconv" in capsys.readouterr().err
    assert bench(THREE, ReplayedGpu(change=with_auto(Measurement(failure="wrong result")))) == 1
