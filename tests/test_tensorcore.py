"""What the drawn cases do not show of the tensorcore variant."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import sepconv
from sepconv.bench.workloads import Workload
from sepconv.plan import DeviceLimits
from sepconv.request import Options
from sepconv.variants import plans_of
from sepconv.verify.cases import Case
from sepconv.verify.check import check_case, planning_for
from sepconv.verify.storage import Placement


@pytest.fixture(autouse=True)
def _tensor_cores(device):
    if device.type == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs sm_80")


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("special", [math.nan, -math.inf])
def test_a_special_value_reaches_just_its_windows(device, layout, special):
    """It shares a matrix row with other columns, and a warp with other images."""
    input = torch.ones(3, 4, 14, 14, dtype=torch.bfloat16)
    input[1, 2, 13, 13] = input[0, 0, 5, 8] = special
    weight = torch.ones(4, 1, 5, 5, dtype=torch.bfloat16)
    expected = F.conv2d(input.double(), weight.double(), padding=2, groups=4).relu()
    actual = sepconv.depthwise_conv2d(
        input.to(device, memory_format=layout),
        weight.to(device),
        padding=2,
        activation="relu",
        variant="tensorcore",
    )
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.sampled
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("size", "filter_size"),
    [((14, 14), (27, 27)), ((56, 24), (51, 5)), ((9, 40), (5, 51)), ((1, 249), (1, 31))],
    ids=str,
)
def test_the_largest_filters_are_exact_on_small_integers(size, filter_size, channels_last, device):
    case = Case(
        "depthwise",
        (5, 3, *size),
        filter_size,
        options=Options(padding="same"),
        dtype=torch.float16,
        placements={"input": Placement(channels_last)},
        data="integers",
    )
    for small_device in (False, True):
        check_case(replace(case, small_device=small_device), "tensorcore", device)


def test_a_narrow_plane_leaves_out_the_columns_of_padding(randn):
    def chunks(width):
        tensors = randn(1, 1, 1, width).half(), randn(1, 1, 1, 27).half()
        with sepconv.record() as calls:
            sepconv.depthwise_conv2d(*tensors, padding="same", variant="tensorcore")
        return calls[0].plan.constants["kChunks"]

    assert [chunks(width) for width in (7, 14, 56)] == [1, 3, 5]


def test_each_limit_is_named(randn, device):
    input, weight = randn(1, 1, 8, 8), randn(1, 1, 5, 5)
    with pytest.raises(sepconv.UnsupportedError, match=r"float16, bfloat16, not torch\.float32"):
        sepconv.depthwise_conv2d(input, weight, variant="tensorcore")
    with pytest.raises(sepconv.UnsupportedError, match="multiplier is limited to 64, but is 65"):
        sepconv.depthwise_conv2d(input.half(), randn(65, 1, 5, 5).half(), variant="tensorcore")
    with (
        planning_for(device, DeviceLimits(architecture=75)),
        pytest.raises(sepconv.UnsupportedError, match="needs sm_80 or later, not sm_75"),
    ):
        sepconv.depthwise_conv2d(input.half(), weight.half(), variant="tensorcore")


def auto_plan(width, filter_size):
    case = Case("depthwise", (32, 128, 128, width), filter_size, options=Options(padding="same"))
    (plan,) = plans_of("auto", Workload("", "", case).problem("bfloat16/nchw"), DeviceLimits())
    return plan


@pytest.mark.parametrize("width", [56, 130, 250, 256])
def test_a_low_filter_gets_boxes_of_whole_rows(width):
    plan = auto_plan(width, (3, 7))
    assert plan.kernel.name == "tensorcore_depthwise" and "column_tiles" not in plan.paths


@pytest.mark.parametrize(
    ("filter_size", "variant"),
    [((3, 7), "register"), ((5, 5), "tensorcore"), ((1, 21), "tensorcore")],
    ids=str,
)
def test_rows_that_must_be_cut_need_more_taps(filter_size, variant):
    assert auto_plan(257, filter_size).kernel.name.startswith(variant)
