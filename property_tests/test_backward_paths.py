"""Every backward kernel, along each of its paths, against float64."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sepconv.backward.choice import KERNELS, backward_of, steps_of
from sepconv.describe import describe
from sepconv.tiling.gradients import ring
from sepconv.tiling.gradients.problem import Wanted
from sepconv.verify.cases import CaseTensors
from sepconv.verify.check import backend_of, limits_for
from sepconv.verify.gradients import check_gradients
from sepconv.verify.strategies import cases_for, ring_cases

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

NAMES = ("input", "depthwise_weight", "depthwise_bias")
WANTED = [Wanted(True, True, False), Wanted(True, False, False), Wanted(False, True, False)]
WANTED += [Wanted(True, True, True), Wanted(False, True, True), Wanted(True, False, True)]
EVERY_PATH = [
    pytest.param(kernel, path, id=f"{kernel.name}-{path or 'any'}")
    for kernel in KERNELS
    for path in (None, *kernel.paths)
]


def plain(case):
    options = case.options._replace(depthwise_activation=None)
    return replace(case, options=options, extras=frozenset({"depthwise_bias"}))


@pytest.mark.parametrize(("kernel", "path"), EVERY_PATH)
def test_every_kernel_and_path_is_run(kernel, path, device, guard, own_draws):
    """Hypothesis fails this test if it can draw no case that takes the path."""
    variant, limits = kernel.name.partition("_")[0], backend_of(device).limits
    if (variant == "tensorcore" and not limits.has_tensor_cores) or (
        kernel == ring.KERNEL and not limits.has_warpgroups
    ):
        pytest.skip("this GPU lacks the instructions")

    def takes_path(plan):
        return plan.kernel == kernel and (path is None or path in plan.paths)

    def reaches(drawn):
        case, wanted = drawn
        problem = describe(CaseTensors(case, torch.device("cpu")).operands, case.options, False)
        backward = backward_of(problem, problem.output, wanted)
        return any(
            takes_path(it.plan) for it in steps_of(variant, backward, limits_for(case, limits))
        )

    cases = cases_for(variant, "depthwise", limits).map(plain)
    drawn = st.tuples(cases, st.sampled_from(WANTED))
    if kernel == ring.KERNEL:  # which needs a call that fills the device
        cases = ring_cases(cases).map(lambda it: replace(it, small_device=True))
        drawn = st.tuples(cases, st.sampled_from([it for it in WANTED if it.input and it.weight]))

    @own_draws
    @settings(max_examples=settings().max_examples // 6)
    @given(drawn.filter(reaches))
    def check(drawn):
        case, wanted = drawn
        names = [name for name, is_wanted in zip(NAMES, wanted, strict=True) if is_wanted]
        calls = check_gradients(case, variant, device, guard, names)
        assert any(takes_path(call.plan) for call in calls)
        assert all(call.plan.paths <= set(call.plan.kernel.paths) for call in calls)

    check()
