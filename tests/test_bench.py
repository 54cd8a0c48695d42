"""The benchmark's floors and checks, and its runs on the emulator and on a real GPU."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from sepconv.bench import measure, step
from sepconv.bench.floor import floor_us, step_floor_us
from sepconv.bench.results import load_results
from sepconv.bench.workloads import select_workloads
from sepconv.cli import main
from sepconv.dispatch import Launch
from tests.replay import H100

pytestmark = pytest.mark.usefixtures("no_charts")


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


def test_an_unknown_workload_lists_the_known_ones(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--workload", "kb99"])
    assert "no workload matches 'kb99'; choose from kernelbench" in capsys.readouterr().err


def test_without_a_gpu_nothing_is_timed(no_gpu, tmp_path, capsys):
    source = Path(shutil.copy(H100, tmp_path))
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
    monkeypatch.setattr(Launch, "_launcher", property(lambda self: lambda operands, output: None))
    monkeypatch.setattr("sepconv.dispatch.routes", {})
    monkeypatch.setattr("sepconv.shortcut.shortcuts", {})
    monkeypatch.setattr("sepconv.guard.shortcuts", {})
    assert "is nan instead of" in measure.check(*call, "naive").failure


def test_a_peer_that_fails_is_reported_in_place_of_its_time():
    def too_large():
        raise RuntimeError("canUse32BitIndexMath")

    assert measure.timed_peer([too_large]).failure == "RuntimeError: canUse32BitIndexMath"


def test_without_a_gpu_the_steps_of_depthwise_workloads_are_checked(no_gpu, tmp_path, capsys):
    command = ["bench", "--step", "--reports", str(tmp_path), "--workload"]
    assert main([*command, "convnext_14", "kb87", "--config", "bfloat16/nhwc"]) == 0
    output = capsys.readouterr().out
    assert "convnext_14 bfloat16/nhwc step: auto ok" in output and "kb87" not in output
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


@pytest.mark.gpu
def test_a_step_on_the_gpu_stores_time_and_memory(tmp_path):
    assert main(["bench", "--step", "--workload", "convnext_14", "--reports", str(tmp_path)]) == 0
    (stored,) = load_results(*tmp_path.glob("*.json")).steps
    for it in (stored.peers["eager"], stored.variants["auto"]):
        assert it.us and it.peak_bytes >= 2 * 4 * 128 * 384 * 14 * 14
    assert len(stored.variants["auto"].kernels) > 1


@pytest.mark.gpu
def test_cached_memory_does_not_starve_a_timing(run_python):
    run_python("""
import torch
from sepconv.bench.timing import time_on_device

size = 2**28
torch.cuda.set_per_process_memory_fraction(1.5 * size / torch.cuda.mem_get_info()[1])
def call():
    return torch.zeros(size, dtype=torch.uint8, device="cuda")
call()
assert time_on_device([call]).median_us > 0
""")


@pytest.mark.gpu
def test_a_run_on_the_gpu_stores_every_variant(tmp_path):
    assert main(["bench", "--workload", "shufflenet_28", "--reports", str(tmp_path)]) == 0
    (path,) = tmp_path.glob("*.json")
    depthwise, separable = json.loads(path.read_text())["cells"]
    assert depthwise["variants"]["tiled"]["kernels"] == ["tiled_depthwise"]
    assert separable["variants"]["fused"]["kernels"] == ["fused_separable"]
    assert list(separable["peers"]) == ["eager", "compile"]
    (run,) = load_results(path).runs.values()
    assert run.driver and run.max_sm_mhz and run.source and not run.unfinished
    assert depthwise["variants"]["auto"]["conditions"]["sm_mhz"]


@pytest.mark.gpu
def test_a_workload_beyond_the_gpus_memory_does_not_end_the_run(tmp_path):
    options = "--workload mobilenetv2_7 --batch 10000000 2 --forward --step"
    assert main(["bench", *options.split(), "--reports", str(tmp_path)]) == 0
    results = load_results(*tmp_path.glob("*.json"))
    assert [it.auto.failure for it in results.cells + results.steps] == ["out of memory", None] * 2
