"""Padding by sides gives what F.pad before the convolution gives."""

import pytest
import torch
import torch.nn.functional as F

import sepconv
from sepconv.request import Options
from sepconv.variants import VARIANTS
from sepconv.verify.cases import Case
from sepconv.verify.check import check_case, tf32_set
from sepconv.verify.storage import Placement

SIDES, AS_F_PAD = ((3, 1), (0, 2)), (0, 2, 3, 1)


@pytest.fixture(autouse=True)
def _true_float32():
    with tf32_set(False):
        yield


def padded_first(layer, input, mode="constant"):
    depthwise, padded = layer.depthwise, F.pad(input, AS_F_PAD, mode)
    sums = F.conv2d(padded, depthwise.weight, depthwise.bias, depthwise.stride, groups=3)
    return F.conv2d(sums, layer.pointwise.weight, layer.pointwise.bias)


def assert_close_with_gradients(outputs, tensors):
    results = ((y, torch.autograd.grad(y.sin().sum(), tensors)) for y in outputs)
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.sampled
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    "options",
    [Options((2, 2), ((0, 1), (0, 1))), Options((1, 1), ((5, 0), (1, 6)), (1, 2))],
    ids=["tensorflow", "beyond-the-filter"],
)
def test_kernels_pad_each_side(options, channels_last, variant, dtype, device):
    placements = {"input": Placement(channels_last)}
    case = Case(
        "separable",
        (2, 8, 10, 16),
        out_channels=5,
        options=options,
        dtype=dtype,
        placements=placements,
    )
    assert all(call.kernel for call in check_case(case, variant, device))


@pytest.mark.parametrize("variant", ["register", "fused", "torch"])
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_modules_and_their_gradients(device, randn, mode, variant):
    options = {"padding_mode": mode, "variant": variant, "device": device}
    layer = sepconv.SeparableConv2d(3, 4, 3, (2, 1), SIDES, bias=True, **options)
    input = randn(2, 3, 6, 7, requires_grad=True)
    expected = padded_first(layer, input, "constant" if mode == "zeros" else mode)
    assert_close_with_gradients((layer(input), expected), (input, *layer.parameters()))


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(device, randn, dynamic):
    torch.compiler.reset()
    layer = sepconv.SeparableConv2d(3, 4, 3, padding=SIDES, variant="fused", device=device)
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    input = randn(2, 3, 6, 7, requires_grad=True)
    with sepconv.record() as calls:
        output = torch.compile(layer, backend=backend, fullgraph=True, dynamic=dynamic)(input)
    assert [call.kernel for call in calls] == ["fused_separable"]
    assert_close_with_gradients((output, padded_first(layer, input)), (input, *layer.parameters()))


def test_exported_and_traced(device, randn):
    layer, input = sepconv.SeparableConv2d(3, 4, 3, padding=SIDES, device=device), randn(2, 3, 6, 7)
    with tf32_set(True):  # export reads the older switch, which raises once the two disagree
        exported = torch.export.export(layer, (input,))
    for twin in (exported.module(), torch.fx.symbolic_trace(torch.nn.Sequential(layer))):
        torch.testing.assert_close(twin(input), padded_first(layer, input))


def test_a_module_keeps_sides_only_if_they_differ():
    assert sepconv.DepthwiseConv2d(3, 3, padding=[[1, 1], [2, 2]]).padding == (1, 2)
    assert f"padding={SIDES}" in repr(sepconv.DepthwiseConv2d(3, 3, padding=SIDES))


@pytest.mark.parametrize(
    ("padding", "error"),
    [
        (((1, 2),), RuntimeError),
        (((1, 2), 3), RuntimeError),
        (((1, 2, 3), (1, 2)), RuntimeError),
        (((1, -1), (1, 2)), RuntimeError),
        (((1, 2.0), (1, 2)), TypeError),
        (((1, 2), (True, 2)), TypeError),
        ((1, (1, 2)), TypeError),
        ((1, 2, 1, 2), RuntimeError),
    ],
    ids=str,
)
def test_malformed_sides_are_refused(randn, padding, error):
    input = randn(1, 2, 5, 5)
    with pytest.raises(error, match="padding"):
        sepconv.depthwise_conv2d(input, randn(2, 1, 3, 3), padding=padding)
    with pytest.raises(error, match="padding"):
        sepconv.DepthwiseConv2d(2, 3, padding=padding, device=input.device)(input)
