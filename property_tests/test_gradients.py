"""All gradients of every operator and variant against float64, on drawn cases."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sepconv.variants import NAMES
from sepconv.verify.check import backend_of
from sepconv.verify.gradients import check_gradients
from sepconv.verify.strategies import cases_for, grad_placements, wanted_gradients

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

# An example builds up to six kernels. The backward ones are depthwise, so that gets the most.
SHARE_OF_EXAMPLES = {"depthwise": 1 / 4, "pointwise": 1 / 8, "separable": 1 / 8}


@pytest.mark.sampled
@pytest.mark.parametrize("operator", SHARE_OF_EXAMPLES)
@pytest.mark.parametrize("variant", [name for name in NAMES if name != "torch"])
def test_gradients_match_float64(variant, operator, device, guard, own_draws):
    @own_draws
    @settings(max_examples=int(settings().max_examples * SHARE_OF_EXAMPLES[operator]))
    @given(cases_for(variant, operator, backend_of(device).limits), grad_placements(), st.data())
    def check(case, grad_placement, data):
        wanted = data.draw(wanted_gradients(case), label="wanted")
        calls = check_gradients(case, variant, device, guard, wanted, grad_placement)
        if variant != "auto":
            assert all(call.kernel for call in calls)
            assert calls or operator != "depthwise"
        if variant == "naive":
            assert all(call.variant == "naive" for call in calls)

    check()
