"""Loads kernels into a context, and unloads one when nothing can run it any more."""

import threading
import weakref
from collections import deque
from typing import Any

import torch
from cuda.bindings import driver

from sepconv.runtime import nvrtc
from sepconv.runtime.gpu_context import Context, allowed_during_capture, checked
from sepconv.runtime.loaded import LoadedKernels

DEFAULT_STREAM = 0  # the legacy stream, which cannot be captured

_pinned: set["Function"] = set()


class Function:
    """A loaded kernel. Each of its launchers holds it."""

    def __init__(self, handle: int, index: int) -> None:
        self.handle = handle
        self.streams = {DEFAULT_STREAM}  # where it may still be running
        self._index = index

    def will_run_on(self, stream: int) -> None:
        """Must precede each launch on the current stream, unless that is the default one."""
        if self in _pinned:
            return
        # A graph may be replayed at any time.
        if _may_be_capturing(stream):
            _pinned.add(self)
        elif stream not in self.streams:
            self.streams.add(stream)
            # An external stream, whose id is its address, may be gone before we can ask about it.
            if torch.cuda.current_stream(self._index).stream_id == stream:
                _pinned.add(self)


class Functions:
    def __init__(self, context: Context, architecture: int, block_shared_bytes: int) -> None:
        self._context = context
        self._architecture = architecture
        self._block_shared_bytes = block_shared_bytes
        self._loaded: LoadedKernels[Function] = LoadedKernels()
        self._retired: deque[tuple[Any, set[int]]] = deque()  # a module, and its streams
        self._unloading = threading.Lock()

    def __contains__(self, source: str) -> bool:
        return source in self._loaded

    def get(self, source: str, name: str) -> Function:
        return self._loaded.get(source, lambda: self._load(source, name))

    def _load(self, source: str, name: str) -> Function:
        image = nvrtc.cubin(source, self._architecture)
        shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with self._context.made_current(), allowed_during_capture():
            (module,) = checked(driver.cuModuleLoadData(image))
            (handle,) = checked(driver.cuModuleGetFunction(module, name.encode()))
            checked(driver.cuFuncSetAttribute(handle, shared, self._block_shared_bytes))
            self._unload_retired()
        function = Function(int(handle), self._context.index)
        # The last reference may go at any moment, so the driver's part waits for the next load.
        retire = weakref.finalize(function, self._retired.append, (module, function.streams))
        retire.atexit = False
        return function

    def _unload_retired(self) -> None:
        """Never waits: a kernel whose streams are busy or capturing is left for another time."""
        if _may_be_capturing(torch._C._cuda_getCurrentRawStream(self._context.index)):
            return
        with self._unloading:
            for _ in range(len(self._retired)):
                module, streams = self._retired.popleft()
                if all(map(_is_idle, streams)):
                    checked(driver.cuModuleUnload(module))
                else:
                    self._retired.append((module, streams))


def _may_be_capturing(stream: int) -> bool:
    error, status = driver.cuStreamIsCapturing(stream)
    return bool(error or status)


def _is_idle(stream: int) -> bool:
    # A query would break the stream's capture.
    return not _may_be_capturing(stream) and not driver.cuStreamQuery(stream)[0]
