"""The functions take what F.conv2d takes, and refuse what it refuses."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import sepconv
from sepconv.request import Options
from sepconv.variants import VARIANTS
from sepconv.verify.cases import Case
from sepconv.verify.check import check_case, tf32_set

every_variant = pytest.mark.parametrize("variant", VARIANTS)
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.mark.sampled
@pytest.mark.parametrize(
    "options",
    [
        {"stride": np.int64(2)},
        {"stride": [2], "padding": (1,)},
        {"dilation": (np.int32(1), 2), "padding": [0, 3]},
        {"padding": "same", "dilation": (1, 3)},
        {"padding": "valid"},
        {"padding": 6},
        {"stride": 20},
    ],
    ids=str,
)
def test_forms_of_stride_padding_and_dilation(randn, options):
    input, weight = randn(2, 3, 7, 11), randn(6, 1, 2, 4)
    expected = F.conv2d(input, weight, groups=3, **options)
    actual = sepconv.depthwise_conv2d(input, weight, variant="register", **options)
    torch.testing.assert_close(actual, expected)


@every_variant
@pytest.mark.parametrize(("options", "size"), [({"stride": 2}, (3, 4)), ({"padding": 1}, (8, 10))])
def test_a_column_filter_strides_and_pads_the_width_too(randn, variant, dtype, options, size):
    output = sepconv.depthwise_conv2d(
        randn(1, 2, 8, 8, dtype=dtype), randn(2, 1, 3, 1, dtype=dtype), variant=variant, **options
    )
    assert output.shape[2:] == size


@pytest.mark.sampled
@every_variant
@pytest.mark.parametrize(
    "case",
    [
        Case("separable", (2, 3, 7, 11), (3, 5), 2, 5, Options((2, 1), (0, 2), (1, 2))),
        Case("separable", (1, 2, 9, 130), (1, 122), 1, 3, Options(padding=(0, 30))),
        Case("separable", (1, 2, 12, 12), (97, 101), 1, 3, Options(padding=(44, 45))),
        Case("separable", (1, 2, 5, 5), (3, 3), 1, 3, Options((9999, 1), (5000, 1), (5000, 1))),
        Case("separable", (1, 1, 1, 1), (1, 1), 1, 1),
        Case("depthwise", (1, 1, 3, 40000), (3, 3), options=Options(padding=(1, 1))),
    ],
    ids=["all-axes-differ", "long-filter", "huge-filter", "huge-steps", "one-element", "long-rows"],
)
def test_unusual_geometry(case, variant, dtype, device):
    case = replace(case, dtype=dtype)
    if variant == "tensorcore" and min(case.input_shape[3], case.filter_size[1]) > 100:
        with pytest.raises(sepconv.UnsupportedError, match="may span about 96 columns"):
            check_case(case, variant, device)
    else:
        assert all(call.kernel for call in check_case(case, variant, device))


def test_unbatched_input(randn):
    input, depthwise, pointwise = randn(3, 6, 7), randn(3, 1, 3, 3), randn(5, 3, 1, 1)
    residual = randn(5, 4, 5)
    with tf32_set(False):
        actual = sepconv.separable_conv2d(
            input, depthwise, pointwise, residual=residual, variant="fused"
        )
        expected = F.conv2d(F.conv2d(input, depthwise, groups=3), pointwise) + residual
    torch.testing.assert_close(actual, expected)


@every_variant
def test_an_empty_batch_gives_zero_gradients(randn, variant):
    input = randn(0, 3, 8, 8, requires_grad=True)
    weights = randn(3, 1, 3, 3, requires_grad=True), randn(4, 3, 1, 1, requires_grad=True)
    output = sepconv.separable_conv2d(input, *weights, variant=variant)
    output.sum().backward()
    assert output.shape == (0, 4, 6, 6)
    assert input.grad.shape == input.shape
    assert all(torch.equal(weight.grad, torch.zeros_like(weight)) for weight in weights)


@pytest.mark.parametrize(
    "change",
    [
        lambda x, w: {"input": x[0, 0]},
        lambda x, w: {"input": x[None]},
        lambda x, w: {"input": x[:, :, :0], "padding": 2},
        lambda x, w: {"input": x[:, :, :2]},
        lambda x, w: {"input": [1.0]},
        lambda x, w: {"weight": None},
        lambda x, w: {"weight": w[:3]},
        lambda x, w: {"weight": w[:0]},
        lambda x, w: {"weight": w[0]},
        lambda x, w: {"weight": w.expand(4, 2, 3, 3)},
        lambda x, w: {"weight": w.half()},
        lambda x, w: {"bias": x.new_ones(3)},
        lambda x, w: {"bias": x.new_ones(4, 1)},
        lambda x, w: {"bias": x.new_ones(4).double()},
        lambda x, w: {"stride": 0},
        lambda x, w: {"stride": 1.0},
        lambda x, w: {"stride": True},
        lambda x, w: {"stride": (1, 1, 1)},
        lambda x, w: {"stride": None},
        lambda x, w: {"padding": -1},
        lambda x, w: {"padding": "full"},
        lambda x, w: {"padding": "same", "stride": 2},
        lambda x, w: {"dilation": 0},
        lambda x, w: {"dilation": 4},
    ],
)
def test_what_pytorch_refuses_is_refused_alike(randn, change):
    input, weight = randn(2, 4, 6, 6), randn(4, 1, 3, 3)
    sepconv.depthwise_conv2d(input, weight)  # a cached route must not let the bad call through
    with pytest.raises((RuntimeError, TypeError)) as theirs:
        on_cpu = {"input": input.cpu(), "weight": weight.cpu()}
        F.conv2d(**on_cpu | change(*on_cpu.values()), groups=4)
    with sepconv.record() as calls, pytest.raises(theirs.type):
        sepconv.depthwise_conv2d(**{"input": input, "weight": weight} | change(input, weight))
    assert calls == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda r: {"pointwise_weight": r(5, 3, 1, 1)}, "pointwise weight for 4 channels"),
        (lambda r: {"pointwise_weight": r(5, 4, 3, 3)}, "pointwise weight for 4 channels"),
        (lambda r: {"pointwise_weight": r(5, 4, 1, 1).to("meta")}, "same type and device"),
        (lambda r: {"pointwise_bias": r(4)}, r"bias of shape \(5,\)"),
        (lambda r: {"residual": r(1, 5, 6, 6)}, "does not broadcast"),
        (lambda r: {"residual": r(1, 5, 4, 4).half()}, "residual is torch.float16"),
    ],
)
def test_a_bad_second_stage_is_refused_before_the_first_runs(randn, change, message):
    arguments = {"pointwise_weight": randn(5, 4, 1, 1), "variant": "naive"} | change(randn)
    with sepconv.record() as calls, pytest.raises(RuntimeError, match=message):
        sepconv.separable_conv2d(randn(1, 4, 6, 6), randn(4, 1, 3, 3), **arguments)
    assert calls == []


def test_an_unknown_activation_lists_the_known_ones(randn):
    with pytest.raises(ValueError, match=r"'tanh' is not an activation.*relu6"):
        sepconv.pointwise_conv2d(randn(1, 2, 3, 3), randn(2, 2, 1, 1), activation="tanh")


@every_variant
def test_a_residual_broadcasts(device, variant):
    input, weight = torch.ones(2, 3, 4, 4, device=device), torch.ones(5, 3, 1, 1, device=device)
    residual = torch.arange(5.0, device=device).view(5, 1, 1)
    output = sepconv.pointwise_conv2d(input, weight, residual=residual, variant=variant)
    assert torch.equal(output, (3 + residual).expand(2, 5, 4, 4))


@every_variant
def test_a_channels_last_weight_decides_the_layout(randn, variant, dtype):
    weight = randn(4, 1, 3, 3).to(dtype, memory_format=torch.channels_last)
    output = sepconv.depthwise_conv2d(randn(2, 4, 6, 6, dtype=dtype), weight, variant=variant)
    assert output.stride() == (64, 1, 16, 4)


def test_a_tensor_without_memory_is_not_read(randn, device):
    zeros = torch._efficientzerotensor((1, 2, 5, 5), device=device)
    assert not sepconv.depthwise_conv2d(zeros, randn(2, 1, 3, 3)).any()


def test_a_negated_view_keeps_its_sign(randn):
    input, weight = randn(1, 2, 5, 5, dtype=torch.complex64).conj().imag, randn(2, 1, 3, 3)
    expected = F.conv2d(input.resolve_neg(), weight, groups=2)
    torch.testing.assert_close(sepconv.depthwise_conv2d(input, weight), expected)


@pytest.mark.parametrize("variant", [it for it in VARIANTS if torch.float32 in VARIANTS[it].dtypes])
def test_tf32_follows_the_convolution_switch_and_spares_depthwise(device, variant):
    if device.type == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs sm_80")
    fine = 1 + 2.0**-15
    input, one = (
        torch.full((1, 1, 4, 4), fine, device=device),
        torch.ones(1, 1, 1, 1, device=device),
    )
    for enabled, expected in ((True, 1.0), (False, fine), (True, 1.0)):
        with tf32_set(enabled):
            assert (sepconv.pointwise_conv2d(input, one, variant=variant) == expected).all()
            assert (sepconv.depthwise_conv2d(input, one, variant=variant) == fine).all()


@every_variant
def test_sixteen_bit_sums_are_float32(device, variant):
    input = torch.ones(1, 600, 1, 8, dtype=torch.bfloat16, device=device)
    assert (sepconv.pointwise_conv2d(input, input[:, :, :, :1], variant=variant) == 600).all()
