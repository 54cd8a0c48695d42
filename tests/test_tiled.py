"""What the drawn cases do not show of tiled_depthwise: its candidates and its vectors."""

import itertools
from dataclasses import replace

import pytest
import torch

from sepconv.bench.workloads import CONFIGS, Workload, load_workloads
from sepconv.describe import describe
from sepconv.plan import DeviceLimits
from sepconv.problem import View
from sepconv.request import Options
from sepconv.runtime.source import instantiation
from sepconv.variants import tiled
from sepconv.verify.cases import Case, CaseTensors
from sepconv.verify.check import backend_of, check_case
from sepconv.verify.oracle import Arithmetic, assert_matches, expect
from sepconv.verify.storage import Placement

SMALL_DEVICE = DeviceLimits(75, 40, 65536, 65536)


def test_an_odd_image_stride_gives_one_build_for_every_batch():
    dense = Workload("", "", Case("depthwise", (2, 8, 5, 5))).problem("float16/nhwc")
    views = (View((batch, 8, 5, 5), (201, 1, 40, 8)) for batch in (1, 2))
    one, two = (tiled.plan(replace(dense, input=view), SMALL_DEVICE) for view in views)
    assert instantiation(one) == instantiation(two)


def test_candidates_are_few_and_their_names_mean_one_build_at_any_batch():
    layers = [it for it in load_workloads() if it.case.operator == "depthwise"]
    for workload, config in itertools.product(layers, CONFIGS):
        one, many = (
            [
                (plan.tile, instantiation(plan))
                for plan in tiled.candidates(workload.with_batch(n).problem(config), SMALL_DEVICE)
            ]
            for n in (1, 64)
        )
        assert one == many and 1 < len(one) == len(dict(one)) <= 12


@pytest.mark.parametrize("channels_last", [False, True])
def test_every_candidate_is_right(channels_last, device):
    case = Case(
        "depthwise",
        (2, 24, 23, 37),
        (3, 2),
        options=Options((1, 2), (2, 1), (2, 3), "relu"),
        extras=frozenset({"depthwise_bias"}),
        dtype=torch.bfloat16,
        placements={"input": Placement(channels_last)},
        data="integers",
    )
    operands, backend = CaseTensors(case, device).refill(), backend_of(device)
    problem = describe(operands, case.options, tf32=False)
    expected = expect(operands, case.options, Arithmetic(tf32=False, exact=True))
    for plan in tiled.candidates(problem, backend.limits):
        output = operands.input.new_empty_strided(problem.output.shape, problem.output.strides)
        backend.load(plan)(operands, output.fill_(torch.nan))
        assert_matches(output, expected)


@pytest.mark.parametrize(("channels", "vector"), [(3, 1), (58, 2), (249, 1), (510, 2), (136, 8)])
def test_awkward_channel_counts_take_the_widest_aligned_load(channels, vector, device, guard):
    case = Case(
        "depthwise",
        (2, channels, 9, 10),
        options=Options(padding=(1, 1)),
        dtype=torch.float16,
        placements={"input": Placement(channels_last=True)},
    )
    (call,) = check_case(case, "tiled", device, guard)
    assert call.plan.constants["kLoadVector"] == vector
