"""fuse() on public architectures."""

import pytest
import torch

import sepconv
from sepconv.fusion import fuse
from sepconv.verify.check import tf32_set
from tests import zoo
from tests.fusing import written_graphs

# Separable calls, other calls of ours, and the norms that follow no convolution
EXPECTED = {
    "mobilenetv1_100": (13, 1, 0),
    "mobilenetv2_050": (17, 18, 0),
    "tf_efficientnet_b0": (0, 81, 0),
    "convnext_atto": (0, 36, 0),
    "legacy_xception": (34, 2, 0),
    "inception_next_tiny": (0, 90, 21),
    "fastvit_t8": (10, 46, 24),
    "mobilenetv4_conv_small": (15, 16, 0),
    "ghostnet_050": (7, 81, 0),
    "shufflenet_v2_x1_0": (19, 18, 0),
    "mobilenet_v3_small": (2, 48, 0),
    "mnasnet0_5": (17, 18, 0),
    "segformer": (0, 6, 0),
    "hf_mobilenet_v2": (17, 18, 0),
    "hf_convnext_v2": (0, 4, 0),
}


@pytest.fixture
def images(randn, device, monkeypatch):
    if device.type == "cuda":
        return randn(4, 3, 96, 96)
    monkeypatch.setenv("SEPCONV_VARIANT", "naive")  # which needs the fewest builds
    return randn(1, 3, 32, 32)


def error(output, expected):
    return float((zoo.logits(output) - expected).abs().max() / expected.abs().max())


@pytest.mark.sampled
@pytest.mark.parametrize("name", zoo.ARCHITECTURES)
def test_architecture(name, images):
    model = zoo.build(name).to(images.device)
    with tf32_set(False), torch.no_grad():
        with written_graphs() as graphs, sepconv.record() as calls:
            output = fuse(model)(images)
        expected = model(images)
    assert type(output) is type(expected)
    assert zoo.logits(output).stride() == zoo.logits(expected).stride()
    assert error(output, zoo.logits(expected)) < 1e-3
    assert any(call.kernel for call in calls)
    (graph,) = graphs
    lone = graph.count("dw") + graph.count("pw")
    assert (graph.count("sep"), lone, graph.count("batch_norm")) == EXPECTED[name]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "default", "reduce-overhead"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["mobilenetv2_050", "convnext_atto"])
def test_it_is_as_accurate_as_pytorch_at_its_default_precision(name, dtype, mode, images):
    model = zoo.build(name).to(images.device).requires_grad_(False)
    with tf32_set(False):
        exact = model(images)
    layout = torch.channels_last if dtype == torch.bfloat16 else torch.contiguous_format
    model, images = (it.to(dtype, memory_format=layout) for it in (model, images))
    fused = fuse(model) if mode is None else torch.compile(fuse(model), mode=mode, fullgraph=True)
    allowed = 4 * error(model(images), exact) + 2e-3
    with written_graphs() as graphs:
        for _ in range(3):  # CUDA graphs warm up, record and replay
            assert error(fused(images), exact) < allowed
    assert not {"batch_norm", "add", "gelu"} & set(graphs[0])
