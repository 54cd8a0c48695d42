"""Exports of the example problems, built by load_inline and run on a GPU."""

import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils import cpp_extension

from sepconv.cli import main
from sepconv.problem_file import load_problem
from sepconv.python_file import run_python_file
from sepconv.request import Operands, Options
from sepconv.verify.oracle import Arithmetic, assert_matches, expect
from tests.gpu_memory import room_for

EXAMPLES = Path(__file__).parents[1] / "examples" / "kernelbench"
BLOCK = Path(__file__).parent / "export_problems" / "separable.py"
every_example = pytest.mark.parametrize("name", [f"kb{number}" for number in range(82, 88)])
large = pytest.mark.xdist_group("large tensors")
small = pytest.mark.xdist_group("exported block")

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not cpp_extension.CUDA_HOME, reason="needs the CUDA toolkit"),
]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def export(problem):
        output = tmp_path_factory.mktemp("export") / "model_new.py"
        assert main(["export", str(problem), "-o", str(output)]) == 0
        return output

    return export


@pytest.fixture
def _room():
    yield from room_for(30)


@pytest.fixture(scope="module")
def block(exported):
    return run_python_file(exported(BLOCK))


def seeded(cls, arguments):
    torch.manual_seed(42)
    return cls(*arguments).cuda()


def assert_block_matches(actual, model, input):
    operands = Operands(input, *model.parameters())
    assert_matches(actual, expect(operands, Options(padding=(1, 1)), Arithmetic(tf32=True)))


@large
@every_example
@pytest.mark.usefixtures("_room")
def test_it_passes_verify(name, exported):
    problem = EXAMPLES / f"{name}.py"
    assert main(["verify", str(exported(problem)), "--reference", str(problem)]) == 0


@large
@every_example
@pytest.mark.usefixtures("_room")
@torch.no_grad()
def test_it_matches_under_kernelbenchs_rule(name, exported):
    problem = load_problem(EXAMPLES / f"{name}.py")
    export = run_python_file(exported(problem.path))
    model = seeded(problem.module.Model, problem.init_inputs)
    new = seeded(export.ModelNew, export.get_init_inputs())
    with torch.device("cuda"):
        (input,) = export.get_inputs()
    expected, actual = model(input), new(input)
    assert not export.conv_extension.last_kernel().startswith("general")
    assert actual.shape == expected.shape
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@large
@pytest.mark.usefixtures("_room")
@torch.no_grad()
def test_the_general_kernels_past_2_to_the_31_elements(block):
    model = seeded(block.ModelNew, (2, 2, 3)).half()
    input = torch.randn(1, 2, 32800, 32800, dtype=torch.float16, device="cuda")
    output = model(input)
    for corner in (slice(None, 64), slice(-64, None)):
        # The cut's own edge would see padding, so the comparison stops short of it.
        part = model(input[..., corner, corner])
        inner = slice(None, 32) if corner.start is None else slice(-32, None)
        assert_block_matches(part, model, input[..., corner, corner])
        assert torch.equal(output[..., inner, inner], part[..., inner, inner])


@small
@pytest.mark.parametrize(("batch", "height"), [(4, 8), (7, 8), (4, 9)])
@torch.no_grad()
def test_it_can_be_captured_in_a_graph(block, batch, height):
    model = seeded(block.ModelNew, block.get_init_inputs())
    input = torch.zeros(batch, 32, height, 32, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = model(input)
    assert block.conv_extension.last_kernel().startswith("general") == (height != 8)
    input.normal_()
    graph.replay()
    assert_block_matches(output, model, input)


@small
def test_a_new_thread_on_the_last_device(block):
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    model = block.ModelNew(*block.get_init_inputs()).to(device)
    input = torch.randn(4, 32, 8, 32, device=device)
    with ThreadPoolExecutor(1) as pool:
        output = pool.submit(model, input).result()
    assert_block_matches(output.detach(), model, input)


@small
def test_a_cpu_tensor_is_refused(block):
    with pytest.raises(RuntimeError, match="run on a CUDA GPU, but the input is on cpu"):
        block.ModelNew(*block.get_init_inputs())(*block.get_inputs())
