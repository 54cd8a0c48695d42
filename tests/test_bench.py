"""The benchmark's arithmetic, stored results, report and command line."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from sepconv.bench import measure, run, step
from sepconv.bench.floor import floor_us, step_floor_us
from sepconv.bench.report import render
from sepconv.bench.results import Cell, Measurement, Results, Run, load_results, put
from sepconv.bench.workloads import select_workloads
from sepconv.cli import main
from sepconv.dispatch import Launch
from sepconv.runtime.emulator.backend import Emulator

REPORTS = Path(__file__).parents[1] / "reports"


def cell(name, auto_us, **changes):
    peers = {"eager": Measurement(400.0), "compile": Measurement(200.0)}
    variants = {"auto": Measurement(auto_us, kernels=["register_depthwise_flat", "torch"])}
    return replace(
        Cell("then", "group", name, "float32/nchw", "1x1", 10, peers, variants), **changes
    )


def results(*cells):
    return Results("Some GPU", {"then": Run("then", {}, 3e12)}, list(cells))


def pretend_gpu(monkeypatch, name):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: name)
    monkeypatch.setattr(run, "backend_of", lambda device: Emulator())
    monkeypatch.setattr(run, "_describe_run", lambda: Run("now", {}, 3e12))
    monkeypatch.setattr(run, "_build_in_parallel", lambda *_: None)


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("SEPCONV_EMULATE")


@pytest.mark.parametrize(
    ("name", "config", "expected"),
    [
        ("kb82", "float32/nchw", 4 * 16 * 64 * (512**2 + 510**2) / 3e6),
        ("replknet_k27", "float32/nchw", 64 * 512 * 14**4 / 33.5e6),  # no tap over padding counts
        ("mobilenetv1_14", "bfloat16/nhwc", 2 * 2 * 128 * 512 * 14**2 / 3e6),
    ],
)
def test_floor(name, config, expected):
    (workload,) = select_workloads([name])
    assert floor_us(workload.problem(config), 3e12, 90) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("kb82", 4 * 16 * 64 * (3 * 512**2 + 2 * 510**2) / 3e6),
        ("replknet_k27", 3 * 64 * 512 * 14**4 / 33.5e6),
    ],
)
def test_step_floor(name, expected):
    (workload,) = select_workloads([name])
    assert step_floor_us(workload.problem("float32/nchw"), 3e12, 90) == pytest.approx(expected)


def test_the_report_uses_the_faster_peer_and_shows_losses_and_hand_overs():
    report = render(results(cell("wins", 25.0), cell("loses", 400.0)))
    assert "| group | **2.00x**, 10% (2) |" in report
    assert "| loses (group) | float32/nchw | 0.50x | register_depthwise_flat + PyTorch |" in report


def test_stored_text_stays_text():
    assert r"a\|b \<script\> \[x\](y) \*" in render(results(cell("a|b\n<script> [x](y) *", 1.0)))


def test_a_new_cell_replaces_only_its_own_row(tmp_path):
    stored = results(cell("a", 1.0), cell("b", 2.0), cell("a", 3.0, group="other"))
    stored.runs["now"] = Run("now", {}, 3e12)
    put(stored.cells, cell("a", 9.0, run="now"))
    stored.save(tmp_path / "gpu.json")
    assert load_results(tmp_path / "gpu.json") == stored
    assert [(it.run, it.variants["auto"].us) for it in stored.cells] == [
        ("now", 9),
        ("then", 2),
        ("then", 3),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not a sepconv results file"),
        ("[]", "not a sepconv"),
        ('{"format": 2}', "has format 2"),
    ],
)
def test_an_unreadable_results_file_is_named_and_left_alone(tmp_path, capsys, content, message):
    (tmp_path / "gpu.json").write_text(content)
    assert main(["report", "--reports", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err
    assert (tmp_path / "gpu.json").read_text() == content


def test_an_unknown_workload_lists_the_known_ones(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--workload", "kb99"])
    assert "no workload matches 'kb99'; choose from kernelbench" in capsys.readouterr().err


def test_committed_reports_match_their_results():
    sources = list(REPORTS.glob("*.json"))
    assert sources
    for source in sources:
        assert source.with_suffix(".md").read_text() == render(load_results(source))


def test_without_a_gpu_nothing_is_timed(no_gpu, tmp_path, capsys):
    source = Path(shutil.copy(next(REPORTS.glob("*.json")), tmp_path))
    before = source.read_bytes()
    assert main(["bench", "--workload", "kb86", "--reports", str(tmp_path)]) == 0
    output = capsys.readouterr().out
    assert "naive ok, tiled ok, register ok, fused ok" in output and "nothing was timed" in output
    assert source.read_bytes() == before and source.with_suffix(".md").exists()


def test_a_wrong_result_fails_the_run(no_gpu, tmp_path, capsys, monkeypatch):
    right = measure.call_public_function
    monkeypatch.setattr(measure, "call_public_function", lambda *call: 1.001 * right(*call))
    assert main(["bench", "--workload", "kb83", "--reports", str(tmp_path)]) == 1
    assert "naive wrong result" in capsys.readouterr().out


def test_a_kernel_that_writes_nothing_fails_the_check(monkeypatch):
    (workload,) = select_workloads(["kb82"])
    call = workload.shrunk(4, 8).operands("float32/nchw", "cpu"), workload.case.options
    assert measure.check(*call, "naive").failure is None
    monkeypatch.setattr(Launch, "_launch", property(lambda self: lambda operands, output: None))
    assert "is nan instead of" in measure.check(*call, "naive").failure


def test_running_out_of_memory_keeps_the_stored_cell(tmp_path, monkeypatch):
    stored = results(cell("kb82", 1.0, group="kernelbench"))
    stored.save(tmp_path / "some-gpu.json")
    starved = replace(stored.cells[0], variants={"auto": measure.OUT_OF_MEMORY})
    pretend_gpu(monkeypatch, stored.gpu)
    monkeypatch.setattr(run, "measure_cell", lambda *_: starved)
    run.run_on_gpu(select_workloads(["kb82"]), ["float32/nchw"], tmp_path)
    assert load_results(tmp_path / "some-gpu.json") == stored


def test_without_a_gpu_the_steps_of_depthwise_workloads_are_checked(no_gpu, tmp_path, capsys):
    command = ["bench", "--step", "--reports", str(tmp_path), "--workload"]
    assert main([*command, "convnext_14", "kb87", "--config", "bfloat16/nhwc"]) == 0
    output = capsys.readouterr().out
    assert "convnext_14 bfloat16/nhwc: auto ok" in output and "kb87" not in output
    with pytest.raises(SystemExit, match="2"):
        main([*command, "kb87"])


@pytest.mark.parametrize("operand", ["input", "depthwise_weight", "depthwise_bias"])
def test_one_wrong_element_of_a_gradient_fails_the_step(operand, device, monkeypatch):
    (workload,) = select_workloads(["convnext_14"])
    call = workload.shrunk(4, 8).with_batch(3), "float32/nchw", device.type
    monkeypatch.setattr(step, "_PART_ELEMENTS", 2 * 4 * 8 * 8)
    assert step.check_step(*call).failure is None

    def spoiled(*arguments, right=step.guarded_backward):
        gradients, calls = right(*arguments)
        gradients[operand].view(-1)[-1] += 1
        return gradients, calls

    monkeypatch.setattr(step, "guarded_backward", spoiled)
    assert f"wrong result: the gradient of {operand}: 1 of" in step.check_step(*call).failure


def test_steps_are_stored_and_reported_apart_from_forward_cells(tmp_path, monkeypatch):
    stored = results(cell("kb82", 100.0, group="kernelbench"))
    stored.save(tmp_path / "some-gpu.json")
    slow = cell("kb82", 800.0, group="kernelbench", run="now", peers={"eager": Measurement(400.0)})
    pretend_gpu(monkeypatch, stored.gpu)
    monkeypatch.setattr(run, "measure_step", lambda *_: slow)
    run.run_on_gpu(select_workloads(["kb82"]), ["float32/nchw"], tmp_path, step=True)
    loaded = load_results(tmp_path / "some-gpu.json")
    assert (loaded.cells, loaded.steps) == (stored.cells, [slow])
    forward, steps = render(loaded).split("## Training step")
    assert "**2.00x**" in forward and "0.50x" not in forward
    assert "| kb82 (kernelbench) | float32/nchw | 0.50x |" in steps
    assert "| kb82 | 1x1 | 10.0 | 400 | 800 | **0.50x** |" in steps


@pytest.mark.gpu
def test_a_step_on_the_gpu_stores_time_and_memory(tmp_path):
    assert main(["bench", "--step", "--workload", "convnext_14", "--reports", str(tmp_path)]) == 0
    (stored,) = load_results(*tmp_path.glob("*.json")).steps
    for it in (stored.peers["eager"], stored.variants["auto"]):
        assert it.us and it.peak_bytes >= 2 * 4 * 128 * 384 * 14 * 14
    assert len(stored.variants["auto"].kernels) > 1


@pytest.mark.gpu
def test_a_run_on_the_gpu_stores_every_variant(tmp_path):
    assert main(["bench", "--workload", "shufflenet_28", "--reports", str(tmp_path)]) == 0
    (path,) = tmp_path.glob("*.json")
    depthwise, separable = json.loads(path.read_text())["cells"]
    assert depthwise["variants"]["tiled"]["kernels"] == ["tiled_depthwise"]
    assert separable["variants"]["fused"]["kernels"] == ["fused_separable"]
    assert list(separable["peers"]) == ["eager", "compile"]
