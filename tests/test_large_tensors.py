"""Sizes past 32-bit offsets and past the limits of a grid's second and third axes."""

import pytest
import torch

import sepconv
from sepconv.request import Operands, Options
from sepconv.variants import VARIANTS
from sepconv.verify.cases import Case, call_public_function
from sepconv.verify.check import check_case
from sepconv.verify.gradients import check_gradients
from sepconv.verify.oracle import Arithmetic, assert_matches, expect
from sepconv.verify.storage import Placement
from tests.gpu_memory import room_for

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("large tensors")]
every_variant = pytest.mark.parametrize("variant", VARIANTS)


@pytest.fixture(autouse=True)
def _room():
    yield from room_for(20)


def halves(*shape):
    return torch.randn(shape, dtype=torch.float16, device="cuda")


@every_variant
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", [(65536, 1, 3, 3), (1, 65536, 3, 3)])
def test_past_the_grid_limits(shape, variant, dtype, channels_last, device):
    placements = {"input": Placement(channels_last)}
    case = Case("separable", shape, out_channels=2, dtype=dtype, placements=placements)
    check_case(case, variant, device)


@every_variant
@pytest.mark.parametrize("shape", [(1, 2, 32800, 32800), (2100, 4, 512, 512)])
def test_more_than_2_to_the_31_elements(shape, variant):
    channels, options = shape[1], Options(padding=(0, 1))
    operands = Operands(
        halves(*shape), halves(channels, 1, 3, 3), None, halves(channels, channels, 1, 1)
    )
    output = call_public_function(operands, options, variant)
    assert output.numel() > 2**31
    for image, row in ((0, 0), (shape[0] // 2, shape[2] // 2), (shape[0] - 1, shape[2] - 10)):
        strip = operands._replace(input=operands.input[image, :, row : row + 10])
        assert_matches(output[image, :, row : row + 8], expect(strip, options, Arithmetic()))


@pytest.mark.parametrize(
    ("variant", "taps"),
    [("tiled", 3), ("register", 3), ("register", 5), ("tensorcore", 7), ("fused", 3), ("fused", 1)],
)
@pytest.mark.parametrize("shape", [(1, 8200, 8200, 32), (525, 256, 256, 64)], ids=str)
def test_more_than_2_to_the_31_elements_in_nhwc(shape, variant, taps):
    input, options = halves(*shape).permute(0, 3, 1, 2), Options(padding=(taps // 2,) * 2)
    operands = Operands(input, halves(shape[3], 1, taps, taps))
    if variant == "fused":  # with one tap, a pointwise layer
        depthwise = operands.depthwise_weight if taps > 1 else None
        operands = Operands(input, depthwise, None, halves(shape[3], shape[3], 1, 1))
    output = call_public_function(operands, options, variant)
    assert output.numel() > 2**31
    for image, read, kept in ((0, slice(8), slice(4)), (-1, slice(-8, None), slice(-4, None))):
        strip = expect(operands._replace(input=input[image, :, read]), options, Arithmetic())
        assert_matches(output[image, :, kept], strip._make(it[:, kept] for it in strip))


@pytest.mark.parametrize("variant", ["register", "tensorcore"])
def test_a_multiplier_takes_one_plane_past_2_to_the_31(variant):
    operands, options = (
        Operands(halves(1, 1, 65536, 1024), halves(34, 1, 3, 3)),
        Options(padding=(0, 1)),
    )
    output = call_public_function(operands, options, variant)
    strip = operands._replace(input=operands.input[:, :, -10:])
    assert_matches(output[:, :, -8:], expect(strip, options, Arithmetic()))


@every_variant
def test_a_small_view_with_a_huge_pitch(variant):
    buffer = torch.empty(2**32 + 64, dtype=torch.float16, device="cuda")
    input = buffer.as_strided((1, 2, 3, 8), (0, 16, 2**31, 1)).copy_(halves(1, 2, 3, 8))
    weights = halves(2, 1, 3, 3), halves(3, 2, 1, 1)
    actual = sepconv.separable_conv2d(input, *weights, padding=1, variant=variant)
    assert torch.equal(
        actual, sepconv.separable_conv2d(input.contiguous(), *weights, padding=1, variant=variant)
    )


@pytest.mark.parametrize("variant", ["naive", "register", "tensorcore"])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", [(65536, 1, 3, 3), (1, 65536, 3, 3)])
def test_gradients_past_the_grid_limits(shape, variant, dtype, channels_last, device):
    placements = {"input": Placement(channels_last)}
    check_gradients(Case("depthwise", shape, dtype=dtype, placements=placements), variant, device)


@pytest.mark.parametrize("variant", ["register", "tensorcore"])
@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((1, 2, 32800, 32800), torch.contiguous_format),
        ((2100, 4, 512, 512), torch.contiguous_format),
        ((525, 64, 256, 256), torch.channels_last),
    ],
)
def test_gradients_of_more_than_2_to_the_31_elements(shape, layout, variant):
    """The output's gradient is zero but for its last rows, so a strip gives the whole answer."""
    input = torch.empty(shape, dtype=torch.float16, device="cuda", memory_format=layout)
    input, weight = input.random_(-1, 2), halves(shape[1], 1, 3, 3).round()
    leaves = input.requires_grad_(), weight.requires_grad_()
    output = sepconv.depthwise_conv2d(*leaves, padding=1, variant=variant)
    grad = torch.zeros_like(output)
    grad[-1, :, -4:].random_(-1, 2)
    grad_input, grad_weight = torch.autograd.grad(output, leaves, grad)

    strip = [it.detach().double().requires_grad_() for it in (input[-1:, :, -8:], weight)]
    exact = torch.conv2d(*strip, padding=1, groups=shape[1])
    expected = torch.autograd.grad(exact, strip, grad[-1:, :, -8:].double())
    assert torch.equal(grad_input[-1:, :, -8:], expected[0].half())
    assert torch.equal(grad_weight, expected[1].half())
    assert not grad_input[0, :, :8].any()
