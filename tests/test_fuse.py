"""What the model that fuse() returns promises."""

import copy
import gc
import io
import re
import warnings
import weakref
from pathlib import Path

import pytest
import torch
from timm.layers import Conv2dSame
from torch import nn

import sepconv
from sepconv.fusion import capture, fuse
from sepconv.runtime.source import instantiation
from sepconv.verify.check import backend_of, tf32_set
from tests.fusing import CHANNELS, Net, assert_matches, norm, residual_block, written_graphs

pytestmark = pytest.mark.usefixtures("naive_in_true_float32")


@pytest.fixture
def model(device):
    return Net(residual_block).to(device)


@pytest.fixture
def x(randn):
    return randn(2, CHANNELS, 6, 8)


def test_the_original_is_untouched_and_independent(model, x):
    before = copy.deepcopy(model)
    fused = fuse(model)
    fused(x)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert all(parameter.requires_grad for parameter in model.parameters())
    model.bn.running_mean.add_(1)
    assert_matches(fused, before, x)


def test_training_mode_is_an_error(model):
    with pytest.raises(RuntimeError, match="cannot train"):
        fuse(model).train()
    model.bn2.train()
    with pytest.raises(ValueError, match=r"'bn2' is in training mode; call model.eval\(\)"):
        fuse(model)
    with pytest.raises(ValueError, match="the model is in training mode"):
        fuse(model.train())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_it_is_fused_in_any_grad_mode(mode, model, x):
    with mode(), written_graphs() as graphs:
        fused = copy.deepcopy(fuse(model)).double().float()
        assert_matches(fused, model, x)
        assert not fused(x).requires_grad
    assert graphs[0] == ["sep"]


def test_an_input_gets_its_gradient(model, x):
    x.requires_grad_()
    ours, theirs = (torch.autograd.grad(it(x).sin().sum(), x) for it in (fuse(model), model))
    torch.testing.assert_close(ours, theirs)


def replace_data(model):
    model.dw.weight.data = model.dw.weight.data * 2


def replace_parameter(model):
    model.pw.bias = nn.Parameter(model.pw.bias + 1, requires_grad=False)


def edit_data(model):
    model.bn.weight.data.mul_(2)
    getattr(model, "refold", lambda: None)()


def load(model, **options):
    model.load_state_dict({key: it * 2 for key, it in model.state_dict().items()}, **options)


EDITS = {
    "in place": lambda model: model.bn.running_var.mul_(2),
    "through the state": lambda model: model.state_dict()["dw.weight"].neg_(),
    "load": load,
    "assign": lambda model: load(model, assign=True),
    "round": lambda model: model.bfloat16().float(),
    "layout": lambda model: model.to(memory_format=torch.channels_last),
    "eps": lambda model: setattr(model.bn, "eps", model.bn.eps + 1),
    "layer": lambda model: setattr(model, "bn", nn.Identity()),
    **{edit.__name__: edit for edit in (replace_data, replace_parameter, edit_data)},
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_folded_weights_follow_an_edit(edit, model, x):
    fused = fuse(model)
    for _ in range(2):
        fused(x)
        edit(fused), edit(model)
        assert_matches(fused, model, x)


def test_weights_are_folded_once(model, x):
    fused = fuse(model)

    def folds():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            fused(x)
        return any(event.name == "aten::rsqrt" for event in profile.events())

    fused(x)
    assert not folds()
    fused.refold()
    assert folds()
    assert not folds()


def test_half_and_autocast(model, x):
    fused = fuse(model)
    with written_graphs() as graphs:
        with torch.autocast(x.device.type, torch.float16):
            assert_matches(fused, model, x, tolerance=2e-2)
        assert_matches(fused.half(), model.half(), x.half(), tolerance=2e-2)
    assert graphs == [["to", "sep", "add"], ["sep"]]


def test_sizes_vary_without_a_graph_for_each(model, randn):
    fused = fuse(model)
    with written_graphs() as graphs:
        for size in range(5, 11):
            assert_matches(fused, model, randn(size - 3, CHANNELS, size + 6, size + 9))
    assert graphs == [["sep"]] * 2


def test_a_model_that_pads_has_graphs_for_its_first_image_sizes(randn, device, monkeypatch):
    monkeypatch.setattr(capture, "MAX_FIXED_SIZES", 3)
    model = nn.Sequential(Conv2dSame(8, 8, 3, 2, groups=8), norm(), nn.ReLU()).to(device).eval()
    fused = fuse(model)
    with written_graphs() as graphs:
        for size in (*range(5, 12), 5, 6):
            assert_matches(fused, model, randn(2, 8, size, size + 4))
    assert graphs[:3] == [["dw"]] * 3
    assert [graph[-2:] for graph in graphs[3:]] == [["pad", "dw"]]


def test_neither_many_graphs_nor_many_models_reach_dynamos_limit(x):
    model = Net(lambda m, x, name: m.bn(m.dw(x)) * len(name)).to(x.device)
    first = fuse(model)
    with written_graphs() as graphs:
        for count in range(1, 11):
            first(x, "a" * count)
            fuse(model)(x[:1].expand(count, -1, -1, -1), "a")
    assert graphs == [["dw"]] * 20


def test_keywords_and_dictionaries(x):
    model = Net(lambda m, *, model, flag=False: {"y": m.bn(m.dw(model)), "flag": flag}).to(x.device)
    assert_matches(
        lambda x: fuse(model)(model=x, flag=True),
        lambda x: model(model=x, flag=True),
        x,
    )


def test_a_branch_on_data_splits_the_graph(x):
    def branch(m, x):
        y = m.bn(m.dw(x))
        return m.bn2(m.pw(y)) if x.sum() > 0 else y

    model = Net(branch).to(x.device)
    with written_graphs() as graphs:
        for input, fused in ((x.abs(), fuse(model)), (-x.abs(), fuse(model))):
            assert_matches(fused, model, input)
    assert ["pw"] in graphs


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded, fuse])
def test_a_copy_is_fused_and_independent(duplicate, model, x):
    fused = fuse(model)
    fused(x)
    twin = duplicate(fused)
    fused.bn.running_mean.add_(1)
    assert_matches(twin, model, x)


def test_it_has_the_models_keys_and_attributes(model):
    model.labels = ["cat"]
    fused = fuse(model)
    assert fused.labels == ["cat"]
    assert not any(module.training for module in fused.eval().modules())
    assert dict(fused.named_parameters()).keys() == dict(model.named_parameters()).keys()
    nn.Sequential(fused).load_state_dict(nn.Sequential(model).state_dict())
    model.load_state_dict(fused.state_dict())


@pytest.mark.parametrize("name", ["state", "_state"])
def test_setting_an_attribute_reaches_the_model(name, x):
    def remember(m, x):
        setattr(m, name, getattr(m, name) + m.bn(m.dw(x)))
        return getattr(m, name)

    model = Net(remember, **{name: 0}).to(x.device)
    fused = fuse(model)
    fused(x)
    setattr(fused, name, 0)
    assert getattr(fused, name) == 0
    assert_matches(fused, model, x)
    delattr(fused, name)
    assert not hasattr(fused, name)


def test_a_model_with_weight_norm(model, x):
    with warnings.catch_warnings(action="ignore"):
        nn.utils.weight_norm(model.dw)
    assert_matches(fuse(model), model, x)


def test_dropping_it_frees_its_weights(model, x):
    fused = fuse(model)
    fused(x)
    weight = weakref.ref(fused.dw.weight.untyped_storage())
    del fused
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("strict", [False, True])
def test_export_gives_standard_operators(strict, model, x):
    with tf32_set(True):  # export reads the older switch
        program = torch.export.export(fuse(model), (x,), strict=strict)
    assert "sepconv." not in program.graph_module.code
    torch.testing.assert_close(program.module()(x), model(x))


def test_all_kernels_are_asked_for_before_the_first_runs(model, x, monkeypatch):
    monkeypatch.delenv("SEPCONV_VARIANT")
    prepared = set()

    def prepare(self, plans):
        if len(plans) == 1 and not calls:
            prepared.update(map(instantiation, plans))

    monkeypatch.setattr(type(backend_of(x.device)), "prepare", prepare)
    model = nn.Sequential(model.dw, nn.Tanh(), model).eval()
    with sepconv.record() as calls:
        fuse(model)(x)
    used = {instantiation(call.plan) for call in calls if call.plan}
    assert len(used) > 1
    assert used <= prepared


def test_importing_does_not_import_dynamo(run_python):
    run_python("import sys, sepconv.fusion; assert 'torch._dynamo' not in sys.modules")


def test_the_manuals_examples_run(monkeypatch):
    monkeypatch.delenv("SEPCONV_EMULATE")
    page = (Path(__file__).parents[1] / "docs/fuse.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert examples
    exec("".join(examples), {})
