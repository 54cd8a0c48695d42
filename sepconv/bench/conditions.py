"""What NVML says about the GPU. Whatever it cannot tell is None, which means unknown."""

import multiprocessing
from functools import cache
from typing import Any

import torch

from sepconv.bench.results import Conditions

# The bits of nvmlClocksEventReasons that mean a slowdown. The others are idling and settings.
_THROTTLES = {"power cap": 0x04, "hardware slowdown": 0x08 | 0x80, "overheating": 0x20 | 0x40}
_SM_CLOCK, _MEMORY_CLOCK = 1, 2  # nvmlClockType_t


def read_conditions() -> Conditions:
    bits = _ask_gpu("CurrentClocksEventReasons")
    processes = _ask_gpu("ComputeRunningProcesses")
    # They are counted, since a container sees other numbers for them than the driver does. A
    # list that lacks even this process tells nothing.
    ours = 1 + len(multiprocessing.active_children())
    return Conditions(
        _ask_gpu("ClockInfo", _SM_CLOCK),
        _ask_gpu("ClockInfo", _MEMORY_CLOCK),
        None if bits is None else [cause for cause, mask in _THROTTLES.items() if bits & mask],
        len(processes) > ours if processes else None,
    )


def read_setup() -> dict[str, Any]:
    """The fields of a Run that NVML knows. The load is others' until we start our own work."""
    milliwatts, load = _ask_gpu("EnforcedPowerLimit"), _ask_gpu("UtilizationRates")
    return {
        "driver": driver_version(),
        "max_sm_mhz": _ask_gpu("MaxClockInfo", _SM_CLOCK),
        "max_memory_mhz": _ask_gpu("MaxClockInfo", _MEMORY_CLOCK),
        "power_limit_watts": milliwatts and milliwatts // 1000,
        "load_percent": None if load is None else load.gpu,
    }


def driver_version() -> str | None:
    version: str | None = _ask("nvmlSystemGetDriverVersion")
    return version


def gpu_uuid() -> str:
    """Unlike an index, it means the same GPU to CUDA and to NVML."""
    return f"GPU-{torch.cuda.get_device_properties(torch.cuda.current_device()).uuid}"


def _ask_gpu(what: str, *arguments: int) -> Any:
    handle = _ask("nvmlDeviceGetHandleByUUID", gpu_uuid())
    return None if handle is None else _ask(f"nvmlDeviceGet{what}", handle, *arguments)


def _ask(function: str, *arguments: object) -> Any:
    if (nvml := _nvml()) is None:
        return None
    try:
        return getattr(nvml, function)(*arguments)
    except (nvml.NVMLError, AttributeError):  # an old nvidia-ml-py lacks some functions
        return None


@cache
def _nvml() -> Any:
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml
