"""Launches plans on the emulated GPU."""

import ctypes
import struct
import threading
import weakref
import zlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from torch import Tensor

from sepconv.arguments import POINTERS
from sepconv.errors import EmulatorFault
from sepconv.plan import DeviceLimits, Plan
from sepconv.runtime.backend import Launcher
from sepconv.runtime.emulator.host_build import load_library, unload_library
from sepconv.runtime.loaded import LoadedKernels
from sepconv.runtime.source import instantiation, kernel_files, read_files

_HERE = Path(__file__).parent
_KERNEL_FLAGS = (
    # The machine's library has loaded the standard ones. To link them takes a quarter of a build.
    "-fvisibility=hidden -nodefaultlibs "
    # An index past the end of a register array traps, and the trap becomes a fault.
    "-fsanitize=bounds -fsanitize-undefined-trap-on-error"
)
_STRUCT_PADDING = bytes(8)
_TENSOR_MAP = struct.Struct("Q3q4q4q4i")
_one_launch_at_a_time = threading.Lock()


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("element_bytes", ctypes.c_int64),
        ("is_dense", ctypes.c_int64),
        ("is_output", ctypes.c_int64),
        ("sizes", ctypes.c_int64 * 4),
        ("strides", ctypes.c_int64 * 4),
    )


class _HostKernel:
    """Each of its launchers holds it, and its library is unloaded after the last one."""

    def __init__(self, source: str, name: str) -> None:
        twins = read_files(_HERE, "primitives.cuh", "machine.h")
        files = {**kernel_files(), **twins, "instantiation.cpp": source}
        library = load_library(files, _KERNEL_FLAGS)
        self.entry = library[name]
        # At exit, a daemon thread may still be inside it.
        weakref.finalize(self, unload_library, library).atexit = False


_kernels: LoadedKernels[_HostKernel] = LoadedKernels()


class Emulator:
    def __init__(self, limits: DeviceLimits | None = None) -> None:
        self.limits = limits or DeviceLimits()

    def load(self, plan: Plan) -> Launcher:
        if excess := plan.exceeded_limit(self.limits):
            raise EmulatorFault(f"{plan.kernel.name}: {excess}")
        emulate = _machine().sepconv_emulate
        source = instantiation(plan)
        kernel = _kernels.get(source, lambda: _HostKernel(source, plan.kernel.name))
        # A seed from the plan varies the thread order and still lets a failure repeat.
        shape, seed = (plan.blocks, plan.threads, plan.shared_bytes), zlib.crc32(plan.arguments)

        def launch(operands: Sequence[Tensor | None], output: Tensor) -> None:
            given = (*operands, output)
            pointers = POINTERS.pack(*(0 if t is None else t.data_ptr() for t in given))
            packed = ctypes.create_string_buffer(pack_launch(plan, pointers) + _STRUCT_PADDING)
            tensors = [
                _describe(t, i in plan.written) for i, t in enumerate(given) if t is not None
            ]
            table = (_Tensor * len(tensors))(*tensors)
            with _one_launch_at_a_time:
                fault = emulate(kernel.entry, packed, *shape, table, len(tensors), seed)
            if fault is not None:
                raise EmulatorFault(f"{plan.kernel.name}: {fault.decode()}")

        return launch

    def prepare(self, plans: Sequence[Plan]) -> None:
        """Nobody serves a model on the emulator, so a build can wait until it is needed."""


def pack_launch(plan: Plan, pointers: bytes) -> bytes:
    """A kernel's arguments, with tensor maps in the emulator's form."""
    packed = bytearray(pointers + plan.arguments)
    for it in plan.tensor_maps:
        data = POINTERS.unpack(pointers)[it.operand]
        traits = (it.strides[0], it.rounds_to_tf32, it.is_swizzled)
        _TENSOR_MAP.pack_into(packed, it.offset, data, *traits, *it.sizes, *it.strides, *it.box)
    return bytes(packed)


def _describe(tensor: Tensor, is_output: bool) -> _Tensor:
    element_bytes = tensor.element_size()
    axes = zip(tensor.stride(), tensor.shape, strict=True)
    moving = sorted((stride * element_bytes, size) for stride, size in axes if stride and size > 1)
    is_dense, reach = True, element_bytes
    for stride, size in moving:
        is_dense, reach = is_dense and stride == reach, stride * size
    strides, sizes = zip(*reversed([(0, 1)] * (4 - len(moving)) + moving), strict=True)
    return _Tensor(tensor.data_ptr(), element_bytes, is_dense, is_output, sizes, strides)


@cache
def _machine() -> ctypes.CDLL:
    library = load_library(read_files(_HERE, "*.cpp", "*.h"), "-O2 -fno-semantic-interposition")
    library.sepconv_emulate.restype = ctypes.c_char_p
    return library
