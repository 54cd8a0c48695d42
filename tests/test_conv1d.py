"""depthwise_conv1d is F.conv1d with a group for each channel."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import sepconv
from sepconv.variants import VARIANTS

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
VIEWS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "sliced": lambda x: x.repeat(1, 2, 2)[:, 1 : 1 + x.shape[1], 1::2],
    "unbatched": lambda x: x[0],
    "unbatched-transposed": lambda x: x[0].mT.contiguous().mT,
}


@pytest.fixture
def integers(device):
    """Small integers, whose sums are exact in any order and in TF32."""
    return lambda *shape: torch.randint(-3, 4, shape, device=device).float().requires_grad_()


def assert_same_with_gradients(actual, expected, tensors):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    grad = torch.randint_like(expected, -2, 3)
    gradients = (torch.autograd.grad(y, tensors, grad) for y in (actual, expected))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "options",
    [{"padding": "same", "dilation": 3}, {"stride": (np.int64(2),), "padding": [5]}],
    ids=["same", "strided"],
)
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_values_layout_and_gradients(integers, view, options):
    input, weight, bias = view(integers(2, 4, 37)), integers(8, 1, 4), integers(8)
    for _ in range(2):  # the second call may take a shortcut
        with sepconv.record() as calls:
            actual = sepconv.depthwise_conv1d(input, weight, bias, **options)
        assert [call.kernel is not None for call in calls] == [True]
        assert actual.is_contiguous()
    expected = F.conv1d(input, weight, bias, groups=4, **options)
    assert expected.is_contiguous()
    assert_same_with_gradients(actual, expected, (input, weight, bias))


@pytest.mark.sampled
@pytest.mark.parametrize("variant", [*VARIANTS, "torch"])
@pytest.mark.parametrize("view", ["contiguous", "transposed"])
def test_causal_padding_with_an_activation(integers, view, variant, dtype):
    input, weight = VIEWS[view](integers(2, 8, 300).to(dtype)), integers(8, 1, 4).to(dtype)
    options = {"padding": ((3, 0),), "activation": "relu", "variant": variant}
    expected = F.conv1d(F.pad(input, (3, 0)), weight, groups=8).relu()
    with torch.no_grad():
        assert torch.equal(sepconv.depthwise_conv1d(input, weight, **options), expected)
    actual = sepconv.depthwise_conv1d(input, weight, **options)
    assert_same_with_gradients(actual, expected, (input, weight))


def test_a_transposed_input_is_not_copied(randn):
    input, weight = randn(2, 9, 4).mT, randn(4, 1, 3)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        sepconv.depthwise_conv1d(input, weight, padding=((2, 0),))
    operators = {event.name for event in profile.events() if event.name.startswith("aten::")}
    assert operators <= {"aten::new_empty_strided", "aten::empty_strided"}


def test_a_channels_last_weight_decides_the_layout(randn):
    input, weight = randn(2, 4, 9), randn(4, 3, 1).mT
    actual = sepconv.depthwise_conv1d(input, weight)
    expected = F.conv1d(input.cpu(), weight.cpu(), groups=4)
    assert actual.stride() == expected.stride() == (28, 1, 4)
    torch.testing.assert_close(actual.cpu(), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, w: {"input": x[None]}, r"\(N, C, L\) or \(C, L\), but got \(1, 2, 4, 6\)"),
        (lambda x, w: {"input": x[0, 0]}, r"\(N, C, L\)"),
        (lambda x, w: {"input": x[..., :0], "padding": 2}, r"got \(2, 4, 0\)"),
        (lambda x, w: {"weight": w[:, :, None]}, r"1, length\), but got \(4, 1, 1, 3\)"),
        (lambda x, w: {"weight": w[:3]}, r"got \(3, 1, 3\)"),
        (lambda x, w: {"bias": x.new_ones(3)}, r"weight of shape \(4, 1, 3\)"),
        (lambda x, w: {"dilation": 4}, "spans 9, which is larger than the padded input of 6$"),
        (lambda x, w: {"stride": (1, 1)}, "one integer, but"),
        (lambda x, w: {"padding": (2, 0)}, "one integer, but"),
        (lambda x, w: {"stride": 0}, r"got \(0,\)"),
        (lambda x, w: {"stride": 1.0}, "integers"),
        (lambda x, w: {"padding": -1}, r"got \(-1,\)"),
        (lambda x, w: {"padding": "same", "stride": 2}, r"got \(2,\)"),
    ],
)
def test_refusals_are_pytorchs_and_speak_of_one_dimension(change, message):
    input, weight = torch.ones(2, 4, 6), torch.ones(4, 1, 3)
    arguments = {"input": input, "weight": weight} | change(input, weight)
    with pytest.raises((RuntimeError, TypeError)) as theirs:
        F.conv1d(**arguments, groups=4)
    with pytest.raises(theirs.type, match=message):
        sepconv.depthwise_conv1d(**arguments)


def test_an_empty_batch(randn):
    assert sepconv.depthwise_conv1d(randn(0, 4, 6), randn(8, 1, 3)).shape == (0, 8, 4)


def test_autocast_and_vmap(integers, device):
    input, weight = integers(2, 4, 9), integers(4, 1, 3)
    with torch.autocast(device.type, torch.bfloat16):
        outputs = sepconv.depthwise_conv1d(input, weight), F.conv1d(input, weight, groups=4)
    assert_same_with_gradients(*outputs, (input, weight))
    mapped = torch.func.vmap(sepconv.depthwise_conv1d, (0, None))(input, weight)
    assert torch.equal(mapped, outputs[1].float())


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(integers, device, dynamic):
    def causal(tokens, weight):
        return sepconv.depthwise_conv1d(tokens.mT, weight, padding=((2, 0),), activation="relu")

    torch.compiler.reset()
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(causal, backend=backend, fullgraph=True, dynamic=dynamic)
    for length, weight in ((9, integers(4, 1, 3)), (12, integers(4, 3, 1).mT)):
        tensors = integers(2, length, 4), weight
        with sepconv.record() as calls:
            actual = compiled(*tensors)
        assert [call.kernel is not None for call in calls] == [True]
        assert_same_with_gradients(actual, causal(*tensors), tensors)
