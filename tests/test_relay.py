"""Every shape of the product for wide layers, whichever of them the estimates would choose."""

import re
from dataclasses import replace

import pytest
import torch

from sepconv.bench.workloads import CONFIGS, select_workloads
from sepconv.plan import DeviceLimits
from sepconv.request import Options
from sepconv.tiling.products import choice
from sepconv.variants import VARIANTS, fused, plans_of
from sepconv.verify.cases import Case
from sepconv.verify.check import backend_of, check_case
from sepconv.verify.storage import Placement

OPTIONS = Options(padding=(1, 1), depthwise_activation="relu6", pointwise_activation="relu")
EXTRAS = frozenset({"depthwise_bias", "pointwise_bias", "residual"})
# So few that each block takes several tiles, and goes round its buffers more than once
MULTIPROCESSORS = 2


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("operator", "config", "shape", "out_channels", "view", "tile"),
    [
        (
            "pointwise",
            "bfloat16/nhwc",
            (3, 392, 9, 11),
            256,
            "dense",
            "2x1 .*x256.*copying, paired",
        ),
        ("pointwise", "float16/nhwc", (3, 136, 13, 15), 168, "dense", "3x1 .*copying, paired"),
        ("pointwise", "float32/nhwc", (3, 264, 9, 11), 250, "dense", "2x1 .*x256.*1 copying$"),
        ("pointwise", "float32/nhwc", (2, 100, 13, 17), 192, "crop", "paired"),
        ("pointwise", "bfloat16/nchw", (3, 392, 9, 11), 250, "dense", "x256.*2 copying"),
        ("pointwise", "float16/nchw", (5, 136, 7, 9), 136, "dense", "x160.*2 copying"),
        ("pointwise", "bfloat16/nchw", (3, 136, 10, 10), 136, "dense", "x96.*1 copying"),
        ("pointwise", "float32/nchw", (3, 200, 9, 11), 192, "dense", "x192.*1 copying"),
        ("separable", "bfloat16/nhwc", (3, 200, 14, 14), 256, "dense", "2 copying"),
        ("separable", "float32/nhwc", (3, 100, 14, 14), 136, "crop", "2 copying"),
    ],
)
def test_relay_matches_conv2d(
    operator, config, shape, out_channels, view, tile, device, guard, monkeypatch
):
    if not backend_of(device).limits.has_warpgroups:
        pytest.skip("needs a Hopper GPU")

    def plan(problem, limits):
        kernel = fused.SEPARABLE if problem.depthwise else fused.POINTWISE
        limits = replace(limits, multiprocessors=MULTIPROCESSORS)
        plans = choice.plans(kernel, problem, limits, "warpgroups")
        return next(it for it in plans if re.search(tile, it.tile))

    monkeypatch.setitem(VARIANTS, "fused", replace(fused.VARIANT, plan=plan))
    dtype, layout = CONFIGS[config]
    channels_last = layout == torch.channels_last
    placements = {"input": Placement(channels_last, view), "residual": Placement(channels_last)}
    case = Case(operator, shape, out_channels=out_channels, options=OPTIONS, extras=EXTRAS)
    case = replace(case, dtype=dtype, tf32=True, placements=placements)
    (call,) = check_case(case, "fused", device, guard)
    assert "relay" in call.plan.paths and call.plan.is_paired == ("paired" in tile)


@pytest.mark.parametrize("config", CONFIGS)
def test_auto_relays_a_wide_product_on_hopper_alone(config):
    problem = select_workloads(["xception_19"])[-1].problem(config)
    assert "relay" in plans_of("auto", problem, DeviceLimits())[-1].paths
    assert not any("relay" in it.paths for it in plans_of("auto", problem, DeviceLimits(80)))
