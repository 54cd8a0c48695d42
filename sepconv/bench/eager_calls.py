"""pytest-benchmark cases: wall-clock time per call, Python included, as a user's loop feels it."""

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import product
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import sepconv
from sepconv.bench.host_times import CALLS_PER_ROUND
from sepconv.bench.wall_clock import synchronize

CHANNELS = 64
SHAPES = {"1x64x14x14": (1, CHANNELS, 14, 14), "32x64x112x112": (32, CHANNELS, 112, 112)}
OPERATORS = ("depthwise", "pointwise", "separable")
INTERFACES = ("function", "module", "module with grad", "compiled module")
IMPLEMENTATIONS = ("sepconv", "torch")
ROUNDS = 9

_DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")  # the latter for tests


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


def _call(
    operator: str, interface: str, implementation: str, input: Tensor
) -> Callable[[], Tensor]:
    if interface == "function":
        return _function(operator, implementation, input)
    module = _module(operator, implementation).to(input.device)
    return partial(torch.compile(module) if interface == "compiled module" else module, input)


@lru_cache(maxsize=1)
def _warm_calls(shape: str, operator: str, interface: str) -> dict[str, Callable[[], Tensor]]:
    """Both sides of a row, which all of its rounds share."""
    torch.backends.cudnn.benchmark = True
    torch.compiler.reset()
    input = torch.randn(SHAPES[shape], device=_DEVICE)
    calls = {it: _call(operator, interface, it, input) for it in IMPLEMENTATIONS}
    for call in calls.values():
        assert call().shape == input.shape
        _repeat(call, CALLS_PER_ROUND)
    return calls


def _repeat(call: Callable[[], Tensor], count: int) -> None:
    for _ in range(count):
        call()
    synchronize()


# A case is one round, and the two sides take turns, so that a change of load meets them both.
@pytest.mark.parametrize(
    ("shape", "operator", "interface", "turn", "implementation"),
    list(product(SHAPES, OPERATORS, INTERFACES, range(ROUNDS), IMPLEMENTATIONS)),
)
def test_call(
    benchmark: Any, shape: str, operator: str, interface: str, turn: int, implementation: str
) -> None:
    with torch.set_grad_enabled(interface == "module with grad"):
        call = _warm_calls(shape, operator, interface)[implementation]
        _repeat(call, CALLS_PER_ROUND // 5)  # pytest's own work has cooled the processor's caches
        benchmark.pedantic(_repeat, (call, CALLS_PER_ROUND), rounds=1)
