"""convert() changes which kernels a model runs, and nothing else about it."""

import copy
import functools
import gc
import io
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from timm.layers import Conv2dSame, StdConv2d
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import sepconv
from sepconv.conversion import pointwise_rule
from tests.comparison import assert_same_step, converted_copy, kernels_of

pytestmark = pytest.mark.usefixtures("naive_in_true_float32")


class OwnInitialisation(nn.Conv2d):
    def __init__(self):
        super().__init__(4, 4, 3, groups=4)

    def reset_parameters(self):
        nn.init.normal_(self.weight)
        nn.init.ones_(self.bias)


class OwnWeight(nn.Conv2d):
    def _conv_forward(self, input, weight, bias):
        return super()._conv_forward(input, weight.sign(), bias)


def depthwise(**options):
    return nn.Conv2d(4, 4, 3, groups=4, **options)


def pointwise(**options):
    return nn.Conv2d(4, 6, 1, **options)


def patched():
    layer = depthwise()
    layer.forward = torch.relu
    return layer


LAYERS = {
    "depthwise": depthwise,
    "multiplier": partial(nn.Conv2d, 4, 8, (3, 2), (2, 1), (0, 2), (1, 2), groups=4, bias=False),
    "same": partial(nn.Conv2d, 4, 4, 4, padding="same", groups=4),
    "reflect": partial(nn.Conv2d, 4, 4, 4, padding="same", groups=4, padding_mode="reflect"),
    "replicate": partial(depthwise, padding=(1, 2), padding_mode="replicate"),
    "circular": partial(depthwise, padding=1, padding_mode="circular"),
    "one channel": partial(nn.Conv2d, 1, 1, 3),
    "1d": partial(nn.Conv1d, 4, 8, 4, stride=2, padding=3, groups=4),
    "1d circular": partial(nn.Conv1d, 4, 4, 2, padding="same", groups=4, padding_mode="circular"),
    "pointwise": pointwise,
    "pointwise same": partial(pointwise, padding="same", padding_mode="reflect", bias=False),
    "timm same": partial(Conv2dSame, 4, 4, 3, stride=2, groups=4),
    "subclass": OwnInitialisation,
}
SKIPPED = {
    "dense": (partial(nn.Conv2d, 4, 4, 3), "neither"),
    "grouped": (partial(nn.Conv2d, 4, 4, 3, groups=2), "neither"),
    "grouped 1x1": (partial(pointwise, groups=2), "neither"),
    "strided 1x1": (partial(pointwise, stride=2), "neither"),
    "padded 1x1": (partial(pointwise, padding=1), "neither"),
    "1d pointwise": (partial(nn.Conv1d, 4, 4, 1), "neither"),
    "grey stem": (partial(nn.Conv2d, 1, 32, 3), "one channel"),
    "empty": (partial(nn.Conv2d, 0, 4, 1), "no channels"),
    "transposed": (partial(nn.ConvTranspose2d, 4, 4, 3, groups=4), "not a Conv1d or Conv2d"),
    "lazy": (partial(nn.LazyConv2d, 4, 1), "lazy"),
    "standardised": (partial(StdConv2d, 4, 4, 3, groups=4), "StdConv2d defines forward"),
    "own weight": (partial(OwnWeight, 4, 4, 1), "OwnWeight defines _conv_forward"),
    "patched": (patched, "forward has been replaced"),
    "ours": (partial(sepconv.DepthwiseConv2d, 4, 3, activation="relu"), "already"),
}
every_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
every_kind = pytest.mark.parametrize(
    "make", [depthwise, pointwise, LAYERS["timm same"]], ids=["depthwise", "pointwise", "same"]
)


@pytest.fixture
def input_for(randn):
    return lambda layer: randn(2, layer.in_channels, *(8, 9)[: len(layer.kernel_size)])


@every_layer
def test_a_converted_layer_computes_the_same(make, device, input_for):
    plain = make().to(device)
    ours, input = converted_copy(plain), input_for(plain)
    for images in (input, input[0]):
        assert_same_step(ours, plain, images)
    assert ours(input[:0]).shape == plain(input[:0]).shape


@every_layer
def test_a_wrong_input_is_refused(make, device, input_for):
    ours = sepconv.convert(make().to(device))
    input = input_for(ours)
    for wrong in (torch.cat([input, input], 1), input[:, : ours.in_channels // 2], input[None]):
        with pytest.raises(RuntimeError):
            ours(wrong)


@pytest.mark.parametrize(
    ("taps", "stride", "dilation"), [(3, 2, 1), ((5, 2), (2, 3), 1), (2, 1, 3), (1, 3, 1)]
)
def test_timm_same_padding_follows_the_input_without_a_copy(
    taps, stride, dilation, device, randn, monkeypatch
):
    plain = Conv2dSame(4, 4, taps, stride, dilation=dilation, groups=4, device=device)
    inputs = [randn(1, 4, height, height + 1) for height in (1, 6, 7, 8)]
    expected, ours = [plain(input) for input in inputs], converted_copy(plain)
    monkeypatch.delattr("torch.nn.functional.pad")
    torch.testing.assert_close([ours(input) for input in inputs], expected)


@every_layer
def test_only_the_class_changes_and_revert_restores_it(make):
    layer = make()
    original, attributes = type(layer), dict(vars(layer))
    assert sepconv.convert(layer) is layer
    converted = type(layer)
    assert converted is not original and isinstance(layer, original)
    assert type(sepconv.convert(layer)) is converted
    assert vars(layer) == attributes and "sepconv=" in repr(layer)
    assert sepconv.revert(sepconv.revert(layer)) is layer
    assert type(layer) is original and vars(layer) == attributes


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize(("make", "reason"), SKIPPED.values(), ids=SKIPPED)
def test_other_layers_are_skipped_with_a_reason(make, reason):
    model = nn.Sequential(make())
    original = type(model[0])
    report = sepconv.conversion_report(sepconv.convert(model))
    assert type(model[0]) is original and not report.converted
    assert reason in report.skipped["0"]


@pytest.mark.parametrize("cls", [nn.Conv2d, Conv2dSame])
def test_a_patched_class_is_skipped(cls, monkeypatch):
    forward = cls.forward
    monkeypatch.setattr(cls, "forward", functools.wraps(forward)(lambda *it: -forward(*it)))
    report = sepconv.conversion_report(sepconv.convert(cls(4, 4, 3, groups=4)))
    assert report.skipped == {"": f"{cls.__name__}.forward has been replaced"}


def test_the_report_prints_names_as_they_are():
    model = nn.ModuleDict({"{0} %s": depthwise(), "head": pointwise(), "norm": nn.BatchNorm2d(4)})
    sepconv.convert(model["{0} %s"])
    assert str(sepconv.conversion_report(model)).splitlines() == [
        "1 converted",
        "  {0} %s: depthwise",
        "1 skipped",
        "  head: it can be converted; call convert()",
    ]


@pytest.mark.parametrize("function", [sepconv.convert, sepconv.revert, sepconv.conversion_report])
def test_only_a_module_is_taken(function):
    with pytest.raises(TypeError, match="but got OrderedDict"):
        function(depthwise().state_dict())


@every_kind
def test_hooks_run(make, device, input_for):
    plain = make().to(device)
    plain.register_forward_pre_hook(lambda layer, inputs: inputs[0].sin())
    plain.register_forward_hook(lambda layer, inputs, output: -output)
    plain.register_full_backward_hook(lambda layer, grads, _: (2 * grads[0],))
    assert_same_step(converted_copy(plain), plain, input_for(plain))


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@every_layer
@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, saved_and_loaded])
def test_a_copy_stays_converted(clone, make, device, input_for):
    plain = make().to(device)
    twin = clone(converted_copy(plain))
    assert_same_step(twin, plain, input_for(plain))
    assert type(sepconv.revert(twin)) is type(plain)


@pytest.mark.slow
def test_a_saved_model_loads_in_a_fresh_process(tmp_path, run_python):
    torch.save(sepconv.convert(nn.Sequential(depthwise(), pointwise())), tmp_path / "model.pt")
    code = "import os, torch; print(torch.load(os.environ['MODEL'], weights_only=False))"
    assert run_python(code, MODEL=str(tmp_path / "model.pt")).count("sepconv=") == 2


def test_a_dropped_layer_frees_its_weight_at_once(device, input_for):
    layer = sepconv.convert(depthwise(device=device))
    for _ in range(3):
        layer(input_for(layer))
    weight = weakref.ref(layer.weight)
    gc.disable()
    try:
        del layer
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_a_dropped_parametrised_layer_is_freed(name, device, input_for):
    layer = depthwise(device=device)
    parametrize.register_parametrization(sepconv.convert(layer), name, nn.Identity())
    for _ in range(3):
        layer(input_for(layer))
    layer = weakref.ref(layer)
    gc.collect()
    assert layer() is None


REWEIGHTINGS = {
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,  # changes its state on each read
    "hooked weight_norm": nn.utils.weight_norm,
    "prune": partial(prune.l1_unstructured, name="weight", amount=0.5),
    "prune bias": partial(prune.l1_unstructured, name="bias", amount=0.5),
}


@every_kind
@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize("convert_first", [False, True])
@pytest.mark.parametrize("reweight", REWEIGHTINGS.values(), ids=REWEIGHTINGS)
def test_derived_weights_are_used(reweight, convert_first, make, device, input_for):
    def build(*steps):
        torch.manual_seed(0)
        return functools.reduce(lambda layer, step: step(layer), steps, make().to(device))

    plain = build(reweight)
    ours = build(*(reweight, sepconv.convert)[:: -1 if convert_first else 1])
    input = input_for(plain)
    assert_same_step(ours, plain, input)
    assert kernels_of(sepconv.revert(ours), input) == []
    plain(input)
    torch.testing.assert_close(ours(input), plain(input))


@pytest.mark.parametrize("reverted", [False, True])
def test_a_parametrisation_can_still_be_removed(reverted, device, input_for):
    plain = parametrizations.weight_norm(depthwise(device=device))
    ours, input = converted_copy(plain), input_for(plain)
    parametrize.remove_parametrizations(sepconv.revert(ours) if reverted else ours, "weight")
    assert type(ours) is (nn.Conv2d if reverted else type(sepconv.convert(depthwise())))
    torch.testing.assert_close(ours(input), plain(input))


def negated_conv_forward(layer):
    layer._conv_forward = lambda *tensors: -nn.Conv2d._conv_forward(layer, *tensors)


def made_dense(layer):
    layer.groups, layer.bias = 1, None
    layer.weight = nn.Parameter(layer.weight.new_ones(2, 4, 3, 3))


EDITS = {
    "stride": lambda layer: setattr(layer, "stride", (3, 1)),
    "NumPy padding": lambda layer: setattr(layer, "padding", np.int64(2)),
    "padding": lambda layer: setattr(layer, "padding", 2),
    "dilation": lambda layer: setattr(layer, "dilation", (2, 2)),
    "padding_mode": lambda layer: setattr(layer, "padding_mode", "circular"),
    "_conv_forward": negated_conv_forward,
    "dense": made_dense,
}


@pytest.mark.parametrize("make", [partial(depthwise, padding=1), pointwise, LAYERS["timm same"]])
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_later_edits_take_effect(edit, make, device, input_for):
    plain = make().to(device)
    ours, input = converted_copy(plain), input_for(plain)
    ours(input), ours(input)
    edit(ours), edit(plain)
    for _ in range(3):
        torch.testing.assert_close(ours(input), plain(input))


@pytest.mark.parametrize("make", [depthwise, LAYERS["timm same"], LAYERS["1d"]])
def test_a_layer_repeats_its_last_call_with_new_weights(make, device, input_for, monkeypatch):
    plain = make().to(device)
    ours, input = converted_copy(plain), input_for(plain)
    ours(input), ours(input)
    monkeypatch.delattr("sepconv.conversion.layers.call")
    ours.weight, plain.weight = (nn.Parameter(-plain.weight.detach()) for _ in range(2))
    torch.testing.assert_close(ours(input), plain(input))


def test_a_layer_with_an_earlier_layers_id_computes_its_own_result(device, randn, monkeypatch):
    monkeypatch.setattr("sepconv.conversion.last_call.id", lambda layer: 1, raising=False)
    input = randn(2, 4, 8, 9)
    for make in (depthwise, partial(Conv2dSame, 4, 4, 3, groups=4), partial(depthwise, stride=2)):
        plain = make().to(device)
        ours = converted_copy(plain)
        for _ in range(3):
            torch.testing.assert_close(ours(input), plain(input))


@pytest.mark.parametrize("variant", [None, " Auto"])
@pytest.mark.parametrize(
    ("bias", "layout", "mode", "picoseconds", "is_ours"),
    [
        (False, torch.contiguous_format, "inference", 1.1, True),
        (False, torch.contiguous_format, "inference", 0.9, False),
        (False, torch.channels_last, "inference", 100, False),
        (True, torch.channels_last, "inference", 1.1, True),
        (True, torch.channels_last, "inference", 0.9, False),
        (True, torch.channels_last, "training", 1.1, False),
        (True, torch.channels_last, "training", 2.1, True),
        (True, torch.channels_last, "frozen", 1.1, True),
        (True, torch.channels_last, "autocast", 1.1, False),
        (True, torch.channels_last, "autocast", 2.1, True),
    ],
)
def test_auto_takes_a_pointwise_layer_only_where_it_pays(
    bias, layout, mode, picoseconds, is_ours, variant, randn, monkeypatch
):
    """Each cost is set to 1, and each kind of saving to `picoseconds` for the whole call."""
    monkeypatch.delenv("SEPCONV_VARIANT")
    if variant:
        monkeypatch.setenv("SEPCONV_VARIANT", variant)
    for cost in ("CALL_PS", "AUTOCAST_PS", "AUTOGRAD_PS"):
        monkeypatch.setattr(pointwise_rule, cost, 1)
    monkeypatch.setattr(pointwise_rule, "PLANAR_PS", picoseconds / (9 * (4 + 6)))
    monkeypatch.setattr(pointwise_rule, "BIAS_PS", picoseconds / (9 * 6))
    # `auto` hands float64 over without a build, and for a reason of its own.
    input = randn(1, 4, 3, 3, dtype=torch.float64).contiguous(memory_format=layout)
    layer = sepconv.convert(pointwise(bias=bias).to(input).requires_grad_(mode != "frozen"))
    with (
        torch.set_grad_enabled(mode in ("training", "frozen")),
        torch.autocast(input.device.type, enabled=mode == "autocast"),
        sepconv.record() as calls,
    ):
        layer(input)
    assert ["less time" not in call.reason for call in calls] == [is_ours]


def test_a_mistyped_variant_is_an_error_on_a_pointwise_layer(device, input_for, monkeypatch):
    monkeypatch.setenv("SEPCONV_VARIANT", "tilde")
    layer = sepconv.convert(pointwise(device=device))
    with pytest.raises(ValueError, match="not a variant"):
        layer(input_for(layer))
