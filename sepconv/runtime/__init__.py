"""Compiles, caches and launches plans: on a GPU, or on the emulator."""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from sepconv.plan import DeviceLimits, Plan

Launcher = Callable[[Sequence[Tensor | None], Tensor], None]
OLDEST_ARCHITECTURE = 75


class Backend(Protocol):
    limits: DeviceLimits

    def load(self, plan: Plan) -> Launcher:
        """Builds the plan's kernel, and returns a function of (operands, output) that runs it."""


@functools.cache
def backend_for(device: torch.device, emulate: bool) -> Backend | str:
    """What runs our kernels for tensors on this device, or why nothing does."""
    if device.type == "cpu" and emulate:
        from sepconv.runtime.emulator.backend import Emulator

        return Emulator()
    if device.type != "cuda":
        return f"the tensors are on {device.type}, not on a CUDA GPU"
    if torch.version.hip:
        return "this is a ROCm build of PyTorch"
    try:
        from sepconv.runtime import gpu, nvrtc

        architectures = nvrtc.architectures()
    except (ImportError, RuntimeError) as error:
        return f"NVRTC cannot be loaded; install cuda-bindings and nvidia-cuda-nvrtc ({error})"
    backend = gpu.Gpu(device.index)
    architecture = backend.limits.architecture
    if architecture < OLDEST_ARCHITECTURE:
        return f"the GPU is sm_{architecture}, and the kernels need sm_{OLDEST_ARCHITECTURE}"
    if architecture not in architectures:
        return f"the installed NVRTC cannot compile for this GPU (sm_{architecture})"
    return backend
