"""Puts an exported file together."""

import textwrap
from collections.abc import Sequence

from sepconv import __version__
from sepconv.errors import ProblemFileError
from sepconv.export.model_source import EXTENSION, model_source
from sepconv.export.sources import TEMPLATE_DIR, cpp_source, cuda_source
from sepconv.export.tuned import Tuned, problem_of, tuned_kernels
from sepconv.plan import DeviceLimits
from sepconv.problem import Problem
from sepconv.problem_file import Layer, ProblemFile
from sepconv.runtime.source import read_files

_WHY = {
    "depthwise": "A depthwise layer has few operations for each byte, so its time should be that "
    "of one read and one write. PyTorch's NCHW kernel loads every tap of every output separately; "
    "this one loads an input once and uses it for all the outputs that a thread holds.",
    "pointwise": "A pointwise layer is a matrix product over the channels. This kernel streams the "
    "pixels past the weights and adds any bias before it stores, where PyTorch takes another pass.",
    "separable": "PyTorch writes the depthwise result to memory and reads it back. This kernel "
    "hands it to the pointwise product in shared memory, so it never leaves the chip.",
}
_WHY_NAIVE = "It is the plain kernel, with one thread for each output, and may not beat PyTorch."
_WIDTH = 100


def export_problem(file: ProblemFile, device: DeviceLimits) -> str:
    """The text of the file. Raises ProblemFileError if it could not do what Model does."""
    imports, definitions = _python_templates()
    build = f"{EXTENSION} = build_conv_extension(CPP_SOURCE, CUDA_SOURCE, {device.architecture})\n"
    try:
        model = model_source(file, f"{imports}\n{definitions}{build}")
        kernels = tuned_kernels(problem_of(file, device), device)
    except ProblemFileError as error:
        raise ProblemFileError(f"{file.path} cannot be exported: {error}") from error
    sections = (
        f"{_header(file, kernels, device)}\n{imports}\n",
        f'CUDA_SOURCE = r"""\n{cuda_source(kernels, device.architecture)}"""\n',
        f'CPP_SOURCE = r"""\n{cpp_source()}"""\n',
        definitions,
        build,
        f"# The problem's own code, but for the name of its class and its forward\n\n{model}",
    )
    return "\n\n".join(sections)


def _python_templates() -> tuple[str, str]:
    """Their imports, each once, and their definitions."""
    imports, definitions = [], []
    for source in read_files(TEMPLATE_DIR, "extension.py", "forward.py").values():
        opening, _, rest = source.partition("\n\n\n")
        imports += opening.splitlines()[2:]  # after a docstring of one line
        definitions.append(rest)
    return "\n".join(dict.fromkeys(imports)), "\n\n".join(definitions)


def _header(file: ProblemFile, kernels: Sequence[Tuned], device: DeviceLimits) -> str:
    """Comments, in which names from the problem are escaped so that they cannot end a line."""
    gpu = f"the local {device.name!a}" if device.name else "an H100"
    paragraphs = [
        # Python reads an encoding from the first two lines, so they hold nothing of the user's.
        f"Written by `sepconv export`, version {__version__}. It needs torch, ninja and nvcc.",
        f"ModelNew stands in for the Model of {file.path.name!a}, with the same constructor, "
        "initial weights and state_dict. Its nn.Conv2d layers only hold the parameters: "
        f"{file.operator}_conv2d_cuda replaces {' and '.join(map(_layer_text, file.layers))}.",
        *(
            f"Tuned kernel: {it.plan.kernel.name}, for {_call_text(it.problem)}, planned for {gpu} "
            f"(sm_{device.architecture}). {_why(it)} Why this one: {it.reason}."
            for it in kernels
        ),
        "Other batch sizes take a few launches of the tuned kernel where they can. Any other "
        "shape, view, type, TF32 setting, constructor argument or GPU (sm_75 or later) gets the "
        f"slower general kernels; {EXTENSION}.last_kernel() says which ran. Every launch is on the "
        "current stream. Gradients come from PyTorch.",
    ]
    wrapped = (
        textwrap.fill(it, _WIDTH, initial_indent="# ", subsequent_indent="# ") for it in paragraphs
    )
    return "\n#\n".join(wrapped) + "\n"


def _why(tuned: Tuned) -> str:
    is_naive = tuned.plan.kernel.name.startswith("naive")
    return _WHY_NAIVE if is_naive else _WHY[tuned.problem.operator]


def _layer_text(layer: Layer) -> str:
    height, width = layer.kernel_size
    channels = f"{layer.in_channels} to {layer.out_channels} channels"
    return f"{layer.name!a} ({height}x{width}, {channels}, groups={layer.groups})"


def _call_text(problem: Problem) -> str:
    shape = "x".join(map(str, problem.input.shape))
    layout = "NHWC" if problem.input.is_channels_last else "NCHW"
    rounding = " with TF32 on" if problem.pointwise and problem.pointwise.tf32 else ""
    return f"a {shape} {str(problem.dtype).removeprefix('torch.')} {layout} input{rounding}"
