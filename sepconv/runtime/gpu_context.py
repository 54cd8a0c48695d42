"""The CUDA context that PyTorch uses for a device, and the manners of calling the driver in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver


class Context:
    def __init__(self, index: int) -> None:
        self.index = index
        (self.device,) = checked(driver.cuDeviceGet(index))
        (self.handle,) = checked(driver.cuDevicePrimaryCtxRetain(self.device))

    @contextmanager
    def made_current(self) -> Iterator[None]:
        """A thread may have another device's context, or none."""
        self.push()
        try:
            yield
        finally:
            self.pop()

    def push(self) -> None:
        checked(driver.cuCtxPushCurrent(self.handle))

    def pop(self) -> None:
        checked(driver.cuCtxPopCurrent())


@contextmanager
def allowed_during_capture() -> Iterator[None]:
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    (earlier,) = checked(driver.cuThreadExchangeStreamCaptureMode(relaxed))
    try:
        yield
    finally:
        checked(driver.cuThreadExchangeStreamCaptureMode(earlier))


def checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        status = driver.CUresult(result[0])
        description = driver.cuGetErrorString(status)[1].decode()
        raise RuntimeError(f"CUDA driver error {status.name}: {description}")
    return result[1:]
