"""Small models for the tests of fuse(), and a view of the graphs that it writes."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import nn

import sepconv
from sepconv.fusion import fuse, rewrite

CHANNELS = 8
SHORT_NAMES = {
    "depthwise_conv1d": "dw1d",
    "depthwise_conv2d": "dw",
    "pointwise_conv2d": "pw",
    "separable_conv2d": "sep",
}


def depthwise(**options):
    return nn.Conv2d(CHANNELS, CHANNELS, 3, groups=CHANNELS, **{"padding": 1, **options})


def pointwise(**options):
    return nn.Conv2d(CHANNELS, CHANNELS, 1, **options)


def norm(kind=nn.BatchNorm2d, **options):
    layer = kind(CHANNELS, **options)
    for tensor in layer.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    return layer


class Net(nn.Module):
    """`function(net, input)` is its forward. Keywords add or replace its parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        self.dw, self.pw, self.bn, self.bn2 = depthwise(), pointwise(), norm(), norm()
        self.scale = nn.Parameter(torch.randn(CHANNELS))
        for name, part in parts.items():
            setattr(self, name, part)
        self.eval()

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def residual_block(net, x):
    return x + net.bn2(net.pw(net.bn(net.dw(x)).relu()))


@contextmanager
def written_graphs():
    """Collects the names of the calls in each rewritten graph."""
    graphs, write = [], rewrite._write

    def spy(*args, **kwargs):
        writer = write(*args, **kwargs)
        calls = [node.target for node in writer.main.nodes if node.op.startswith("call")]
        names = [getattr(target, "__name__", target) for target in calls]
        graphs.append([SHORT_NAMES.get(name, name) for name in names])
        return writer

    with patch.object(rewrite, "_write", spy):
        yield graphs


def assert_matches(run, model, *inputs, tolerance=1e-4):
    """The same values, layouts and writes to the inputs, with some of our kernels."""
    mine, theirs = ([it.clone() for it in inputs] for _ in range(2))
    with sepconv.record() as calls:
        output = run(*mine)
    with torch.no_grad():
        expected = model(*theirs)
    torch.testing.assert_close(
        (output, mine), (expected, theirs), rtol=tolerance, atol=tolerance, check_stride=True
    )
    assert any(call.kernel for call in calls)


def fused_calls(model, *inputs, **options):
    """Checks the fused model, and returns the calls that it makes."""
    with written_graphs() as graphs:
        assert_matches(fuse(model), model, *inputs, **options)
    return " ".join(name for graph in graphs for name in graph)
