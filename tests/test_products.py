"""The block product on layers wider than the drawn cases, and auto's routes for it."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import sepconv
from sepconv import matrix_product
from sepconv.bench.workloads import CONFIGS, Workload, select_workloads
from sepconv.dispatch import forget_routes
from sepconv.plan import DeviceLimits
from sepconv.request import Options
from sepconv.variants import choose, plans_of
from sepconv.verify.cases import Case
from sepconv.verify.check import backend_of, check_case
from sepconv.verify.storage import Placement

EVERY_EXTRA = frozenset({"depthwise_bias", "pointwise_bias", "residual"})
SAME = Options(padding=(1, 1), depthwise_activation="relu6", pointwise_activation="hardswish")


@pytest.mark.sampled
@pytest.mark.parametrize("config", ["float32/nchw", "float16/nchw", "bfloat16/nhwc"])
@pytest.mark.parametrize(
    ("channels", "out_channels", "size"),
    [(2048, 16, (1, 1)), (16, 2048, (2, 3)), (546, 58, (5, 5)), (24, 546, (1, 19))],
)
def test_awkward_channel_counts(channels, out_channels, size, config, device):
    dtype, layout = CONFIGS[config]
    placements = dict.fromkeys(("input", "residual"), Placement(layout == torch.channels_last))
    case = Case("separable", (2, channels, *size), out_channels=out_channels, options=SAME)
    case = replace(case, extras=EVERY_EXTRA, dtype=dtype, placements=placements)
    assert [call.kernel for call in check_case(case, "fused", device)] == ["fused_separable"]


@pytest.mark.parametrize("operator", ["pointwise", "separable"])
def test_bulk_copies_follow_new_tensors_and_new_values(operator, device):
    if not backend_of(device).limits.has_warpgroups:
        pytest.skip("needs a Hopper GPU")

    def full(value, *shape):
        tensor = torch.full(shape, value, dtype=torch.float16, device=device)
        return tensor.contiguous(memory_format=torch.channels_last)

    inputs = [full(value, 1, 64, 4, 4) for value in (1, 2)]
    weights, taps = [full(value, 32, 64, 1, 1) for value in (1, 3)], full(1, 64, 1, 1, 1)

    def convolve(input, weight):
        if operator == "pointwise":
            return sepconv.pointwise_conv2d(input, weight, variant="fused")
        return sepconv.separable_conv2d(input, taps, weight, variant="fused")

    with sepconv.record() as calls:
        outputs = [convolve(input, weight) for input in inputs for weight in weights]
        weights[1].data.fill_(5)
        outputs.append(convolve(inputs[1], weights[1]))
    assert [it.unique().tolist() for it in outputs] == [[64], [192], [128], [384], [640]]
    assert all({"bulk_inputs", "bulk_weights"} <= call.plan.paths for call in calls)


def test_a_cropped_nhwc_input_is_copied_in_vectors(device):
    image = torch.randn(2, 9, 9, 16, device=device).half().permute(0, 3, 1, 2)
    crop, weight = image[:, :, 1:-1, ::2], torch.randn(8, 16, 1, 1, device=device).half()
    with sepconv.record() as calls:
        actual = sepconv.pointwise_conv2d(crop, weight, variant="fused")
    assert {"uneven_pixels", "vector_copies"} <= calls[0].plan.paths
    assert torch.equal(actual, sepconv.pointwise_conv2d(crop.clone(), weight, variant="fused"))


@pytest.mark.parametrize("config", CONFIGS)
def test_auto_fuses_narrow_blocks_and_splits_wide_ones(config):
    def kernels(name):
        workload = select_workloads([name])[-1]
        return [it.kernel.name for it in plans_of("auto", workload.problem(config), DeviceLimits())]

    assert kernels("bifpn_64") == ["fused_separable"]
    assert kernels("xception_19")[1:] == ["fused_pointwise"]


@pytest.mark.parametrize("config", ["bfloat16/nhwc", "float32/nhwc"])
def test_auto_leaves_a_bare_wide_product_to_cudnn_and_says_so(config):
    case = Case("pointwise", (128, 2048, 14, 14), (1, 1), out_channels=2048)
    choice = choose("auto", Workload("", "", case).problem(config), DeviceLimits())
    assert choice.variant == "torch" and "expected to be faster" in choice.reason


@pytest.mark.parametrize(("batch", "variant"), [(1, "fused"), (16, "torch")])
def test_auto_leaves_a_bare_product_of_gigabytes_to_cudnn(batch, variant):
    (workload,) = select_workloads(["kb87"])
    problem = workload.with_batch(batch).problem("float32/nhwc")
    assert choose("auto", problem, DeviceLimits()).variant == variant


@pytest.fixture
def wide_layer(device, monkeypatch):
    """A small NHWC layer with a bias, which `auto` is made to treat as a wide one."""
    monkeypatch.setattr("sepconv.matrix_product.MIN_OUTPUTS", 1)
    monkeypatch.setattr("sepconv.variants.auto.pytorch_us", lambda *_: 0)
    forget_routes()
    input = torch.randint(-3, 4, (2, 3, 5, 16), device=device).permute(0, 3, 1, 2)
    weight, bias = (torch.randint(-3, 4, it, device=device) for it in ((8, 16, 1, 1), (8,)))
    yield [tensor.half() for tensor in (input, weight, bias)]
    forget_routes()


def test_auto_takes_cublaslt_for_a_wide_product_with_a_bias():
    case = Case("pointwise", (128, 2048, 14, 14), (1, 1), 1, 2048, extras={"pointwise_bias"})
    problem = Workload("", "", case).problem("bfloat16/nhwc")
    assert choose("auto", problem, DeviceLimits()).variant == "torch"
    assert matrix_product.applies(problem) and not matrix_product.applies(problem.with_batch(1))


def test_cublaslts_route_is_a_hand_over_that_keeps_a_nan(wide_layer):
    input, weight, bias = wide_layer
    input[1, 2, 0, 3] = torch.nan
    residual = bias.flip(0)[:, None, None]
    with sepconv.record() as calls:
        actual = sepconv.pointwise_conv2d(*wide_layer, activation="relu", residual=residual)
    expected = F.relu(F.conv2d(input.double(), weight.double(), bias.double()) + residual)
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=0, equal_nan=True)
    assert actual.is_contiguous(memory_format=torch.channels_last)
    assert [(it.variant, it.kernel, "cuBLASLt" in it.reason) for it in calls] == [
        ("torch", None, True)
    ]


def test_cublaslts_route_has_gradients_and_an_output_of_its_own(wide_layer):
    def gradients(convolve):
        leaves = [tensor.detach().requires_grad_() for tensor in wide_layer]
        return torch.autograd.grad(convolve(*leaves).relu_().sum(), leaves)

    torch.testing.assert_close(gradients(sepconv.pointwise_conv2d), gradients(F.conv2d))


def test_a_sequence_gets_a_patch_of_one_row():
    case = Case("separable", (64, 128, 1, 4096), (1, 3), out_channels=128)
    (plan,) = plans_of("fused", Workload("", "", case).problem("float16/nhwc"), DeviceLimits())
    assert plan.constants["kPatchRows"] == 1
