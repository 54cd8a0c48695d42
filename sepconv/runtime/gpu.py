"""Loads and launches kernels through the CUDA driver, in the context and stream PyTorch uses."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver

from sepconv.plan import DeviceLimits, Plan
from sepconv.runtime import nvrtc
from sepconv.runtime.backend import Launcher
from sepconv.runtime.gpu_launch import launcher
from sepconv.runtime.source import instantiation


class Gpu:
    def __init__(self, index: int) -> None:
        self.index = index
        self._functions: dict[str, Any] = {}  # never unloaded: a CUDA graph may hold one
        (device,) = _checked(driver.cuDeviceGet(index))
        (self._context,) = _checked(driver.cuDevicePrimaryCtxRetain(device))
        self.context = int(self._context)

        def attribute(name: str) -> int:
            which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(_checked(driver.cuDeviceGetAttribute(which, device))[0])

        major, minor = (attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        self.limits = DeviceLimits(
            architecture=10 * major + minor,
            multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
            block_shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            multiprocessor_shared_bytes=attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
            block_threads=attribute("MAX_THREADS_PER_BLOCK"),
            grid_blocks=attribute("MAX_GRID_DIM_X"),
        )
        self._block_shared_bytes = self.limits.block_shared_bytes

    def load(self, plan: Plan) -> Launcher:
        source = instantiation(plan)
        if source not in self._functions:
            self._functions[source] = self._load_function(source, plan.kernel.name)
        return launcher(plan, int(self._functions[source]), self)

    def fail(self, status: int) -> None:
        _checked((driver.CUresult(status),))

    def _load_function(self, source: str, name: str) -> Any:
        image = nvrtc.cubin(source, self.limits.architecture)
        shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with self.made_current(), _allowed_during_capture():
            (module,) = _checked(driver.cuModuleLoadData(image))
            (function,) = _checked(driver.cuModuleGetFunction(module, name.encode()))
            _checked(driver.cuFuncSetAttribute(function, shared, self._block_shared_bytes))
        return function

    @contextmanager
    def made_current(self) -> Iterator[None]:
        """A thread may have another device's context, or none."""
        _checked(driver.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            _checked(driver.cuCtxPopCurrent())


@contextmanager
def _allowed_during_capture() -> Iterator[None]:
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    (earlier,) = _checked(driver.cuThreadExchangeStreamCaptureMode(relaxed))
    try:
        yield
    finally:
        _checked(driver.cuThreadExchangeStreamCaptureMode(earlier))


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        description = driver.cuGetErrorString(result[0])[1].decode()
        raise RuntimeError(f"CUDA driver error {result[0].name}: {description}")
    return result[1:]
