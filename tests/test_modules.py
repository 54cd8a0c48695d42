"""The modules stand in for the nn.Conv2d layers they replace."""

import copy
import pickle
from collections import OrderedDict

import pytest
import torch
from torch import nn

import sepconv
from sepconv.verify.check import tf32_set


def plain_separable(channels, out_channels, kernel_size, bias=False, **options):
    depthwise = nn.Conv2d(channels, channels, kernel_size, groups=channels, bias=bias, **options)
    pointwise = nn.Conv2d(channels, out_channels, 1, bias=bias)
    return nn.Sequential(OrderedDict(depthwise=depthwise, pointwise=pointwise))


PAIRS = {
    "kernelbench-83": (
        lambda: sepconv.DepthwiseConv2d(8, (3, 1)),
        lambda: nn.Conv2d(8, 8, (3, 1), groups=8, bias=False),
    ),
    "kernelbench-86": (
        lambda: sepconv.SeparableConv2d(8, 16, 3, 1, 1, 1),
        lambda: plain_separable(8, 16, 3, padding=1),
    ),
    "multiplier": (
        lambda: sepconv.DepthwiseConv2d(8, 3, 2, 1, bias=True, multiplier=2),
        lambda: nn.Conv2d(8, 16, 3, 2, 1, groups=8),
    ),
    "pointwise": (lambda: sepconv.PointwiseConv2d(8, 5, True), lambda: nn.Conv2d(8, 5, 1)),
    "reflect": (
        lambda: sepconv.SeparableConv2d(8, 4, 4, padding="same", bias=True, padding_mode="reflect"),
        lambda: plain_separable(8, 4, 4, True, padding="same", padding_mode="reflect"),
    ),
    "circular": (
        lambda: sepconv.DepthwiseConv2d(8, 3, padding=(1, 2), padding_mode="circular"),
        lambda: nn.Conv2d(8, 8, 3, padding=(1, 2), groups=8, bias=False, padding_mode="circular"),
    ),
}
every_pair = pytest.mark.parametrize("makers", PAIRS.values(), ids=PAIRS)


@pytest.fixture(autouse=True)
def _fused_in_true_float32(monkeypatch):
    monkeypatch.setenv("SEPCONV_VARIANT", "fused")
    with tf32_set(False):
        yield


@every_pair
def test_the_same_seed_gives_the_same_weights(makers):
    states = []
    for make in makers:
        torch.manual_seed(42)
        states.append({**make().state_dict(), "next draw": torch.rand(1)})
    torch.testing.assert_close(*states, rtol=0, atol=0)


@every_pair
@pytest.mark.parametrize("direction", [1, -1])
def test_checkpoints_load_both_ways(makers, direction, device, randn, tmp_path):
    source, target = (make().to(device) for make in makers[::direction])
    torch.save(source.state_dict(), tmp_path / "weights.pt")
    target.load_state_dict(torch.load(tmp_path / "weights.pt"))
    input = randn(2, 8, 9, 10)
    with sepconv.record() as calls:
        torch.testing.assert_close(target(input), source(input))
    assert [call.kernel is not None for call in calls] == [True]


def test_fewer_channels_are_not_taken_for_a_multiplier(device, randn):
    for layer in (sepconv.DepthwiseConv2d(8, 3), sepconv.SeparableConv2d(8, 8, 3)):
        with pytest.raises(RuntimeError, match="8 channels"):
            layer.to(device)(randn(1, 4, 5, 5))


def test_hooks_on_the_children_run(device, randn):
    layer = sepconv.SeparableConv2d(4, 6, 3, activation="relu", device=device)
    input, residual = randn(1, 4, 5, 5), randn(1, 6, 3, 3)
    layer.depthwise.register_forward_hook(lambda module, inputs, output: 0 * output)
    torch.testing.assert_close(layer(input, residual), residual.relu())


def test_a_replaced_or_parametrised_child_is_used(device, randn):
    layer, input = sepconv.SeparableConv2d(4, 6, 3, device=device), randn(1, 4, 5, 5)
    expected = layer(input)
    nn.utils.parametrizations.weight_norm(layer.pointwise)
    torch.testing.assert_close(layer(input), expected)
    layer.pointwise = nn.Identity()
    assert layer(input).shape == (1, 4, 3, 3)


def test_a_wrapped_child_still_adds_the_residual_before_its_activation(device, randn):
    layer = sepconv.SeparableConv2d(4, 4, 3, padding=1, activation="relu", device=device)
    input = randn(1, 4, 5, 5)
    expected = layer(input, input)
    layer.pointwise = torch.compile(layer.pointwise, backend="eager")
    torch.testing.assert_close(layer(input, input), expected)


def test_weights_changed_through_data_are_seen(device, randn):
    layer, input = sepconv.SeparableConv2d(4, 6, 3, device=device), randn(1, 4, 5, 5)
    before = layer(input)
    layer.pointwise.weight.data *= 2
    layer.depthwise.weight.data = -layer.depthwise.weight.data
    assert torch.equal(layer(input), -2 * before)


def test_copies_and_traces_compute_the_same(device, randn):
    layer = sepconv.SeparableConv2d(4, 6, 3, mid_activation="silu", device=device)
    input = randn(1, 4, 5, 5)
    expected = layer(input)
    with tf32_set(True):  # export reads the older switch, which raises once the two disagree
        exported = torch.export.export(layer, (input,))
    for twin in (
        copy.deepcopy(layer),
        pickle.loads(pickle.dumps(layer)),
        torch.fx.symbolic_trace(nn.Sequential(layer)),
        exported.module(),
    ):
        torch.testing.assert_close(twin(input), expected)


def test_bad_options_are_refused_at_construction():
    for options in ({"variant": "tilde"}, {"activation": "tanh"}, {"padding": "same", "stride": 2}):
        with pytest.raises(ValueError):
            sepconv.DepthwiseConv2d(4, 3, **options)
