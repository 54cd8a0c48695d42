"""Problem files load as Python would load them, and the cases drawn from them suit Model."""

import codecs
from pathlib import Path

import pytest
import torch

from sepconv.errors import ProblemFileError
from sepconv.problem_file import load_problem
from sepconv.verify.candidates.draws import plan_trials
from sepconv.verify.candidates.space import Space, case_of

PROBLEMS = Path(__file__).parent / "candidates/problems"
EXAMPLES = Path(__file__).parents[1] / "examples/kernelbench"
SEPARABLE = (PROBLEMS / "separable.py").read_text()
FORWARD = "self.pointwise(self.depthwise(x))"


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "problem.py"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_problem(path)

    return load


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + f"# é\n{SEPARABLE}".encode(),
        f"# é\n{SEPARABLE}".replace("\n", "\r\n").encode(),
        f"# coding: latin-1\n# é\n{SEPARABLE}".encode("latin-1"),
    ],
    ids=["bom", "crlf", "latin-1"],
)
def test_encodings(content, load, tmp_path):
    problem = load(content)
    assert problem.operator == "separable" and problem.source.endswith(f"# é\n{SEPARABLE}")
    assert [it.name for it in tmp_path.iterdir()] == ["problem.py"]


def test_one_stride_serves_both_axes(load):
    edit = "        self.depthwise.stride = (2,)\n    def forward"
    edited = SEPARABLE.replace("    def forward", edit)
    assert load(edited).layers[0].options.stride == (2, 2)


def test_a_huge_input_on_a_named_device_is_not_allocated(load):
    huge = "(2**20, 4, 2**10, 2**10, device='cuda').cuda()"
    problem = load(SEPARABLE.replace("(2, 4, 32, 32)", huge))
    assert (problem.input_shape, problem.dtype) == ((2**20, 4, 2**10, 2**10), torch.float32)
    assert [it.name for it in problem.layers] == ["depthwise", "pointwise"]
    assert problem.constructor_call({"stride": 2, "dilation": 1, "bias": True}) == (
        [4, 8, 3, 2, 1],
        {"bias": True},
    )


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (FORWARD, f"{FORWARD}.relu()", "calls relu"),
        (FORWARD, "self.pointwise(self.depthwise(x).mul_(2))", "calls mul_"),
        (FORWARD, f"{FORWARD}, x", "does not return the output"),
        (FORWARD, "self.depthwise(self.depthwise(x))", "must run once"),
        (FORWARD, "torch.conv2d(x, self.pointwise.weight)", "calls conv2d itself"),
        ("*geometry, in_channels", "*geometry, 2", "groups=2 of 4 channels"),
        ("in_channels, bias)", "in_channels, bias, 'reflect')", "padding_mode='reflect'"),
        ("[4, 8, 3, 1, 1]", "[4]", "does not fit Model's constructor"),
        ("[4, 8, 3, 1, 1]", "[5, 8, 3]", "takes 5 channels, but is given 4"),
        ("(2, 4, 32, 32)", "(4, 32, 32)", r"must be \(N, C, H, W\)"),
        ("def get_inputs", "def inputs", "defines no get_inputs"),
        ("import torch\n", "raise SystemExit(0)\n", "loading it raised SystemExit"),
    ],
)
def test_what_cannot_be_modelled_is_named(old, new, cause, load):
    with pytest.raises(ProblemFileError, match=cause):
        load(SEPARABLE.replace(old, new))


@pytest.mark.sampled
@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda it: it.stem)
def test_drawn_cases_are_what_model_computes(path):
    problem = load_problem(path)
    space = Space(problem)
    trials = plan_trials(space, 30, seed=0, most_elements=2**18)
    assert len({str(trial) for trial in trials}) == 30
    for trial in trials:
        output = problem.build(trial.arguments)(torch.empty(trial.input_shape))
        assert output.shape == case_of(problem, trial).output_shape
        if path.stem == "kb85":
            assert trial.arguments["groups"] == trial.arguments["out_channels"] == output.shape[1]
    for name in problem.arguments:
        assert len({trial.arguments[name] for trial in trials}) > 1


def test_pairs_are_drawn_and_other_arguments_are_kept(load):
    problem = load(SEPARABLE.replace("[4, 8, 3, 1, 1]", "[4, 8, (3, 5), 1, 'same']"))
    trials = plan_trials(Space(problem), 30, seed=0, most_elements=2**18)
    assert {(4, 5), (3, 6)} <= {trial.arguments["kernel_size"] for trial in trials}
    assert all("padding" not in it.arguments and it.arguments["stride"] == 1 for it in trials)
