"""Runs an exported file on CPU tensors: its Python, its binding, its launch code and its kernels.

Only load_inline, the CUDA runtime and kernels/primitives.cuh are replaced.
"""

import ctypes
import importlib.util
import os
import shlex
import struct
import subprocess
import sysconfig
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch.utils import cpp_extension

from sepconv.arguments import POINTERS
from sepconv.export import export_problem
from sepconv.export.tuned import problem_of, tuned_kernels
from sepconv.plan import DeviceLimits
from sepconv.problem_file import load_problem
from sepconv.runtime.emulator import backend as emulator
from sepconv.runtime.source import kernel_files, read_files

MOCKS = Path(__file__).parent / "export_mocks"
H100 = DeviceLimits()
STREAM = 0x5EED
UNRESERVED_SHARED_BYTES = 48 * 1024
_Address, _int = ctypes.c_void_p, ctypes.c_int
_Hook = ctypes.CFUNCTYPE(_int, _Address, _int, _int, _int, _Address, _Address)
_VIEW = struct.Struct("4q4qQ")
# Where a Convolution of convolution.h has the tensor of each of a Call's pointers
_VIEW_OFFSETS = {0: 8, 6: 80, 1: 152, 2: 224, 3: 344, 4: 416}
_ELEMENT_BYTES = (4, 2, 2, 8)


class _State(ctypes.Structure):
    _fields_ = (
        ("architecture", _int),
        ("shared_limit", _int),
        ("shared_reserved", _int),
        ("stream", _Address),
        ("convolution", _Address),
        ("launch", _Hook),
    )


class Launch(NamedTuple):
    kernel: str  # "general", or the name of a tuned one
    images: int


class Builder:
    """Compiles the binding once, since it is the same for every problem and takes the longest."""

    def __init__(self, folder):
        self._folder, self._bindings = folder, {}

    def load_inline(self, name, cpp_sources, cuda_sources, functions, **_):
        definitions = "".join(
            f'm.def("{it}", torch::wrap_pybind_function({it}));' for it in functions
        )
        binding = cpp_sources.replace(".is_cuda()", ".is_cpu()")
        binding += f"PYBIND11_MODULE(emulated, m) {{{definitions}}}"
        folder = self._folder / name
        folder.mkdir()
        if binding not in self._bindings:
            (folder / "binding.cpp").write_text(binding)
            includes = [*cpp_extension.include_paths(), sysconfig.get_path("include")]
            _compile(folder, "-std=c++20", "-c", "binding.cpp", *(f"-I{it}" for it in includes))
            self._bindings[binding] = folder / "binding.o"
        (folder / "exported.cu").write_text(cuda_sources)
        _compile(
            folder,
            *("-std=c++17", "-Og", "-fwrapv", f"-D__CUDA_ARCH__={10 * H100.architecture}", "-I."),
            *(MOCKS / "mock_gpu.cpp", self._bindings[binding], "-o", "emulated.so"),
            # The library's own emulated kernels have the same names, and are global.
            *("-shared", "-Wl,-Bsymbolic", f"-L{cpp_extension.TORCH_LIB_PATH}"),
            *("-lc10", "-ltorch_cpu", "-ltorch_python"),
        )
        emulator._machine()
        spec = importlib.util.spec_from_file_location(f"{name}.emulated", folder / "emulated.so")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


def _compile(folder, *arguments):
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    command = [*compiler, "-w", "-fPIC", "-fvisibility=hidden", f"-I{MOCKS}", *arguments]
    subprocess.run(command, cwd=folder, check=True)


class EmulatedExport:
    def __init__(self, path, builder):
        self.problem = load_problem(path)
        self.tuned = tuned_kernels(problem_of(self.problem, H100), H100)
        twins = read_files(emulator._HERE, "primitives.cuh", "machine.h")
        with patch.dict(kernel_files(), twins):
            text = export_problem(self.problem, H100)
        self.names = {}
        with patch.object(cpp_extension, "load_inline", builder.load_inline):
            exec(text, self.names)
        self.extension = self.names["conv_extension"]
        self._library = ctypes.CDLL(self.extension.__file__)
        self.gpu = _State.in_dll(self._library, "mock_gpu")
        self.gpu.launch = self._hook = _Hook(self._launch)
        self.reset()

    def reset(self):
        self.gpu.architecture, self.gpu.shared_limit = H100.architecture, H100.block_shared_bytes
        self.gpu.shared_reserved, self.gpu.stream = 0, STREAM
        self.launches, self.fault, self.runs_kernels = [], None, True

    def models(self, **changes):
        """A Model and a ModelNew, each built after the same seed."""
        positional, keywords = self.problem.constructor_call(changes)
        models = []
        for cls in (self.problem.module.Model, self.names["ModelNew"]):
            torch.manual_seed(42)
            models.append(cls(*positional, **keywords))
        return models

    def run(self, function, *arguments):
        """Its result and its launches. A fault is raised in place of the launch error."""
        self.launches, self.fault = [], None
        try:
            return function(*arguments), self.launches
        finally:
            if self.fault:
                raise self.fault

    def _launch(self, function, blocks, threads, shared_bytes, arguments, stream):
        try:
            assert stream == STREAM
            assert shared_bytes <= max(UNRESERVED_SHARED_BYTES, self.gpu.shared_reserved)
            shape = (blocks, threads, shared_bytes)
            launch = self._identify(function, shape, arguments)
            self.launches.append(launch)
            if self.runs_kernels:
                tensors = self._tensors(arguments, launch.images)
                fault = emulator._machine().sepconv_emulate(
                    _Address(function), _Address(arguments), *shape, tensors, len(tensors), 0
                )
                assert fault is None, fault
        except AssertionError as error:
            self.fault = error
        return self.fault is not None

    def _identify(self, function, shape, arguments):
        """A tuned launch must be one of the library's plans, byte for byte."""
        for tuned in self.tuned:
            name = tuned.plan.kernel.name
            if ctypes.cast(self._library[name], _Address).value != function:
                continue
            for images, plan in tuned.launches.items():
                actual = ctypes.string_at(arguments, POINTERS.size + len(plan.arguments))
                expected = emulator.pack_launch(plan, actual[: POINTERS.size])
                if actual == expected and (plan.blocks, plan.threads, plan.shared_bytes) == shape:
                    return Launch(name, images)
            raise AssertionError(f"no plan of {name} has these arguments")
        return Launch("general", self._views()[0][0])

    def _views(self):
        convolution = self.gpu.convolution
        return {
            slot: _VIEW.unpack(ctypes.string_at(convolution + offset, _VIEW.size))
            for slot, offset in _VIEW_OFFSETS.items()
        }

    def _tensors(self, arguments, images):
        """What the launch may touch: the parameters, and its own images."""
        pointers = POINTERS.unpack(ctypes.string_at(arguments, POINTERS.size))
        size = _ELEMENT_BYTES[_int.from_address(self.gpu.convolution).value]
        described = []
        for slot, (*numbers, data) in self._views().items():
            shape, strides = numbers[:4], numbers[4:]
            if slot in (0, 6):
                shape[0], data = images, pointers[slot]
            if data:
                described.append(
                    emulator._describe(_as_tensor(data, shape, strides, size), slot == 6)
                )
        return (emulator._Tensor * len(described))(*described)


def _as_tensor(data, shape, strides, size):
    return SimpleNamespace(
        shape=shape, stride=lambda: strides, data_ptr=lambda: data, element_size=lambda: size
    )
