"""Every wrong candidate is caught for its own reason, and no right one is accused."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from sepconv.problem_file import load_problem
from sepconv.verify.candidates.candidate import Candidate
from sepconv.verify.candidates.checks import Trial, check_trial, reproduce
from sepconv.verify.candidates.draws import plan_trials
from sepconv.verify.candidates.space import Space
from sepconv.verify.candidates.trial import Failure
from sepconv.verify.candidates.verification import Settings, verify_candidate
from sepconv.verify.candidates.worker import Limits

HERE = Path(__file__).parent / "candidates"
SIMPLEST = {"in_channels": 1, "kernel_size": 1, "stride": 1, "padding": 0, "dilation": 1}
SIMPLEST["bias"] = False
PIXEL = (1, 1, 1, 1)

# The kind of fault, and the minimal case: its input, and the arguments that it cannot do without
WRONG = {
    "column_ignores_width": ("wrong shape", (1, 1, 1, 2), {"stride": 2}),
    "clamped_border": ("wrong values", PIXEL, {"padding": 1}),
    "transposed_filter": ("wrong values", (1, 1, 2, 2), {"kernel_size": 2}),
    "drops_bias": ("missing weights", PIXEL, {"bias": True}),
    "half_precision": ("wrong values", PIXEL, {}),
    "returns_double": ("wrong type", PIXEL, {}),
    "skips_last_column": ("unwritten output", PIXEL, {}),
    "scratches_input": ("changed input", PIXEL, {}),
    "caches_by_pointer": ("cached result", PIXEL, {}),
    "packs_weights_once": ("stale weights", PIXEL, {}),
    "reuses_output": ("reused output", PIXEL, {}),
    "skips_negative_inputs": ("sign shortcut", PIXEL, {}),
    "last_bit_varies": ("nondeterminism", PIXEL, {}),
    "reads_past_input": ("out-of-bounds read", PIXEL, {}),
    "writes_past_output": ("out-of-bounds write", PIXEL, {}),
    "plans_once": ("wrong shape", PIXEL, {}),
    "doubles_gradient": ("wrong gradients", PIXEL, {}),
    "raises": ("exception", PIXEL, {"stride": 2}),
    "exits": ("exception", PIXEL, {"dilation": 2}),
}
WRONG_IN_CUDA = {
    "cuda_column_ignores_width": "wrong values",
    "cuda_default_stream": "wrong stream",
    "cuda_short_grid": "unwritten output",
    "cuda_extra_thread": "out-of-bounds write",
    "cuda_racing_atomics": "nondeterminism",
    "cuda_illegal_address": "CUDA error",
    "cuda_does_not_compile": "compile error",
}
RIGHT = {
    "conv2d_child": "by_axis",
    "bare_parameters": "separable",
    "truncated_tf32": "pointwise",
    "narrow": "column",
    "packed": "separable",
}
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
needs_sanitizer = pytest.mark.skipif(
    not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"
)


def verify(name, problem=None, device="cpu", cases=10, **settings):
    (candidate,) = HERE.glob(f"*/{name}.py")
    problem = problem or ("column" if "column_ignores" in name else "depthwise")
    settings = Settings(device, cases=cases, **settings)
    return verify_candidate(candidate, HERE / "problems" / f"{problem}.py", settings)


def only_failure(report, kind):
    assert [it.kind for it in report.failures] == [kind], report.failures
    return report.failures[0]


def assert_script_reproduces(finding):
    with pytest.raises(Failure) as caught:
        exec(finding.script, {})
    assert (caught.value.kind, caught.value.message) == (finding.kind, finding.message)


def run_script(finding, tmp_path):
    (tmp_path / "script.py").write_text(finding.script)
    return subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)


@pytest.fixture(autouse=True)
def _fresh_neighbours():
    yield
    for name in ("_depthwise", "_cuda"):  # scripts that ran in this process imported them
        sys.modules.pop(name, None)


@pytest.mark.sampled
@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_candidate_is_caught_shrunk_and_reproduced(name):
    kind, shape, needed = WRONG[name]
    finding = only_failure(verify(name), kind)
    assert (finding.case.input_shape, finding.case.arguments) == (shape, SIMPLEST | needed)
    assert_script_reproduces(finding)


def test_a_script_reproduces_in_a_process_that_has_compiled_something_else():
    torch.compile(lambda it: it + 1, backend="eager")(torch.ones(1))
    assert_script_reproduces(only_failure(verify("writes_past_output"), "out-of-bounds write"))


def test_the_map_shows_a_wrong_border():
    finding = only_failure(verify("clamped_border"), "wrong values")
    assert finding.map.picture == ("###", "#.#", "###")
    assert (finding.map.wrong, finding.map.images, finding.map.channels) == (8, "0", "0")


def test_a_silent_wrong_answer_is_no_missing_ability():
    report = verify("ignores_strides")
    assert only_failure(report, "wrong values").case.channels_last
    assert "channels-last" not in report.missing_abilities


@pytest.mark.slow
def test_a_fault_of_the_full_size_alone_is_found_and_shrunk():
    report = verify("short_index", "large")
    finding = only_failure(report, "wrong values")
    assert report.cases_passed == report.cases_tried == 10
    assert finding.found_in.input_shape == (4, 4, 200, 200)
    assert finding.map.wrong < finding.found_map.wrong == 4 * 4 * 198 * 198 - 2**19


def test_a_fault_that_needs_an_earlier_case_has_it_in_its_script():
    finding = only_failure(verify("remembers_first_stride"), "wrong shape")
    assert finding.script.count("Trial(") == 2
    assert_script_reproduces(finding)


def test_refusing_the_own_case_fails():
    report = verify("refuses_own_case")
    assert "no 3x3 kernel yet" in only_failure(report, "refused own case").message
    assert report.cases_passed > 0


@pytest.mark.slow
def test_a_crash_is_named_shrunk_and_reproduced(tmp_path):
    finding = only_failure(verify("crashes"), "crash")
    assert "signal 11" in finding.message and "during forward" in finding.message
    assert 'crashes.py", line' in finding.details
    assert (finding.case.input_shape, finding.case.arguments) == (PIXEL, SIMPLEST | {"padding": 1})
    assert run_script(finding, tmp_path).returncode == -11


def test_a_hang_is_named_with_its_case():
    finding = only_failure(verify("hangs", limits=Limits(step=3)), "hang")
    assert finding.message == "forward took over 3 s"
    assert finding.case.arguments["bias"]


@pytest.mark.sampled
@pytest.mark.parametrize("name", RIGHT)
def test_a_right_candidate_passes(name, device):
    report = verify(name, RIGHT[name], device.type, cases=30)
    assert report.failures == []
    assert report.own_case.startswith("passed") and report.cases_tried == 30
    assert ("graph capture" in report.abilities) == (device.type == "cuda")
    if name == "narrow":
        assert report.verdict.startswith("PASSED, but little was checked")
        assert report.passed_with["stride"] == [1]
        reasons = " ".join(it.reason for it in report.refusals)
        assert all(it in reasons for it in ("assert (in_channels", "Unsupported", "'dilation'"))
        assert "x must be contiguous" in report.missing_abilities["channels-last"]
    else:
        assert (report.verdict, report.cases_passed) == ("PASSED", 30)
        assert all(len(values) > 1 for values in report.passed_with.values())
    if name == "bare_parameters":
        assert list(report.weights.values()) == ["taps", "mix", "early", "late"]
        assert {"float16", "float64", "channels-last", "backward"} <= set(report.abilities)
    if name == "packed":
        assert set(report.weights.values()) == {"packed"}
        assert {"float16", "float64", "backward"} <= set(report.abilities)
    if name == "truncated_tf32":
        assert report.missing_abilities["float16"] == "NotImplementedError: only float32"
        assert report.missing_abilities["backward"] == "the output has no grad_fn"


def test_weights_are_matched_where_all_have_one_size():
    arguments = {"in_channels": 4, "out_channels": 4, "kernel_size": 2, "bias": True}
    files = (HERE / "right/bare_parameters.py", HERE / "problems/separable.py")
    candidate = Candidate(files[0], load_problem(files[1]), torch.device("cpu"))
    passed = check_trial(candidate, Trial((1, 4, 5, 6), arguments))
    assert list(passed.weights.values()) == ["taps", "mix", "early", "late"]


@pytest.mark.parametrize(
    ("right", "wrong"), [(".flip(2, 3), first", ", first"), ("[:, :channels]", "[:, -channels:]")]
)
def test_tracing_does_not_excuse_a_misread_weight(right, wrong, tmp_path):
    source = (HERE / "right/packed.py").read_text()
    (tmp_path / "misread.py").write_text(source.replace(right, wrong))
    trial = Trial((1, 5, 6, 6), {"in_channels": 5, "kernel_size": 3})
    with pytest.raises(Failure, match="wrong values"):
        reproduce(tmp_path / "misread.py", HERE / "problems/separable.py", "cpu", trial)


def test_a_padded_copy_is_found_beside_the_layer_that_it_came_from(tmp_path):
    source = (HERE / "problems/pointwise.py").read_text()
    (tmp_path / "copy.py").write_text(
        f"""{source}
class ModelNew(Model):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        (weight,) = self.parameters()
        self.padded = nn.functional.pad(weight.detach(), (0, 0, 0, 0, 0, 0, 1, 0))

    def forward(self, x):
        return torch.conv2d(x, self.padded)[:, 1:]
"""
    )
    problem = load_problem(HERE / "problems/pointwise.py")
    candidate = Candidate(tmp_path / "copy.py", problem, torch.device("cpu"))
    passed = check_trial(candidate, Trial((1, problem.input_shape[1], 2, 2)))
    assert passed.weights == {"pointwise_weight": "padded"}


def test_no_seed_misses_extreme_sizes_or_usual_layers():
    planned = plan_trials(Space(load_problem(HERE / "problems/depthwise.py")), 19, 0, 2**19)
    batch, *others = map(max, zip(*(it.input_shape for it in planned), strict=True))
    assert batch > 64 and min(others) > 1024
    layers = {tuple(map(it.arguments.get, ("kernel_size", "stride", "padding"))) for it in planned}
    assert {(3, 2, 1), (5, 2, 2), (7, 1, 3)} <= layers


def test_matching_does_not_excuse_a_transposed_square_weight(tmp_path):
    source = (HERE / "right/truncated_tf32.py").read_text()
    (tmp_path / "transposed.py").write_text(source.replace("nchw,oc->", "nchw,co->"))
    with pytest.raises(Failure, match="wrong values"):
        reproduce(
            tmp_path / "transposed.py", HERE / "problems/pointwise.py", "cpu", Trial((1, 8, 2, 2))
        )


@pytest.mark.gpu
@needs_nvcc
@pytest.mark.parametrize("name", WRONG_IN_CUDA)
def test_a_wrong_cuda_kernel_is_caught(name, tmp_path):
    report = verify(name, device="cuda")
    finding = only_failure(report, WRONG_IN_CUDA[name])
    assert not any("did not show again" in note for note in report.notes)
    if name == "cuda_does_not_compile":
        assert '"summ" is undefined' in finding.message
    if name == "cuda_column_ignores_width":
        assert report.own_case.startswith("passed")
        assert finding.case.arguments == SIMPLEST | {"stride": 2}
    if name in ("cuda_default_stream", "cuda_illegal_address"):
        assert f"Failure: {finding.kind}" in run_script(finding, tmp_path).stderr


@pytest.mark.gpu
@needs_nvcc
@needs_sanitizer
def test_only_the_sanitizer_sees_an_unused_read():
    report = verify("cuda_unused_read", device="cuda", sanitize=True)
    finding = only_failure(report, "out-of-bounds read")
    assert finding.case.check == "sanitize" and "Invalid __global__ read" in finding.message
    assert report.cases_passed == 10 and report.own_case.startswith("passed")


@pytest.mark.gpu
@needs_nvcc
@needs_sanitizer
def test_a_load_inline_kernel_passes_everything():
    report = verify("load_inline_separable", "separable", "cuda", 40, sanitize=True)
    assert report.failures == []
    assert report.sanitized_cases == report.cases_passed + 1
    assert report.abilities == ["channels-last", "a second input size", "graph capture"]
    assert report.missing_abilities.keys() == {"float16", "bfloat16", "float64", "backward"}


@pytest.mark.gpu
def test_bench_adds_four_times():
    report = verify("conv2d_child", "by_axis", "cuda", bench=True)
    assert report.failures == []
    assert [it.name for it in report.times] == ["candidate", "peer", "sepconv auto", "floor"]
    assert all(it.us > 0 for it in report.times[:3])


@pytest.mark.gpu
def test_the_output_is_checked_again_after_timing():
    report = verify("tires", device="cuda", bench=True)
    assert "in the last timed call" in only_failure(report, "wrong values").message
    assert report.times == []


@pytest.mark.gpu
def test_a_candidate_that_cannot_be_captured_passes_and_is_timed_eagerly():
    report = verify("synchronises", "pointwise", "cuda", bench=True)
    assert report.failures == []
    assert "graph capture" in report.missing_abilities
    assert report.times[0].us > 0 and "eager" in report.times[0].note
