"""Workloads from a TOML file and from a model."""

import importlib.machinery
import re
import sys
import types
from pathlib import Path

import pytest
import torch
from torch import nn

from sepconv.bench import model_layers
from sepconv.bench.model_layers import model_workloads
from sepconv.bench.workload_file import read_workload_file
from sepconv.bench.workloads import WorkloadError
from sepconv.cli import main
from sepconv.tuning.lookup import layer_key

FILE = """\
[[workload]]
name = "Größe"
operator = "depthwise"
input = [2, 6, 9, 11]
kernel_size = [3, 5]
stride = [2, 1]
padding = [0, 2]
dilation = [1, 2]
multiplier = 2
activation = "gelu"

[[workload]]
operator = "separable"
input = [1, 4, 8, 8]
kernel_size = 2
padding = "same"
out_channels = 5
bias = true
mid_bias = false
mid_activation = "relu6"
residual = true
"""
LAYERS = [
    "float32 nchw 6x9x11 depthwise 3x5 stride 2,1 padding 0,0,2,2 dilation 1,2 multiplier 2 gelu",
    "float32 nchw 4x8x8 depthwise 2x2 padding 0,1,0,1 relu6 pointwise to 5 tf32 bias residual",
]


def layers(workloads):
    return [layer_key(workload.problem("float32/nchw")) for workload in workloads]


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "mine.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_workload_file(path)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(read, encoding, newline):
    workloads = read(FILE.replace("\n", newline).encode(encoding))
    assert layers(workloads) == LAYERS
    assert [workload.name for workload in workloads] == ["Größe", "mine_2"]


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named(read, encoding):
    with pytest.raises(WorkloadError, match=r"mine\.toml is not UTF-8 text; save it as UTF-8"):
        read(FILE.encode(encoding))


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("stride =", "strides =", "workload 1 ('Größe'): 'strides' is not a field; choose from"),
        ("stride = [2, 1]", "stride = 0", "workload 1 ('Größe'): 'stride' must be a positive"),
        (
            "multiplier = 2",
            "multiplier = true",
            "'multiplier' must be a positive integer, but is true",
        ),
        ("[2, 6, 9, 11]", "[2, 6, 1, 2_000_000_000]", "no number may exceed 1073741824"),
        ("[2, 6, 9, 11]", "[6, 9, 11]", "'input' must be [batch, channels, height, width]"),
        ('"gelu"', '["gelu"]', "'activation' must be one of relu,"),
        ('"Größe"', '"a\\u001b[2J"', "workload 1 ('a\\x1b[2J'): 'name' must be one line of text"),
        ('"Größe"', '"mine_2"', "workload 2: 'name' is also that of an earlier entry"),
        ("out_channels = 5", "", "workload 2: 'out_channels' is missing"),
        ('operator = "separable"', "", "workload 2: 'operator' is missing"),
        ("multiplier = 2", "residual = true", "'residual' does not apply to a depthwise layer"),
        ('padding = "same"', "dilation = 20", "workload 2: the filter spans 21x21"),
        ("bias = true", "stride = 2", "workload 2: padding='same' needs stride 1"),
        ("bias = true", "bias = True", "not valid TOML: Invalid value (at line 18"),
        ("[[workload]]", "[[workloads]]", "'workloads' is outside any [[workload]] entry"),
        (FILE, "", "has no entries"),
        (FILE, '[workload]\noperator = "depthwise"', "start each with a line [[workload]]"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_names_the_entry_and_the_field(read, right, wrong, message):
    with pytest.raises(WorkloadError, match=re.escape(message)):
        read(FILE.replace(right, wrong, 1))


def test_a_name_may_hold_joiners_and_special_spaces(read):
    name = "stage\u00a01 \U0001f468\u200d\U0001f3a8"
    assert read(FILE.replace("Größe", name))[0].name == name


def test_a_blank_name_counts_as_none(read):
    assert read(FILE.replace("Größe", " "))[0].name == "mine_1"


@pytest.mark.parametrize(
    "edit",
    ["stride = [1, 2]", "dilation = [1, 2]", "padding = 1", "bias = true", 'activation = "relu"'],
)
def test_an_edited_entry_is_stored_as_another_layer(read, edit):
    entry = '[[workload]]\noperator = "depthwise"\ninput = [1, 2, 9, 9]\nkernel_size = 3\n'
    (old,), (new,) = read(entry), read(entry + edit)
    assert (old.layer, old.options) != (new.layer, new.options)


def test_the_example_in_the_docs_is_read(read):
    page = (Path(__file__).parents[1] / "docs" / "tuning.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)
    assert len(read(example)) == 2


def test_bench_takes_a_file_whose_filter_is_larger_than_its_cut(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    path = tmp_path / "tall.toml"
    path.write_text('[[workload]]\noperator="depthwise"\ninput=[4,2,40,4]\nkernel_size=[20,1]')
    assert main(["bench", "--workloads", str(path), "--reports", str(tmp_path)]) == 0
    output = capsys.readouterr().out
    assert "tall_1 float32/nchw: naive ok" in output and "kb82" not in output


class ToChannelsLast(nn.Module):
    def forward(self, input):
        return input.contiguous(memory_format=torch.channels_last)


def small_model():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2, padding=1),
        nn.Conv2d(8, 8, 3, padding=1, groups=8),
        nn.Conv2d(8, 8, 3, padding=1, groups=8),
        nn.Conv2d(8, 8, 1, groups=2),
        nn.Conv2d(8, 8, 1, stride=2),
        nn.Conv2d(8, 6, 1, bias=False),
        ToChannelsLast(),
        nn.Conv2d(6, 12, (1, 3), groups=6, bias=False),
    )


@pytest.fixture
def libraries(monkeypatch):
    """Stand-ins, which fail wherever the real ones would download something."""

    def create_model(name, pretrained):
        assert (name, pretrained) == ("small_net", False)
        return small_model()

    def segmenter(*, weights=None, weights_backbone="IMAGENET"):
        assert weights is None and weights_backbone is None
        return nn.Conv2d(3, 5, 1)

    timm, torchvision = types.ModuleType("timm"), types.ModuleType("torchvision")
    timm.list_models, timm.list_pretrained = lambda: ["small_net"], list
    timm.create_model = create_model
    torchvision.models = types.SimpleNamespace(
        list_models=lambda: ["segmenter"], get_model_builder={"segmenter": segmenter}.get
    )
    for module in (timm, torchvision):
        module.__spec__ = importlib.machinery.ModuleSpec(module.__name__, None)
        monkeypatch.setitem(sys.modules, module.__name__, module)


def test_a_model_gives_each_of_our_layers_once_in_the_layout_it_gets(libraries):
    workloads = model_workloads("small_net", 5, (16, 24))
    assert layers(workloads) == [
        "float32 nchw 8x8x12 depthwise 3x3 padding 1 bias",
        "float32 nchw 8x4x6 pointwise to 6 tf32",
        "float32 nhwc 6x4x6 depthwise 1x3 multiplier 2",
    ]
    assert {workload.case.input_shape[0] for workload in workloads} == {5}


def test_a_backbone_gets_no_weights(libraries):
    workloads = model_workloads("torchvision/segmenter", 1, None)
    assert layers(workloads) == ["float32 nchw 3x224x224 pointwise to 5 tf32 bias"]


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("smal_net", None, "similar names are small_net"),
        ("hf-hub:someone/net", None, "no model 'hf-hub:someone/net' in timm or torchvision"),
        ("timm/segmenter", None, "no model 'segmenter' in timm"),
        ("small_net", (2, 2), "does not run on an image of 2x2"),
    ],
)
def test_a_model_that_cannot_be_used_says_why(libraries, name, size, message):
    with pytest.raises(WorkloadError, match=message):
        model_workloads(name, 1, size)


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setattr(model_layers, "_is_installed", lambda library: False)
    with pytest.raises(WorkloadError, match=r"timm is not installed \(pip install timm\)"):
        model_workloads("resnet18", 1, None)
