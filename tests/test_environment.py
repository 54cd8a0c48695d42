"""What is recorded of the GPU and the code, and `sepconv info`."""

import subprocess
from types import SimpleNamespace

import pynvml
import pytest
import torch

import sepconv
from sepconv.bench import conditions, environment
from sepconv.bench.results import Conditions
from sepconv.cli import main


@pytest.fixture
def nvml(monkeypatch):
    """The real module, so that a misspelt function fails, with the answers of a quiet GPU."""
    clocks = {pynvml.NVML_CLOCK_SM: 1980, pynvml.NVML_CLOCK_MEM: 2619}

    def answer(**functions):
        for name, function in functions.items():
            monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", function)

    monkeypatch.setattr(conditions, "_nvml", lambda: pynvml)
    monkeypatch.setattr(conditions, "gpu_uuid", lambda: "GPU-0")
    monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: "580.1")
    answer(
        HandleByUUID=lambda uuid: "handle",
        ClockInfo=lambda _, clock: clocks[clock],
        MaxClockInfo=lambda _, clock: clocks[clock],
        CurrentClocksEventReasons=lambda _: pynvml.nvmlClocksEventReasonGpuIdle,
        ComputeRunningProcesses=lambda _: ["ours"],
        EnforcedPowerLimit=lambda _: 700_000,
        UtilizationRates=lambda _: SimpleNamespace(gpu=0),
    )
    return answer


def test_a_quiet_gpu(nvml):
    assert conditions.read_conditions() == Conditions(1980, 2619, [], False)
    assert list(conditions.read_setup().values()) == ["580.1", 1980, 2619, 700, 0]


@pytest.mark.parametrize(
    ("reason", "flag"),
    [
        ("SwPowerCap", "power cap"),
        ("HwSlowdown", "hardware slowdown"),
        ("HwPowerBrakeSlowdown", "hardware slowdown"),
        ("SwThermalSlowdown", "overheating"),
        ("HwThermalSlowdown", "overheating"),
    ],
)
def test_throttling_and_sharing_are_seen(nvml, reason, flag):
    nvml(
        CurrentClocksEventReasons=lambda _: getattr(pynvml, f"nvmlClocksEventReason{reason}"),
        ComputeRunningProcesses=lambda _: ["ours", "theirs"],
    )
    assert conditions.read_conditions().flags == [flag, "shared GPU"]


def test_what_nvml_cannot_tell_is_unknown(nvml, monkeypatch):
    def refuse(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    nvml(CurrentClocksEventReasons=refuse, ComputeRunningProcesses=lambda _: [])
    assert conditions.read_conditions() == Conditions(1980, 2619, None, None)
    monkeypatch.setattr(conditions, "_nvml", lambda: None)
    assert conditions.read_conditions() == Conditions()
    assert set(conditions.read_setup().values()) == {None}


def test_the_commit_is_marked_if_the_code_has_changed(tmp_path, monkeypatch):
    module = tmp_path / "sepconv" / "module.py"
    module.parent.mkdir()
    module.touch()
    monkeypatch.setattr(environment, "_PACKAGE", module.parent)
    git = ["git", "-C", str(tmp_path), "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for command in ("init", "add .", "commit --no-gpg-sign -m a"):
        subprocess.run([*git, *command.split()], check=True, capture_output=True)
    commit, source = environment.commit(), environment.source_digest()
    (tmp_path / "results.json").touch()
    assert len(commit) == 12 and environment.commit() == commit
    module.write_text("changed = True")
    assert environment.commit() == f"{commit}-dirty" and environment.source_digest() != source


def test_info_gives_versions_and_settings_even_if_the_gpu_is_broken(monkeypatch, capsys):
    def broken():
        raise RuntimeError("the driver is too old")

    monkeypatch.setenv("SEPCONV_VARIANT", "tilde")
    monkeypatch.setattr(torch.cuda, "is_available", broken)
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    for text in (sepconv.__version__, torch.__version__, "the driver is too old", "'tilde'"):
        assert text in output
