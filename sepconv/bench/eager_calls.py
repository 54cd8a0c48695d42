"""pytest-benchmark cases: wall-clock time per call, Python included, as a user's loop feels it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sepconv
from sepconv.bench.host_times import CALLS_PER_ROUND

CHANNELS = 64
SHAPES = {"1x64x14x14": (1, CHANNELS, 14, 14), "32x64x112x112": (32, CHANNELS, 112, 112)}


def _module(operator: str, implementation: str) -> nn.Module:
    if implementation == "sepconv":
        block = sepconv.SeparableConv2d(CHANNELS, CHANNELS, 3, padding=1, variant="auto")
        return block if operator == "separable" else block.get_submodule(operator)
    stages = {
        "depthwise": nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, groups=CHANNELS, bias=False),
        "pointwise": nn.Conv2d(CHANNELS, CHANNELS, 1, bias=False),
    }
    return nn.Sequential(*stages.values()) if operator == "separable" else stages[operator]


def _function(operator: str, implementation: str, input: Tensor) -> Callable[[], Tensor]:
    """The call as a user writes it: any layer of ours around it would be timed as well."""
    depthwise = input.new_empty(CHANNELS, 1, 3, 3).normal_()
    pointwise = input.new_empty(CHANNELS, CHANNELS, 1, 1).normal_()
    ours = {
        "depthwise": lambda: sepconv.depthwise_conv2d(input, depthwise, padding=1, variant="auto"),
        "pointwise": lambda: sepconv.pointwise_conv2d(input, pointwise, variant="auto"),
        "separable": lambda: sepconv.separable_conv2d(
            input, depthwise, pointwise, padding=1, variant="auto"
        ),
    }
    theirs = {
        "depthwise": lambda: F.conv2d(input, depthwise, padding=1, groups=CHANNELS),
        "pointwise": lambda: F.conv2d(input, pointwise),
        "separable": lambda: F.conv2d(
            F.conv2d(input, depthwise, padding=1, groups=CHANNELS), pointwise
        ),
    }
    return (ours if implementation == "sepconv" else theirs)[operator]


@pytest.mark.parametrize("implementation", ["sepconv", "torch"])
@pytest.mark.parametrize("interface", ["function", "module", "module with grad", "compiled module"])
@pytest.mark.parametrize("operator", ["depthwise", "pointwise", "separable"])
@pytest.mark.parametrize("shape", SHAPES)
def test_call(
    benchmark: Any, shape: str, operator: str, interface: str, implementation: str
) -> None:
    torch.backends.cudnn.benchmark = True
    torch.compiler.reset()
    input = torch.randn(SHAPES[shape], device="cuda")
    module = _module(operator, implementation).cuda()
    call: Callable[[], Tensor] = partial(module, input)
    if interface == "function":
        call = _function(operator, implementation, input)
    elif interface == "compiled module":
        call = partial(torch.compile(module), input)

    def call_often() -> None:
        for _ in range(CALLS_PER_ROUND):
            call()
        torch.cuda.synchronize()

    with torch.set_grad_enabled(interface == "module with grad"):
        assert call().shape == input.shape
        benchmark.pedantic(call_often, rounds=15, warmup_rounds=2)
