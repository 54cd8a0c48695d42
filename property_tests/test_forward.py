"""Every variant against a float64 convolution, on drawn cases."""

import pytest
from hypothesis import given, settings

from sepconv.tiling import ring
from sepconv.tiling.products.launch import HOPPER_PATHS, TENSOR_CORE_PATHS
from sepconv.variants import NAMES, VARIANTS
from sepconv.verify.check import backend_of, check_case
from sepconv.verify.strategies import cases_for, cases_reaching

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

# The variant table of docs/kernels.md: what each setting launches for each operator
LAUNCHES = {
    "fused": {"depthwise": ["register"], "pointwise": ["fused"], "separable": ["fused"]},
    "tensorcore": {"pointwise": ["fused"], "separable": ["tensorcore", "fused"]},
}

EVERY_PATH = [
    pytest.param(variant.name, operator, kernel, path, id=f"{kernel.name}-{path or 'any'}")
    for variant in VARIANTS.values()
    for operator, kernels in variant.kernels.items()
    for kernel in kernels
    for path in (None, *kernel.paths)
]


@pytest.mark.parametrize("operator", ["depthwise", "pointwise", "separable"])
@pytest.mark.parametrize("variant", [name for name in NAMES if name != "torch"])
def test_variant_matches_conv2d(variant, operator, device, guard, own_draws):
    stages = 2 if operator == "separable" else 1
    expected = LAUNCHES.get(variant, {}).get(operator, [variant] * stages)

    @own_draws
    @given(cases_for(variant, operator, backend_of(device).limits))
    def check(case):
        calls = check_case(case, variant, device, guard)
        if variant != "auto":
            assert [call.variant for call in calls] == expected
            assert all(call.kernel.startswith(call.variant) for call in calls)

    check()


@pytest.mark.parametrize(("variant", "operator", "kernel", "path"), EVERY_PATH)
def test_every_kernel_and_path_is_run(variant, operator, kernel, path, device, guard, own_draws):
    """Hypothesis fails this test if it can draw no case that takes the path."""
    limits = backend_of(device).limits
    needs_hopper = path in HOPPER_PATHS or kernel == ring.KERNEL
    if (needs_hopper and not limits.has_warpgroups) or (
        path in TENSOR_CORE_PATHS and not limits.has_tensor_cores
    ):
        pytest.skip("this GPU lacks the instructions")

    @own_draws
    @settings(max_examples=settings().max_examples // 5)
    @given(cases_reaching(variant, operator, kernel, path, limits))
    def check(case):
        (call,) = check_case(case, variant, device, guard)
        assert call.kernel == kernel.name
        assert path is None or path in call.plan.paths
        assert call.plan.paths <= set(kernel.paths)

    check()
