"""The C++ and CUDA text of an export: kernels/, the templates, and the plans written out."""

import re
import struct
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from sepconv.arguments import padded
from sepconv.describe import UNIT_AXIS
from sepconv.export.tuned import Tuned
from sepconv.plan import Plan
from sepconv.problem import Axis, Problem, View
from sepconv.runtime.source import config, entry_point, kernel_files, read_files
from sepconv.tensor_map import TensorMap

TEMPLATE_DIR = Path(__file__).parent / "templates"
_LOCAL_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)
_TYPES = {
    torch.float32: "kFloat32",
    torch.float16: "kFloat16",
    torch.bfloat16: "kBFloat16",
    torch.float64: "kFloat64",
}
_WIDTH = 100


def cpp_source() -> str:
    return _joined(["binding.cpp"])


def cuda_source(kernels: Sequence[Tuned], architecture: int) -> str:
    files = [*(it.plan.kernel.file for it in kernels), "launch_general.cu", "launch_tuned.cu"]
    builds = "".join(_build(it, architecture) for it in kernels)
    names = ", ".join(f"{_namespace(it)}::describe()" for it in kernels)
    return (
        f"{_joined(files)}\n{_heading('the plans for this problem')}"
        f"namespace sepconv {{\n\n{builds}"
        "const std::vector<TunedKernel>& tuned_kernels() {\n"
        f"  static const std::vector<TunedKernel> kernels = {{{names}}};\n"
        "  return kernels;\n"
        "}\n\n}  // namespace sepconv\n"
    )


def _joined(names: Iterable[str]) -> str:
    """The files as one text, each after those that it includes."""
    files = kernel_files() | read_files(TEMPLATE_DIR, "*.cu", "*.cuh", "*.cpp", "*.h")
    parts: dict[str, str] = {}

    def add(name: str) -> None:
        if name not in parts:
            for included in _LOCAL_INCLUDE.findall(files[name]):
                add(included)
            text = _LOCAL_INCLUDE.sub("", files[name]).replace("#pragma once\n", "")
            parts[name] = _heading(name) + re.sub(r"\n{3,}", "\n\n", text)

    for name in names:
        add(name)
    return "\n".join(parts.values())


def _heading(title: str) -> str:
    return f"// {f'==== {title} ':=<{_WIDTH - 3}}\n\n"


def _namespace(tuned: Tuned) -> str:
    return f"tuned_{tuned.problem.operator}"


def _build(tuned: Tuned, architecture: int) -> str:
    kernel = tuned.plan.kernel
    entry = f"SEPCONV_ENTRY({kernel.name})"
    shared_bytes = max(it.shared_bytes for it in tuned.launches.values())
    launches = "".join(_launch(images, plan) for images, plan in tuned.launches.items())
    return (
        f"namespace {_namespace(tuned)} {{\n\n{config(tuned.plan)}"
        f"using Kernel = BuiltFor<{kernel.template}<Config>, {architecture}, {architecture}>;\n"
        f"{entry_point(tuned.plan)}\n"
        "TunedKernel describe() {\n"
        f"  TunedKernel kernel = {_braced((entry, architecture, shared_bytes))};\n"
        f"{_planned(tuned.problem)}"
        "  // Images, blocks, threads and shared bytes; the bulk copies; the arguments\n"
        f"{launches}"
        f"  return kernel;\n}}\n\n}}  // namespace {_namespace(tuned)}\n\n"
    )


def _planned(problem: Problem) -> str:
    members = {
        "type": f"Type::{_TYPES[problem.dtype]}",
        "input": _view(problem.input),
        "output": _view(problem.output),
    }
    if first := problem.depthwise:
        members |= _layer("depthwise", first.weight, first.bias, first.rows, first.cols)
    if second := problem.pointwise:
        members |= _layer("product", second.weight, second.bias, UNIT_AXIS, UNIT_AXIS)
        members["allows_tf32"] = str(second.tf32).lower()
    return "".join(f"  kernel.planned.{name} = {value};\n" for name, value in members.items())


def _layer(name: str, weight: View, bias: View | None, *axes: Axis) -> dict[str, str]:
    return {
        f"{name}.weight": _view(weight),
        f"{name}.bias": _view(bias) if bias else "{}",
        f"{name}.stride": _braced(it.stride for it in axes),
        f"{name}.padding": _braced(it.padding[0] for it in axes),
        f"{name}.dilation": _braced(it.dilation for it in axes),
    }


def _view(view: View) -> str:
    return _braced([_braced((*view.shape, 1, 1, 1)[:4]), _braced(view.strides)])


def _launch(images: int, plan: Plan) -> str:
    words = [word for (word,) in struct.iter_unpack("I", padded(plan.arguments, 4))]
    parts = (
        f"{images}, {plan.blocks}, {plan.threads}, {plan.shared_bytes},",
        f"{_braced(map(_bulk_copy, plan.tensor_maps))},",
        f"{_braced(words)}}});",
    )
    indent = " " * 6
    lines = [
        textwrap.fill(it, _WIDTH, initial_indent=indent, subsequent_indent=indent) for it in parts
    ]
    return "  kernel.launches.push_back({\n" + "\n".join(lines) + "\n"


def _bulk_copy(described: TensorMap) -> str:
    element_bytes, *strides = described.strides
    data_type = "TFLOAT32" if described.rounds_to_tf32 else f"UINT{8 * element_bytes}"
    return _braced(
        [
            described.operand,
            described.offset,
            f"CU_TENSOR_MAP_DATA_TYPE_{data_type}",
            f"CU_TENSOR_MAP_SWIZZLE_{'128B' if described.is_swizzled else 'NONE'}",
            *map(_braced, (described.sizes, strides, described.box)),
        ]
    )


def _braced(values: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, values))}}}"
