"""Calls in and around the domain of the ring kernels, which the other tests seldom draw."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sepconv.verify.check import check_case
from sepconv.verify.gradients import check_gradients
from sepconv.verify.strategies import cases, grad_placements, ring_cases, wanted_gradients

DRAWN = ring_cases(cases("depthwise"))


@pytest.mark.parametrize("variant", ["register", "auto"])
def test_outputs_match_float64(variant, device, guard, own_draws):
    @own_draws
    @settings(max_examples=settings().max_examples // 2)
    @given(DRAWN)
    def check(case):
        (call,) = check_case(case, variant, device, guard)
        assert call.kernel

    check()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gradients_match_float64(dtype, device, guard, own_draws):
    @own_draws
    @settings(max_examples=settings().max_examples // 3)
    @given(DRAWN, grad_placements(), st.data())
    def check(case, grad_placement, data):
        case = replace(case, dtype=dtype, small_device=True)  # which a small call fills
        wanted = data.draw(wanted_gradients(case), label="wanted")
        calls = check_gradients(case, "register", device, guard, wanted, grad_placement)
        assert calls and all(call.kernel for call in calls)

    check()
