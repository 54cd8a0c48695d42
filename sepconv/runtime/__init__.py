"""Compiles, caches and launches plans: on a GPU, or on the emulator."""

import contextlib
import functools
import os

import torch

from sepconv.runtime.backend import Backend, Launcher

# Imported now to keep the time out of the first call. backend_for() reports a failure.
with contextlib.suppress(ImportError):
    import sepconv.runtime.gpu  # noqa: F401

__all__ = ["Backend", "Launcher", "backend_for"]

OLDEST_ARCHITECTURE = 75


@functools.cache
def backend_for(device: torch.device, emulate: bool) -> Backend | str:
    """What runs our kernels for tensors on this device, or why nothing does."""
    if device.type == "cpu" and emulate:
        from sepconv.runtime.emulator.backend import Emulator

        return Emulator()
    if device.type != "cuda":
        return f"the tensors are on {device.type}, not on a CUDA GPU"
    if os.name != "posix":
        return "the kernel cache does not support this operating system"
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
