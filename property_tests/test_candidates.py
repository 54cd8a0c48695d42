"""A tuning table may send any call to any candidate, so each must be as right as the rule."""

from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sepconv.tuning.lookup import offered_plans
from sepconv.variants import VARIANTS, Choice
from sepconv.variants.variant import Variant
from sepconv.verify.check import check_case
from sepconv.verify.strategies import cases

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("name", "operator"),
    [
        (name, operator)
        for name, variant in VARIANTS.items()
        if variant.candidates is not Variant.candidates
        for operator in variant.kernels
    ],
)
def test_a_drawn_candidate_matches_conv2d(name, operator, device, guard):
    @given(cases(operator, VARIANTS[name].dtypes), st.integers(1, 100))
    def check(case, pick):
        def choose(requested, problem, limits):
            plans = list(offered_plans(VARIANTS[name], problem, limits).values())
            if not plans:
                return Choice("torch", None, "refused")
            return Choice(name, plans[-pick % len(plans)], "drawn")

        with patch("sepconv.dispatch.choose", choose):
            (call,) = check_case(case, "auto", device, guard)
        assert call.reason in ("drawn", "refused")

    check()
