"""What fuse() absorbs into a call, and what it must leave."""

import pytest
import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d, Conv2dSame, StdConv2d
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

import sepconv
from sepconv.fusion import choices, fuse
from tests.fusing import (
    CHANNELS,
    Net,
    assert_matches,
    depthwise,
    fused_calls,
    norm,
    pointwise,
    residual_block,
    written_graphs,
)

pytestmark = pytest.mark.usefixtures("naive_in_true_float32")


@pytest.fixture
def x(randn):
    return 3 * randn(2, CHANNELS, 6, CHANNELS)  # a vector of channels also broadcasts along a row


def per_channel(vector):
    return vector.view(1, -1, 1, 1)


def pw(net, x):
    return net.pw(x)


EXPRESSIONS = {
    "block": (residual_block, "sep"),
    "residual then activation": (lambda m, x: F.relu(m.bn(m.pw(x)) + x), "pw"),
    "activation then residual": (lambda m, x: F.relu(m.pw(x)) + x, "pw add"),
    "norm after activation": (lambda m, x: m.bn(F.relu(m.pw(x))), "pw batch_norm"),
    "norm after residual": (lambda m, x: m.bn(m.pw(x) + x), "pw batch_norm"),
    "two activations": (lambda m, x: F.silu(F.relu(m.pw(x))), "pw silu"),
    "depthwise has no residual": (lambda m, x: m.dw(x) + x, "dw add"),
    "two branches": (lambda m, x: m.bn(m.pw(x)) + m.bn2(m.pw(x)), "pw pw"),
    "shared convolution": (lambda m, x: (m.bn(m.dw(x)), m.bn2(m.dw(x)), m.dw(x)), "dw dw dw"),
    "two users": (lambda m, x: (m.bn(y := m.dw(x)), y), "dw batch_norm"),
    "intermediate as residual": (lambda m, x: m.pw(y := m.dw(x)) + y, "dw pw"),
    "added to itself": (lambda m, x: (y := m.pw(x)) + y, "pw add"),
    "silu": (lambda m, x: F.silu(m.pw(x), inplace=True), "pw"),
    "hardswish": (lambda m, x: F.hardswish(m.pw(x), True), "pw"),
    "gelu": (lambda m, x: F.gelu(m.pw(x)), "pw"),
    "approximate gelu": (lambda m, x: F.gelu(m.pw(x), approximate="tanh"), "pw gelu"),
    "hardtanh to 6": (lambda m, x: F.hardtanh(3 * m.pw(x), 0.0, 6.0, True), "pw"),
    "hardtanh to 1": (lambda m, x: F.hardtanh(m.pw(x), 0.0, 1.0), "pw hardtanh"),
    "clamp from 0": (lambda m, x: m.pw(x).clamp(min=0), "pw"),
    "clamp up to 0": (lambda m, x: m.pw(x).clamp(max=0), "pw clamp"),
    "idle dropout": (lambda m, x: F.dropout(m.pw(x), 0.5, False).relu(), "pw"),
    "alpha": (lambda m, x: torch.add(m.pw(x), x, alpha=2), "pw add"),
    "broadcast residual": (lambda m, x: m.pw(x) + x[0, 0], "getitem pw"),
    "broadcast result": (lambda m, x: m.pw(x[:1]) + x, "getitem pw add"),
    "wider residual": (lambda m, x: m.pw(x) + x.double(), "pw double add"),
    "narrower residual": (lambda m, x: m.pw(x) + x.half(), "pw half add"),
    "residual sets the layout": (
        lambda m, x: x.contiguous(memory_format=torch.channels_last) + m.pw(x),
        "contiguous pw add",
    ),
    "scales": (lambda m, x: (m.pw(x) * per_channel(m.scale) - 2) / 3 + m.scale[0], "pw"),
    "scale of columns": (lambda m, x: m.pw(x) * m.scale, "pw mul"),
    "scale from the input": (lambda m, x: m.pw(x) * x[:1, :, :1, :1], "pw getitem mul"),
    "subtracted from": (lambda m, x: 2 - m.pw(x), "pw sub"),
    "weight from the input": (
        lambda m, x: m.bn(F.conv2d(x, x[0, :, :1, :, None].transpose(1, 2))),
        "getitem transpose pw batch_norm",
    ),
    "zero padding": (lambda m, x: m.dw(F.pad(x, (0, 1, 2, 0))), "dw"),
    "padding of rows' ends": (lambda m, x: m.dw(F.pad(x, (0, 1))), "dw"),
    "padding with ones": (lambda m, x: m.dw(F.pad(x, (0, 1), value=1.0)), "pad dw"),
    "reflection": (lambda m, x: m.dw(F.pad(x, (1, 1, 1, 1), "reflect")), "pad dw"),
    "cropping": (lambda m, x: m.dw(F.pad(x, (-1, 1))), "pad dw"),
    "padding of channels": (lambda m, x: m.dw(F.pad(x[:, 1:], (0,) * 5 + (1,))), "getitem pad dw"),
    "padding before pointwise": (lambda m, x: m.pw(F.pad(m.dw(x), (0, 1))), "dw pad pw"),
    "unbatched": (lambda m, x: (m.dw(x[0]), m.dw(x)), "getitem conv2d dw"),
}


@pytest.mark.parametrize(("function", "calls"), EXPRESSIONS.values(), ids=EXPRESSIONS)
def test_expression(function, calls, x):
    assert fused_calls(Net(function).to(x.device), x) == calls


def dense(**options):
    return nn.Conv2d(CHANNELS, CHANNELS, **{"kernel_size": 3, "bias": False, **options})


def ours(kind, *args, **options):
    return getattr(sepconv, kind)(CHANNELS, *args, **options)


SEQUENCES = {
    "frozen norm": (lambda: [depthwise(), norm(FrozenBatchNorm2d), nn.ReLU(True)], "dw"),
    "synchronised norm": (lambda: [depthwise(), norm(nn.SyncBatchNorm)], "dw"),
    "norm with activation": (lambda: [depthwise(), norm(BatchNormAct2d), pointwise()], "sep"),
    "norm without scale": (lambda: [depthwise(bias=False), norm(affine=False, eps=0.5)], "dw"),
    "norm without statistics": (
        lambda: [depthwise(), norm(track_running_stats=False)],
        "dw batch_norm",
    ),
    "two norms": (lambda: [pointwise(), norm(), norm()], "pw"),
    "TensorFlow's padding": (lambda: [Conv2dSame(8, 8, 3, 2, groups=8), norm()], "dw"),
    "standardised weight": (
        lambda: [StdConv2d(8, 8, 3, groups=8), nn.ReLU()],
        "reshape batch_norm reshape_as dw",
    ),
    "multiplier": (lambda: [nn.Conv2d(8, 16, 2, 1, "same", groups=8), nn.Conv2d(16, 8, 1)], "sep"),
    "one dimension": (
        lambda: [nn.Flatten(2), nn.Conv1d(8, 8, 3, groups=8), norm(nn.BatchNorm1d), nn.ReLU()],
        "flatten dw1d",
    ),
    "dense": (lambda: [dense(), norm(), depthwise()], "conv2d dw"),
    "dense with activation": (lambda: [dense(), norm(), nn.ReLU()], "conv2d dw"),
    "dense and uneven": (
        lambda: [dense(kernel_size=2, padding="same"), norm(), nn.ReLU()],
        "conv2d dw",
    ),
    "strided 1x1": (lambda: [depthwise(), pointwise(stride=2), norm()], "dw conv2d"),
    "grouped 1x1": (lambda: [depthwise(), pointwise(groups=2), norm()], "dw conv2d"),
    "our layers": (
        lambda: [ours("DepthwiseConv2d", 3), norm(), ours("PointwiseConv2d", 8), nn.ReLU()],
        "sep",
    ),
    "our block": (
        lambda: [
            ours("SeparableConv2d", 8, 3, padding=((0, 1), (1, 1)), mid_activation="relu"),
            norm(),
        ],
        "sep",
    ),
    "our activation": (
        lambda: [ours("DepthwiseConv2d", 3, activation="relu"), norm()],
        "dw batch_norm",
    ),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("layers", "calls"), SEQUENCES.values(), ids=SEQUENCES)
def test_sequence(layers, calls, x, monkeypatch):
    monkeypatch.setattr(choices, "MAX_COPIED_SHARE", 0)
    assert fused_calls(nn.Sequential(*layers()).to(x.device).eval(), x) == calls


def test_converted_model(x):
    model = Net(residual_block).to(x.device)
    assert fused_calls(sepconv.convert(model), x) == "sep"


def test_a_layers_own_variant_is_kept(x):
    model = nn.Sequential(ours("DepthwiseConv2d", 3, variant="torch"), norm(), pointwise())
    with sepconv.record() as calls:
        fuse(model.to(x.device).eval())(x)
    assert [call.variant for call in calls] == ["torch", "naive"]


def add_in_place(m, x):
    y = m.pw(x)
    y += x
    y.relu_()
    return y


def write_input_between(m, x):
    y = m.dw(x)
    x.mul_(2)
    return m.bn(y)


def write_through_view(m, x):
    y = m.dw(x)
    y[:, 0].zero_()
    return m.bn(y)


def write_under_view(m, x):
    y = m.dw(x)
    view = y.flatten()
    return y.relu_(), view


def add_to_input(m, x):
    x += m.pw(x)
    return x


def read_before_write(m, x):
    y = m.pw(x)
    return y.exp(), F.relu(y, inplace=True), y * 2


def write_weight(m, x):
    m.bn.running_mean.add_(1)
    return m.bn(m.dw(x))


def reshape_input_in_place(m, x):
    z = x.exp()
    y = m.pw(m.bn(m.dw(z)))
    return y, z.unsqueeze_(0)


def add_wider_in_place(m, x):
    return m.pw(x).add_(x.double())


WRITES = {
    add_in_place: "pw",
    write_input_between: "dw mul_ batch_norm",
    write_through_view: "dw getitem zero_ batch_norm",
    write_under_view: "dw flatten relu_",
    add_to_input: "pw iadd",
    read_before_write: "pw exp relu mul",
    write_weight: "add_ dw batch_norm",
    reshape_input_in_place: "exp conv2d batch_norm pw unsqueeze_",
    add_wider_in_place: "pw double add_",
}


@pytest.mark.parametrize("function", WRITES)
def test_in_place(function, x):
    assert fused_calls(Net(function).to(x.device), x) == WRITES[function]


def test_hooks_inside_a_chain_see_and_change_its_values(x):
    model, seen = Net(residual_block).to(x.device), {}
    model.dw.register_forward_hook(lambda module, inputs, output: seen.update(last=output))
    model.pw.register_forward_hook(lambda module, inputs, output: output.sin())
    fused = fuse(model)
    assert_matches(fused, model, x)
    fused(-x)
    torch.testing.assert_close(
        seen["last"], F.conv2d(-x, model.dw.weight, model.dw.bias, 1, 1, 1, 8)
    )


def convnext_block(m, x):
    y = m.fc2(F.gelu(m.fc1(m.dw(x).permute(0, 2, 3, 1))))
    return y.permute(0, 3, 1, 2) * per_channel(m.scale) + x


def convnext_like(x):
    model = Net(convnext_block, fc1=nn.Linear(CHANNELS, 16), fc2=nn.Linear(16, CHANNELS))
    return model.to(x), x.contiguous(memory_format=torch.channels_last)


def test_linear_layers_on_images_become_pointwise(x):
    calls = fused_calls(*convnext_like(x.half()), tolerance=2e-2)
    assert calls.replace(" permute", "") == "dw pw pw"


@pytest.fixture
def matmul():
    switches = torch.backends.cuda.matmul
    earlier = switches.fp32_precision
    yield switches
    switches.fp32_precision = earlier


def test_float32_linear_layers_follow_the_matmul_switch(x, matmul):
    model, x = convnext_like(x)
    fused = fuse(model)
    with written_graphs() as graphs:
        for precision in ("tf32", "ieee"):
            matmul.fp32_precision = precision
            assert_matches(fused, model, x, tolerance=2e-2 if precision == "tf32" else 1e-4)
    assert [graph.count("linear") for graph in graphs] == [0, 2]
    assert "mul" not in graphs[1]


def test_a_linear_layers_residual_has_its_channels_last(x):
    model = Net(lambda m, x: m.fc(x) * m.scale + x, fc=nn.Linear(CHANNELS, CHANNELS))
    assert fused_calls(model.to(x.half()), x.half(), tolerance=2e-2) == "permute permute pw permute"


def test_folding_is_wider_than_the_weights(x):
    model = Net(lambda m, x: m.pw(x) * (m.scale[0] * 1e-9) * 1e9).to(x.device).half()
    with torch.no_grad():
        expected = model.pw(x.half()) * model.scale[0]
    torch.testing.assert_close(fuse(model)(x.half()), expected, rtol=1e-2, atol=1e-2)


def test_weights_stored_in_eight_bits(x):
    stored = nn.Parameter(pointwise().weight.to(torch.float8_e4m3fn), requires_grad=False)
    model = Net(lambda m, x: m.bn(F.conv2d(x, m.stored.float())), stored=stored)
    assert fused_calls(model.to(x.device), x) == "pw"


def with_gate_and_view(m, x):
    y = m.bn(m.dw(x))
    y = m.pw(y * m.pw(y.mean((2, 3), keepdim=True)).sigmoid()) + y
    return y, y.view(len(y), -1), F.max_pool2d(y, 2)


def test_running_in_channels_last_does_not_show(x, monkeypatch):
    monkeypatch.setattr(choices, "MAX_COPIED_SHARE", 100)
    model = Net(with_gate_and_view).to(x.device)
    assert "contiguous" in fused_calls(model, x)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("channels", "size"), [(1, 4), (CHANNELS, 1)])
def test_a_tensor_that_fits_both_layouts_gets_its_own_back(channels, size, layout, x, monkeypatch):
    monkeypatch.setattr(choices, "MAX_COPIED_SHARE", 100)
    narrow = nn.AdaptiveAvgPool2d(size), nn.Conv2d(CHANNELS, channels, 1)
    model = nn.Sequential(depthwise(), *narrow, nn.ConvTranspose2d(channels, 4, 2))
    fused_calls(model.to(x.device).eval(), x.contiguous(memory_format=layout))


def test_a_graph_that_writes_keeps_its_layout(x, monkeypatch):
    monkeypatch.setattr(choices, "MAX_COPIED_SHARE", 100)
    assert fused_calls(Net(write_under_view).to(x.device), x) == WRITES[write_under_view]
