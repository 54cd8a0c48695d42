"""Exported files compute what Model does, and take the tuned kernel only where it is right."""

import sysconfig
from pathlib import Path

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.autograd import forward_ad

from sepconv.padding import has_sides
from sepconv.request import Operands, Options
from sepconv.variants import plans_of
from sepconv.verify import strategies
from sepconv.verify.cases import CaseTensors
from sepconv.verify.check import layout_of, tf32_set
from sepconv.verify.oracle import Arithmetic, assert_matches, expect
from tests.emulated_export import H100, Builder, EmulatedExport, Launch

PROBLEMS = Path(__file__).parent / "export_problems"
EXAMPLES = Path(__file__).parents[1] / "examples" / "kernelbench"
TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
TWO_GENERAL = ["general", "general"]

pytestmark = [
    pytest.mark.slow,  # the binding takes a minute to compile
    pytest.mark.xdist_group("emulated_export"),
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
    pytest.mark.skipif(
        not Path(sysconfig.get_path("include"), "Python.h").exists(), reason="needs Python.h"
    ),
]


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    return Builder(tmp_path_factory.mktemp("builds"))


@pytest.fixture(scope="module")
def exports(builder):
    return {path.stem: EmulatedExport(path, builder) for path in PROBLEMS.glob("*.py")}


@pytest.fixture
def separable(exports):
    exports["separable"].reset()
    return exports["separable"]


@pytest.fixture
def any_layer(exports):
    exports["any_layer"].reset()
    return exports["any_layer"]


def check_block(export, block, input, tf32=True):
    """Returns the launches."""
    first, second = block.depthwise, block.pointwise
    with torch.no_grad(), tf32_set(tf32):
        actual, launches = export.run(block, input)
    operands = Operands(input, first.weight, first.bias, second.weight, second.bias)
    options = Options(first.stride, first.padding, first.dilation)
    assert_matches(actual, expect(operands, options, Arithmetic(tf32=tf32)))
    return launches


def kernels(launches):
    return [launch.kernel for launch in launches]


@pytest.mark.parametrize(("batch", "parts"), [(4, [4]), (1, [1]), (7, [4, 2, 1]), (0, [])])
def test_the_tuned_kernel_serves_any_batch_with_the_librarys_launches(separable, batch, parts):
    assert len(separable.tuned[0].plan.tensor_maps) == 2
    launches = check_block(separable, separable.models()[1], torch.randn(batch, 32, 8, 32))
    assert launches == [Launch("fused_separable", images) for images in parts]


def test_a_full_size_problem_gets_the_librarys_launch(builder):
    """Nothing touches the tensors, so their memory is only reserved."""
    export = EmulatedExport(EXAMPLES / "kb83.py", builder)
    export.runs_kernels = False
    shape = export.problem.input_shape
    _, launches = export.run(export.models()[1], torch.empty(shape))
    (tuned,) = export.tuned
    assert [tuned.plan] == plans_of("auto", tuned.problem, H100)
    assert launches == [Launch(tuned.plan.kernel.name, shape[0])]


def test_a_block_that_is_faster_in_two_launches_has_a_tuned_kernel_for_each(builder, tmp_path):
    text = (PROBLEMS / "separable.py").read_text()
    text = text.replace("4, 32, 8, 32", "2, 256, 4, 4").replace("32, 16, 3", "256, 16, 9, 1, 4")
    (tmp_path / "wide.py").write_text(text)
    export = EmulatedExport(tmp_path / "wide.py", builder)
    launches = check_block(export, export.models()[1], torch.randn(2, 256, 4, 4))
    assert [it.problem.operator for it in export.tuned] == ["depthwise", "pointwise"]
    assert launches == [Launch(it.plan.kernel.name, 2) for it in export.tuned]


def test_a_far_larger_batch_is_not_cut_into_hundreds_of_launches(separable):
    separable.runs_kernels = False
    _, launches = separable.run(separable.models()[1], torch.empty(1000, 32, 8, 32))
    assert kernels(launches) == TWO_GENERAL


def test_a_batch_is_not_split_at_a_misaligned_image(any_layer):
    model, new = any_layer.models()
    for batch, kernel in ((3, any_layer.tuned[0].plan.kernel.name), (6, "general")):
        input = torch.randn(batch, 3, 7, 7)
        actual, launches = any_layer.run(new, input)
        torch.testing.assert_close(actual, model(input))
        assert launches == [Launch(kernel, batch)]


@pytest.mark.parametrize(
    "changes",
    [
        {"out_channels": 8},
        {"kernel_size": (3, 1), "padding": (1, 0)},
        {"padding": 2, "dilation": 2},
        {"padding": 0},
        {"bias": False},
    ],
    ids=str,
)
def test_another_layer_gets_the_general_kernels(separable, changes):
    block = separable.models(**changes)[1]
    assert kernels(check_block(separable, block, torch.randn(1, 32, 8, 32))) == TWO_GENERAL


@pytest.mark.parametrize(
    "view",
    [
        lambda: torch.randn(1, 32, 4, 32),
        lambda: torch.randn(1 + 32 * 8 * 32)[1:].view(1, 32, 8, 32),
        lambda: torch.randn(1, 32, 8, 36)[..., :32],
        lambda: torch.randn(2, 33, 8, 32)[:, 1:],
        lambda: torch.randn(1, 8, 32, 32).permute(0, 3, 1, 2),
        lambda: torch.randn(1, 32, 8, 32).half(),
    ],
    ids=["size", "misaligned", "crop", "channel_slice", "channels_last", "float16"],
)
def test_another_input_gets_the_general_kernels(separable, view):
    input = view()
    block = separable.models()[1].to(input.dtype)
    assert kernels(check_block(separable, block, input)) == TWO_GENERAL


def test_another_place_for_a_weight_gets_the_general_kernels(separable):
    block, input = separable.models()[1], torch.randn(1, 32, 8, 32)
    block.pointwise.weight.data = torch.randn(1 + 16 * 32)[1:].view(16, 32, 1, 1)
    assert kernels(check_block(separable, block, input)) == TWO_GENERAL


@pytest.mark.parametrize(
    ("architecture", "shared_limit", "tf32", "product"),
    [
        (90, 227 * 1024, False, "general_product_float32"),
        (90, 1024, True, "general_product_tf32"),
        (100, 227 * 1024, True, "general_product_tf32"),
        (75, 64 * 1024, True, "general_product_float32"),
    ],
)
def test_another_gpu_or_precision_gets_the_general_kernels(
    separable, architecture, shared_limit, tf32, product
):
    separable.gpu.architecture, separable.gpu.shared_limit = architecture, shared_limit
    launches = check_block(separable, separable.models()[1], torch.randn(1, 32, 8, 32), tf32)
    assert kernels(launches) == TWO_GENERAL and separable.extension.last_kernel() == product


@pytest.mark.parametrize("operator", ["depthwise", "pointwise", "separable"])
def test_the_general_kernels_on_any_case(any_layer, operator, own_draws):
    extension = any_layer.extension

    @own_draws
    @given(strategies.cases(operator, TYPES))
    def check(case):
        stride, padding, dilation, *_ = case.options
        assume(not has_sides(padding))
        operands = CaseTensors(case, torch.device("cpu")).refill()._replace(residual=None)
        input, *depthwise = operands[:3]
        arguments = []
        if operator != "pointwise":
            arguments += [*depthwise, stride, padding, dilation, input.shape[1]]
        if operator != "depthwise":
            arguments += [*operands[3:5], case.tf32]
        actual, _ = any_layer.run(getattr(extension, f"{operator}_conv2d_cuda"), input, *arguments)

        arithmetic = Arithmetic(tf32=case.tf32, exact=case.data == "integers")
        assert_matches(actual, expect(operands, Options(stride, padding, dilation), arithmetic))
        layout = layout_of(input, operands.depthwise_weight, operands.pointwise_weight)
        assert actual.dtype == case.dtype and actual.is_contiguous(memory_format=layout)

    check()


def test_constructor_arguments_that_make_it_another_kind_of_convolution(any_layer):
    def pairs(least, most):
        return st.tuples(*[st.integers(least, most)] * 2)

    @given(
        groups=st.integers(1, 3),
        inputs=st.sampled_from([1, 2, 3, 66]),
        outputs=st.sampled_from([1, 2, 17]),
        taps=pairs(1, 3),
        stride=pairs(1, 3),
        padding=pairs(0, 3) | st.sampled_from(["same", "valid"]),
        dilation=pairs(1, 2),
        bias=st.booleans(),
        batch=st.sampled_from([(), (1,), (2,)]),
    )
    def check(groups, inputs, outputs, taps, stride, batch, **options):
        stride = 1 if options["padding"] == "same" else stride
        arguments = (groups * inputs, groups * outputs, taps, groups)
        new = any_layer.names["ModelNew"](*arguments, stride=stride, **options)
        for parameter in new.parameters():
            parameter.data.random_(-3, 4)
        input = torch.empty(*batch, groups * inputs, 5, 6).random_(-3, 4)
        assert torch.equal(any_layer.run(new, input)[0].neg_(), new.conv(input).neg_())

    check()


def test_gradients_of_both_orders(separable):
    models = [it.double() for it in separable.models(in_channels=3, out_channels=2, stride=2)]
    input = torch.randn(2, 3, 6, 5, dtype=torch.float64, requires_grad=True)
    results = []
    for model in models:
        model.depthwise.bias.requires_grad_(False)
        model.pointwise.weight.register_hook(lambda gradient: 2 * gradient)
        leaves = [input, *(it for it in model.parameters() if it.requires_grad)]
        first = torch.autograd.grad(model(input).square().sum(), leaves, create_graph=True)
        results.append((first, torch.autograd.grad(sum(it.square().sum() for it in first), leaves)))
    torch.testing.assert_close(*results)
    assert kernels(separable.launches) == TWO_GENERAL


def test_a_gradient_is_never_lost_in_silence(any_layer):
    new, input = any_layer.models()[1], torch.randn(1, 3, 7, 7)
    with pytest.raises(RuntimeError, match="the weight requires a gradient"):
        any_layer.extension.depthwise_conv2d_cuda(input, new.conv.weight, None, [1], [0], [1], 3)
    for mode in (torch.no_grad, torch.enable_grad):
        with forward_ad.dual_level(), mode(), pytest.raises(RuntimeError, match=r"forward.mode"):
            new(forward_ad.make_dual(input, input))


@pytest.mark.torchscript
@pytest.mark.filterwarnings("ignore:`torch.jit.trace")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_the_jit_tracer_is_refused(any_layer, mode):
    new, input = any_layer.models()[1], torch.randn(2, 3, 7, 7)
    with mode(), pytest.raises(RuntimeError, match="cannot record"):
        torch.jit.trace(new, input)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_torch_func_is_refused(any_layer, mode):
    new, input = any_layer.models()[1], torch.randn(2, 3, 7, 7)
    with mode(), pytest.raises(RuntimeError, match=r"functorch|storage"):
        torch.vmap(new)(input)


def test_autocast(any_layer):
    (model, new), input = any_layer.models(), torch.randn(1, 3, 7, 7)
    torch.set_autocast_enabled("cuda", True)  # the context manager needs a GPU
    try:
        actual = new(input)
    finally:
        torch.set_autocast_enabled("cuda", False)
    conv = model.conv.half()
    operands = Operands(input.half(), conv.weight, conv.bias)
    assert actual.dtype == torch.float16
    assert_matches(actual.detach(), expect(operands, Options(), Arithmetic()))
    actual.sum().backward()
    assert new.conv.weight.grad.dtype == torch.float32


@pytest.mark.parametrize(
    ("input", "message"),
    [
        (torch.ones(1, 3, 7, 7, device="meta"), "run on a CUDA GPU, but the input is on meta"),
        (torch.ones(1, 6, 7, 7), "takes 3 channels, but its input has 6"),
        (torch.ones(7, 7), r"must be \(N, C, H, W\) or \(C, H, W\)"),
        (torch.ones(1, 3, 0, 7), "only the batch of an input may be empty"),
        (torch.ones(1, 3, 7, 2), "spans 3 columns, but the padded input has only 2"),
        (torch.ones(1, 3, 7, 7).long(), "take float32, .* but the input is Long"),
        (torch.ones(1, 3, 7, 7).half(), "the input is Half on cpu, but the weight is Float"),
        (torch.ones(1, 3, 7, 7).to_sparse(), "not a strided array"),
        (torch.ones(1, 3, 7, 1).expand(1, 3, 7, 2**31), r"limited to 2\^30"),
    ],
    ids=range(9),
)
def test_bad_input(any_layer, input, message):
    with pytest.raises(RuntimeError, match=message):
        any_layer.models()[1](input)
    assert not any_layer.launches


def test_what_the_kernels_would_skip_is_refused(any_layer):
    input, new = torch.ones(1, 3, 7, 7), any_layer.names["ModelNew"]
    with pytest.raises(RuntimeError, match=r"only nn\.Conv2d with zero padding"):
        new(3, 3, 3, 3, padding=1, padding_mode="reflect")(input)
    hooked = new(3, 3, 3, 3)
    hooked.conv.register_forward_hook(lambda module, inputs, output: output + 1)
    with pytest.raises(RuntimeError, match="a hook"):
        hooked(input)


def test_a_failed_launch_raises(any_layer):
    any_layer.gpu.stream = None
    with pytest.raises(RuntimeError, match="general_depthwise_float32 failed: the mock GPU"):
        any_layer.models()[1](torch.ones(1, 3, 8, 8))
