"""The text that `sepconv export` writes, what it refuses, and that nvcc builds it."""

import errno
import inspect
import re
import shutil
import subprocess
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch.utils import cpp_extension

from sepconv.bench.workloads import select_workloads
from sepconv.cli import main
from sepconv.export import export_problem
from sepconv.export.sources import cpp_source, cuda_source
from sepconv.export.tuned import problem_of, tuned_kernels
from sepconv.plan import DeviceLimits
from sepconv.problem_file import load_problem
from sepconv.problem_layers import OnMeta
from tests.assembly import registers_touched_in_flight

EXAMPLES = Path(__file__).parents[1] / "examples" / "kernelbench"
NAMES = [f"kb{number}" for number in range(82, 88)]
H100 = DeviceLimits()
PROBLEM = """\
import torch
import torch.nn as nn

SIDE = 8

class Model(nn.Module):
    def __init__(self, channels):
        super(Model, self).__init__()
        self.conv = nn.Conv2d(channels, channels, 3, groups=channels)

    def forward(self, x):
        return self.conv(x)

def get_inputs():
    return [torch.rand(2, 4, SIDE, SIDE)]

def get_init_inputs():
    return [4]
"""


def run_without_building(text):
    """The file's globals, and what it asked of load_inline."""
    names = {"__name__": "model_new"}
    with patch.object(cpp_extension, "load_inline") as load_inline:
        exec(compile(text, "model_new.py", "exec"), names)
    return names, load_inline.call_args.kwargs


@pytest.fixture
def export(tmp_path):
    """Returns the exit status, and the bytes written."""

    def run(text, name="problem.py", encoding="utf-8"):
        problem, output = tmp_path / name, tmp_path / "model_new.py"
        problem.write_bytes(text.encode(encoding))
        status = main(["export", str(problem), "-o", str(output), "--h100"])
        return status, output.read_bytes() if output.exists() else None

    return run


@pytest.mark.parametrize("name", NAMES)
def test_an_example_keeps_its_interface_and_stands_alone(name):
    problem = load_problem(EXAMPLES / f"{name}.py")
    (workload,) = select_workloads([name])
    assert problem_of(problem, H100) == workload.problem("float32/nchw")
    text = export_problem(problem, H100)
    names, build = run_without_building(text)

    assert inspect.signature(names["ModelNew"]) == problem.signature and "Model" not in names
    states = []
    for cls in (problem.module.Model, names["ModelNew"]):
        torch.manual_seed(42)
        states.append((cls(*names["get_init_inputs"]()).state_dict(), torch.get_rng_state()))
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert problem.source[problem.source.index("def get_inputs") :] in text
    with OnMeta():
        assert names["get_inputs"]()[0].shape == problem.input_shape

    imports = re.findall(r"^\s*(?:import|from) (\w+)", text, re.MULTILINE)
    assert set(imports) == {"hashlib", "typing", "torch"}
    kernels = tuned_kernels(problem_of(problem, H100), H100)
    assert build["cuda_sources"].strip() == cuda_source(kernels, 90).strip()
    assert build["cpp_sources"].strip() == cpp_source().strip()
    assert f"{problem.operator}_conv2d_cuda" in build["functions"]
    assert f"Tuned kernel: {kernels[0].plan.kernel.name}" in text and '#include "' not in text
    assert ("BlockProduct" in text) == (problem.operator != "depthwise")


def test_different_exports_have_different_extensions(export):
    texts = [PROBLEM, PROBLEM.replace("SIDE = 8", "SIDE = 9"), PROBLEM]
    first, other, again = (run_without_building(export(it)[1])[1]["name"] for it in texts)
    assert first == again != other


def test_it_builds_for_every_gpu_in_sight(export):
    text = export(PROBLEM)[1]
    with (
        patch("torch.cuda.device_count", return_value=2),
        patch("torch.cuda.get_device_capability", [(9, 0), (7, 5)].__getitem__),
    ):
        flags = run_without_building(text)[1]["extra_cuda_cflags"]
    assert re.findall(r",code=(\w+)", " ".join(flags)) == ["sm_75", "sm_90a"]


def test_our_kernel_runs_where_the_library_would_call_pytorch(export):
    text = (EXAMPLES / "kb87.py").read_text()
    nhwc = text.replace("width)]", "width).to(memory_format=torch.channels_last)]")
    header = " ".join(export(nhwc)[1].decode().split("import hashlib")[0].split()).replace("# ", "")
    assert "fused_pointwise, for a 16x64x1024x1024 float32 NHWC" in header
    assert "where the library would call PyTorch" in header and "planned for an H100" in header
    plain = export(PROBLEM.replace("SIDE)]", "SIDE).double()]"))[1].replace(b"\n# ", b" ")
    assert b"Tuned kernel: naive_depthwise" in plain and b"It is the plain kernel" in plain


def test_the_users_text_stays_text(export):
    docstring = 'Größe: """ \\ {x} coding: ascii'
    text = f"# coding: latin-1\nr'''{docstring}'''\nfrom __future__ import annotations; {PROBLEM}"
    text = text.replace("x):\n", f"x):\n        r'''{docstring}'''\n")
    text = text.replace("super(", "self.größe = 1; super(")
    text += "\nif __name__ == '__main__':\n    Model(4)\n"
    name = 'a"""\nraise SystemExit # coding: utf-16 \r.py'
    status, written = export(text.replace("\n", "\r\n"), name, "latin-1")
    names, _ = run_without_building(written)
    assert status == 0 and names["ModelNew"].forward.__doc__ == docstring
    assert names["ModelNew"](4).größe == 1


def test_postponed_annotations_survive_the_lines_that_kernelbench_puts_first(export, tmp_path):
    text = f"from __future__ import annotations\n{PROBLEM}"
    text = text.replace("channels):", "channels: Unknown['é']) -> Model | None:")
    text = text.replace("SIDE = 8", "SIDE: Unknown = 8").replace("x):", "x: Model):")
    names, _ = run_without_building(b"import os\n" + export(text)[1])
    assert inspect.signature(names["ModelNew"]) == load_problem(tmp_path / "problem.py").signature


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("return self.conv(x)", "y: torch.Tensor = self.conv(x); return y"),
        ("self.conv(x)", "self.conv(input=x)"),
        ("return self.conv(x)", "return self.conv(x); print(Model)"),
        ("class Model", "class \\\n \N{FULLWIDTH LATIN CAPITAL LETTER M}odel"),
        ("[4]\n", "[4]\nif '__main__' == __name__:\n    Model(4)"),
        ("SIDE = 8", "from torch.utils.cpp_extension import load_inline; SIDE = 8"),
        ("import torch\n", "try:\n    import torch\nfinally:\n    from math import *\n"),
    ],
)
def test_other_ways_to_write_the_same_problem(export, old, new):
    status, written = export(PROBLEM.replace(old, new))
    assert status == 0 and b"return run_conv_layers(conv_extension, x, self.conv)\n" in written
    assert run_without_building(written)[0]["ModelNew"](4).conv.groups == 4


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("torch.rand(2, 4, SIDE, SIDE)", "IMAGES"),
        ("torch.rand(2, 4, SIDE, SIDE)", "torch.from_numpy(numpy.ones((2, 4, 8, 8), 'f'))"),
        ("SIDE)]", "SIDE + 3)[..., 1:9]]"),
        ("2, 4, SIDE, SIDE)", "1, 4, SIDE, SIDE).expand(2, -1, -1, -1)"),
        ("3, groups", "3, numpy.int64(1), numpy.int32(0), numpy.int64(1), groups"),
        ("=channels)", "=channels); self.conv.bias = nn.Parameter(IMAGES[0, 0, 0, ::2])"),
    ],
)
def test_the_plan_is_for_the_call_that_reaches_the_gpu(export, old, new):
    text = f"{PROBLEM}import numpy\nIMAGES = torch.rand(2, 4, 8, 8)\n"
    plain, other = (run_without_building(export(it)[1])[1] for it in (text, text.replace(old, new)))
    assert other == plain and old in text


def test_what_the_problem_prints_stays_off_standard_output(export, tmp_path, capsys):
    export(PROBLEM.replace("return [torch", "print('drawing'); return [torch"))
    assert capsys.readouterr().out == f"wrote {tmp_path / 'model_new.py'}\n"


def test_layers_inside_containers(export):
    text = PROBLEM.replace("= nn.Conv2d", "= nn.ModuleList([nn.Sequential(nn.Conv2d")
    text = text.replace("=channels)", "=channels), nn.Identity())])").replace(
        "conv(x)", "conv[0](x)"
    )
    assert b"return run_conv_layers(conv_extension, x, self.conv[0])" in export(text)[1]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("self.conv(x)", "self.conv(x).relu()", "forward calls relu"),
        ("self.conv(x)", "self.conv(x) if SIDE else x", "line 12: forward may only pass"),
        ("return self.conv(x)", "assert SIDE; return self.conv(x)", "but it has `assert SIDE`"),
        ("self.conv(x)", "self.conv.forward(x)", "self.conv.forward, which is not a layer"),
        ("= nn.Conv2d", "= type('Mine', (nn.Conv2d,), {})", "replace only nn.Conv2d"),
        ("=channels)", "=channels); self.conv.register_forward_hook(lambda *_: None)", "a hook"),
        ("    def forward", "    @torch.no_grad()\n    def forward", "one undecorated forward"),
        ("class Model(", "@(lambda it: it)\nclass Model(", "one undecorated class"),
        ("return [4]", "return [4 if Model else 0]", "line 18 uses Model"),
        ("SIDE = 8", "import sepconv; SIDE = 8", "it imports sepconv"),
        ("SIDE = 8", "from export_neighbour import SIDE", "it imports export_neighbour"),
        ("SIDE = 8", "SIDE = conv_extension = 8", "needs the name conv_extension"),
        ("SIDE = 8", "SIDE = zip = 8", "needs the name zip"),
        ("SIDE = 8", "from torch import *; SIDE = 8", "name bool for itself; rename it, or"),
        ("return [4]", "global next; return [4]", "needs the name next"),
        ("self.conv", "self.__conv", "line 9: Python adds the class's name to __conv"),
        ("=channels)", "=channels); self.conv.register_full_backward_hook(print)", "a hook"),
    ],
)
def test_a_model_that_cannot_be_exported_faithfully(export, tmp_path, capsys, old, new, message):
    (tmp_path / "export_neighbour.py").write_text("SIDE = 8")
    assert export(PROBLEM.replace(old, new)) == (2, None)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("problem.py", "is the problem file"),
        ("link.py", "is the problem file"),
        ("missing/new.py", "is not a folder"),
        (".", "is not a regular file"),
        ("loop.py", "is a loop of links"),
    ],
)
def test_a_bad_output_changes_nothing(tmp_path, capsys, output, message):
    problem = tmp_path / "problem.py"
    problem.write_text(PROBLEM)
    (tmp_path / "link.py").symlink_to(problem)
    (tmp_path / "loop.py").symlink_to("loop.py")
    assert main(["export", str(problem), "-o", str(tmp_path / output)]) == 2
    assert message in capsys.readouterr().err and problem.read_text() == PROBLEM
    assert {it.name for it in tmp_path.iterdir()} == {"problem.py", "link.py", "loop.py"}


def test_the_output_has_the_permissions_of_any_new_file(export, tmp_path):
    export(PROBLEM)
    assert (tmp_path / "model_new.py").stat().st_mode == (tmp_path / "problem.py").stat().st_mode


def test_an_earlier_output_keeps_its_link_and_its_permissions(export, tmp_path):
    earlier = tmp_path / "earlier.py"
    earlier.touch(0o700)
    (tmp_path / "model_new.py").symlink_to(earlier)
    assert export(PROBLEM) == (0, earlier.read_bytes())
    assert earlier.stat().st_mode & 0o777 == 0o700


def test_an_output_that_may_not_be_written(export, tmp_path, capsys):
    """The refusals are mocked, since root may write anywhere."""
    output = tmp_path / "model_new.py"
    output.write_text("mine")
    with patch("os.access", lambda path, *_, **__: path != output):
        assert export(PROBLEM) == (2, b"mine")
    assert f"cannot write {output}: it is read-only" in capsys.readouterr().err
    with patch("os.open", side_effect=OSError(errno.EACCES, "Denied", "a.draft")):
        assert export(PROBLEM) == (2, b"mine")
    assert capsys.readouterr().err.endswith(f"cannot write {output}: Denied\n")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the CUDA toolkit")
@pytest.mark.parametrize(
    ("name", "target"), [("kb86", "90a"), ("kb87", "90a"), ("kb86", "75"), ("wide", "90a")]
)
def test_nvcc_builds_it_without_spills(name, target, tmp_path):
    """nvcc schedules a little differently from NVRTC, so the library's builds do not show this."""
    nvdisasm = pytest.importorskip("triton").knobs.nvidia.nvdisasm.path
    folder = Path(__file__).with_name("export_problems") if name == "wide" else EXAMPLES
    kernels = tuned_kernels(problem_of(load_problem(folder / f"{name}.py"), H100), H100)
    assert kernels[0].plan.is_paired == (name == "wide")
    (tmp_path / "export.cu").write_text(cuda_source(kernels, H100.architecture))
    flags = ["-std=c++17", "-Xptxas=-v", f"-gencode=arch=compute_{target},code=sm_{target}"]
    log = subprocess.check_output(
        ["nvcc", "-cubin", *flags, "export.cu"], cwd=tmp_path, stderr=subprocess.STDOUT, text=True
    )
    assert set(re.findall(r"(\d+) bytes stack frame", log)) == {"0"} and "warning" not in log, log
    assembly = subprocess.check_output([nvdisasm, "-c", tmp_path / "export.cubin"], text=True)
    assert ("HGMMA" in assembly) == (target == "90a")
    assert not registers_touched_in_flight(assembly)
