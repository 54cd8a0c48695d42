"""Public architectures compute and train as before once they are converted."""

import pytest
import torch
import torch.nn.functional as F
from timm.utils import reparameterize_model
from torch import nn

import sepconv
from sepconv.conversion import pointwise_rule
from tests import zoo
from tests.comparison import converted_copy, kernels_of, launched, small_model, step

pytestmark = pytest.mark.usefixtures("naive_in_true_float32")
every_architecture = pytest.mark.parametrize("name", zoo.ARCHITECTURES)


def is_depthwise(layer):
    return isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels


def round_as_pytorch(layer, inputs, output):
    """Else a rounding could cross the kink of a ReLU, and move every gradient before it."""
    with torch.no_grad():
        output.data.copy_(layer._original_forward(*inputs))


def assert_same_model(ours, plain, input, tolerance):
    """The tolerance is a share of each tensor's largest value."""
    missed = []
    for name, layer in ours.named_modules():
        if is_depthwise(layer):
            # Our launch is the last thing that a converted layer records.
            layer.register_forward_pre_hook(lambda *_: calls.clear())
            layer.register_forward_hook(
                lambda *_, name=name: missed.append(None if launched(calls) else name)
            )
    with sepconv.record() as calls:
        results = step(ours, input, lambda images: zoo.logits(ours(images)))
    assert set(missed) == {None}

    expected = step(plain, input, lambda images: zoo.logits(plain(images)))
    assert results.keys() == expected.keys()
    sizes = {name: it.abs().max().item() for name, it in expected.items() if it is not None}
    # A gradient that is zero in theory, such as that of an attention key's bias, is all rounding.
    smallest = 1e-2 * torch.tensor(list(sizes.values())).median().item()
    assert smallest > 0
    for name, size in sizes.items():
        assert (results[name] - expected[name]).abs().max() <= tolerance * max(size, smallest), name


@pytest.mark.slow
@every_architecture
def test_outputs_and_gradients_in_float64(name, device, randn):
    input = randn(1, 3, 32, 35, dtype=torch.float64)
    plain = zoo.build(name).to(input)
    assert_same_model(converted_copy(plain), plain, input, 1e-8)


@pytest.mark.gpu
@every_architecture
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_outputs_and_gradients_under_auto(name, layout, device, randn, monkeypatch):
    monkeypatch.delenv("SEPCONV_VARIANT")
    for cost in ("CALL_PS", "AUTOGRAD_PS"):  # as if the pointwise layers were large
        monkeypatch.setattr(pointwise_rule, cost, 0)
    input = randn(4, 3, 64, 64).contiguous(memory_format=layout)
    plain = zoo.build(name).to(device, memory_format=layout)
    ours = converted_copy(plain)
    with torch.no_grad():
        output, expected = zoo.logits(ours(input)), zoo.logits(plain(input))
    torch.testing.assert_close(output, expected, rtol=0, atol=2e-3 * expected.abs().max().item())
    for layer in sepconv.conversion_report(ours).converted:
        ours.get_submodule(layer).register_forward_hook(round_as_pytorch)
    assert_same_model(ours, plain, input, 2e-3)


def test_a_small_model_trains_to_the_same_loss(device, randn):
    head = nn.BatchNorm1d(8), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 9, 3)
    plain = nn.Sequential(*small_model(), *head).to(device)
    images, labels = randn(12, 3, 6, 6), torch.arange(12, device=device) % 3

    def losses(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
        for _ in range(20):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            yield loss.item()

    with sepconv.record() as calls:
        ours = list(losses(converted_copy(plain)))
    assert len(launched(calls)) >= 4 * len(ours) and ours[-1] < ours[0] / 10
    assert ours == pytest.approx(list(losses(plain)), rel=1e-3)


def test_timm_can_reparameterise_a_converted_model(device, randn):
    input = randn(1, 3, 32, 32, dtype=torch.float64)
    plain = zoo.build("fastvit_t8").to(input)
    ours = sepconv.convert(reparameterize_model(converted_copy(plain)))
    assert kernels_of(ours, input)
    torch.testing.assert_close(ours(input), reparameterize_model(plain)(input))
