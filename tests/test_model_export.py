"""Whatever records a converted model gets standard convolutions, which run without sepconv."""

from collections import Counter

import pytest
import torch
from torch import nn

import sepconv
from tests.comparison import assert_close, converted_copy, kernels_of, small_model

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def _forced_variant(monkeypatch):
    """Only a forced variant sends small pointwise layers to our kernels."""
    monkeypatch.setenv("SEPCONV_VARIANT", "naive")


@pytest.fixture
def plain(device):
    """In float64, since export cannot run while TF32 is turned off by the newer switch."""
    reflecting = nn.Conv1d(8, 8, 3, padding=1, groups=8, padding_mode="reflect")
    return nn.Sequential(*small_model(), reflecting).to(device, torch.float64).eval()


@pytest.fixture
def input(randn):
    return randn(2, 3, 8, 10, dtype=torch.float64)


def targets(graph):
    return [str(node.target) for node in graph.nodes]


@pytest.mark.parametrize("strict", [False, True])
def test_export_gives_the_graph_of_the_original(plain, input, strict):
    shapes = [{0: torch.export.Dim("batch", max=64)}]
    ours, theirs = (
        torch.export.export(model, (input,), dynamic_shapes=shapes, strict=strict)
        for model in (converted_copy(plain), plain)
    )
    assert targets(ours.graph) == targets(theirs.graph)
    larger = torch.cat([input, -input])
    assert_close(ours.module()(larger), plain(larger))


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_has_standard_convolutions(plain, input, dynamo, tmp_path):
    onnx = pytest.importorskip("onnx")
    from onnx.reference import ReferenceEvaluator

    expected, input = plain(input).float().cpu(), input.float()
    file = tmp_path / "model.onnx"
    torch.onnx.export(converted_copy(plain).float(), (input,), file, dynamo=dynamo, verbose=False)
    model = onnx.load(file)
    assert Counter(node.op_type for node in model.graph.node)["Conv"] == 5
    assert {node.domain for node in model.graph.node} == {""}
    (output,) = ReferenceEvaluator(model).run(
        None, {model.graph.input[0].name: input.cpu().numpy()}
    )
    assert_close(torch.from_numpy(output), expected)


@pytest.mark.torchscript
@pytest.mark.parametrize("how", ["script", "trace"])
def test_torchscript(plain, input, how, tmp_path):
    ours = converted_copy(plain)
    recorded = torch.jit.script(ours) if how == "script" else torch.jit.trace(ours, input)
    recorded.save(tmp_path / "model.pt")  # refuses a call of Python
    smaller = input[:1, :, 1:]
    assert_close(torch.jit.load(tmp_path / "model.pt")(smaller), plain(smaller))
    assert len(kernels_of(ours, input)) == 5


def test_fx_keeps_a_converted_layer_as_one_node(plain, input):
    plain[4] = nn.Identity()  # plain fx cannot trace timm's Conv2dSame
    ours = torch.fx.symbolic_trace(converted_copy(plain))
    assert targets(ours.graph) == targets(torch.fx.symbolic_trace(plain).graph)
    assert len(kernels_of(ours, input)) == 4
    assert_close(ours(input), plain(input))


@pytest.mark.parametrize("index", [0, 1, 7])
def test_fx_traces_into_a_layer_that_is_the_root(plain, randn, index):
    layer = plain[index]
    input = randn(2, layer.in_channels, *[5] * len(layer.kernel_size), dtype=torch.float64)
    traced = torch.fx.symbolic_trace(converted_copy(layer))
    assert kernels_of(traced, input) == []
    assert_close(traced(input), layer(input))


def test_timms_feature_extractor_keeps_conv2d_same_converted(plain, input):
    from timm.models import create_feature_extractor

    extractor = create_feature_extractor(converted_copy(plain), ["4"])
    assert len(kernels_of(extractor, input)) == 3
    assert_close(extractor(input)["4"], plain[:5](input))


def test_a_reverted_model_can_be_fused_for_quantisation():
    model = sepconv.convert(nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.BatchNorm2d(4)).eval())
    fuse_modules = pytest.importorskip("torch.ao.quantization").fuse_modules
    with pytest.raises(AssertionError, match="did not find fuser"):
        fuse_modules(model, ["0", "1"])
    assert type(fuse_modules(sepconv.revert(model), ["0", "1"])[1]) is nn.Identity
