"""The checks fail on the faults they are meant to find."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from sepconv.request import Operands, Options
from sepconv.verify.cases import CaseTensors
from sepconv.verify.oracle import Arithmetic, assert_matches, expect, expect_in_parts
from sepconv.verify.storage import GuardedOutputs
from sepconv.verify.strategies import cases


@pytest.fixture
def operands():
    return Operands(torch.randn(2, 4, 9, 9), torch.randn(4, 1, 3, 3))


def depthwise(input, weight):
    return F.conv2d(input, weight, groups=4)


def test_a_right_result_passes_near_its_bound(operands):
    halves = Operands(operands.input.half(), operands.depthwise_weight.half())
    output = depthwise(halves.input.float(), halves.depthwise_weight.float()).half()
    assert 0.5 < assert_matches(output, expect(halves, Options(), Arithmetic())) <= 1


def with_corner(output, value):
    output[1, 3, -1, -1] += value
    return output


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x, w: with_corner(depthwise(x, w), 1e-4),
        lambda x, w: with_corner(depthwise(x, w), torch.nan),
        lambda x, w: with_corner(depthwise(x, w), torch.inf),
        lambda x, w: depthwise(x.half().float(), w),
        lambda x, w: depthwise(x, w.flip(3)),
        lambda x, w: depthwise(x, w)[:1],
    ],
)
def test_a_wrong_result_fails(operands, wrong):
    with pytest.raises(AssertionError):
        assert_matches(wrong(*operands[:2]), expect(operands, Options(), Arithmetic()))


@pytest.mark.parametrize("special", [torch.nan, torch.inf])
def test_a_swallowed_nan_or_inf_fails(operands, special):
    operands.input[0, 0, 0, 0] = special
    expected = expect(operands, Options(), Arithmetic())
    assert_matches(depthwise(*operands[:2]), expected)
    with pytest.raises(AssertionError, match="1 of 392"):
        assert_matches(depthwise(*operands[:2]).nan_to_num(), expected)


def test_a_write_beside_an_output_is_seen():
    with GuardedOutputs(guard=8) as outputs:
        output = torch.ones(1).new_empty_strided((4,), (1,))
    outputs.assert_guards_intact(1)
    output.as_strided((5,), (1,)).zero_()
    with pytest.raises(AssertionError, match="beside an output"):
        outputs.assert_guards_intact(1)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("operator", ["depthwise", "pointwise", "separable"])
def test_parts_add_up_to_the_whole(operator):
    @settings(max_examples=12)
    @given(cases(operator, data_kinds=["integers"]), st.integers(2, 9))
    def check(case, parts):
        operands, arithmetic = (
            CaseTensors(case, torch.device("cpu")).refill(),
            Arithmetic(exact=True),
        )
        whole = expect(operands, case.options, arithmetic).values
        joined = torch.full_like(whole, torch.nan)
        elements = 1 + whole.numel() // parts
        for images, rows, part in expect_in_parts(operands, case.options, arithmetic, elements):
            joined[images, :, rows] = part.values
        assert torch.equal(joined, whole)

    check()
