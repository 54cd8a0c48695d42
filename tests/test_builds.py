"""Plans fit every supported GPU, and changing the batch or the image causes no storm of builds."""

import itertools
import random
from dataclasses import replace

import pytest
import torch

import sepconv
from sepconv.backward.choice import backward_of, builds_of, steps_of
from sepconv.bench.workloads import CONFIGS, Workload, load_workloads, select_workloads
from sepconv.plan import DeviceLimits
from sepconv.request import Options
from sepconv.runtime.source import instantiation
from sepconv.tiling.gradients.problem import Wanted
from sepconv.variants import VARIANTS, plans_for_any_batch, plans_of
from sepconv.verify.cases import Case
from sepconv.verify.check import check_case, planning_for
from sepconv.verify.storage import Placement

DEVICES = {
    "sm_90": DeviceLimits(),
    "sm_86": DeviceLimits(86, 82, 99 * 1024, 100 * 1024),
    "sm_75": DeviceLimits(75, 40, 64 * 1024, 64 * 1024),
}
FOUR_CONFIGS = [config for config in CONFIGS if not config.startswith("float16")]
MODEL_LAYERS = [it for it in load_workloads() if it.group != "kernelbench"]
RING_LAYERS = [("efficientnet_28_k5", "bfloat16/nhwc"), ("convnext_14", "float32/nhwc")]
MAX_BUILDS = 12
MAX_16_BIT_NCHW_WAITS = 20  # both routes of a separable layer have builds for four alignments


def image_sizes():
    """200 sizes from 1x1 to 4K, with every small square, since those have tiles of their own."""
    draw = random.Random(0)
    sizes = {(side, side) for side in range(1, 65)} | {(2160, 3840), (2159, 3839), (1, 4096)}
    while len(sizes) < 200:
        sizes.add(tuple(draw.randint(1, draw.choice([16, 300, 4096])) for _ in range(2)))
    return sizes


@pytest.mark.sampled
@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_every_workload_fits_every_device_and_one_build_serves_any_batch(variant):
    for workload, config, device in itertools.product(MODEL_LAYERS, CONFIGS, DEVICES.values()):
        problem = workload.problem(config, device.has_tensor_cores)
        if problem.operator in variant.kernels and not variant.refusal(problem, device):
            plans = [variant.plan(problem.with_batch(n), device) for n in (1, 7, 64)]
            assert not any(plan.exceeded_limit(device) for plan in plans), (workload.name, config)
            assert len({instantiation(plan) for plan in plans}) == 1, (workload.name, config)


@pytest.mark.sampled
@pytest.mark.parametrize("config", FOUR_CONFIGS)
def test_autos_first_call_builds_for_every_batch(config):
    device = DeviceLimits()
    for workload in MODEL_LAYERS:
        problems = [workload.with_batch(n).problem(config) for n in (1, 2, 3, 6, 12, 50, 200, 999)]
        needed = {instantiation(it) for p in problems for it in plans_of("auto", p, device)}
        for first in (problems[0], problems[-1]):
            built = set(map(instantiation, plans_for_any_batch(first, device)))
            assert needed <= built, workload.name


@pytest.mark.parametrize("variant", ["auto", "register"])
@pytest.mark.parametrize(("name", "config"), RING_LAYERS)
def test_the_first_backward_pass_builds_for_every_batch(name, config, variant):
    (workload,), device = select_workloads([name]), DeviceLimits()
    problems = [workload.with_batch(n).problem(config) for n in (1, 2, 6, 50, 999)]
    passes = [backward_of(it, it.output, Wanted(True, True, True)) for it in problems]
    plans = [step.plan for it in passes for step in steps_of(variant, it, device)]
    names = {plan.kernel.name for plan in plans}
    assert {"register_gradient_ring", "register_gradient_direct"} <= names
    for first in passes:
        built = builds_of(variant, first, steps_of(variant, first, device), device)
        assert set(map(instantiation, plans)) <= set(map(instantiation, built))


@pytest.mark.gpu
def test_a_new_batch_size_never_compiles(monkeypatch):
    weight = torch.ones(46, 1, 7, 7, dtype=torch.float16, device="cuda")
    with sepconv.record() as calls:
        for batch in (1, 2, 64, 5):
            sepconv.depthwise_conv2d(weight.new_ones(batch, 46, 14, 14), weight, padding=3)
            monkeypatch.setattr("sepconv.runtime.nvrtc.cubin", None)
    assert len({call.kernel for call in calls}) > 1


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("filter_size", "options"),
    [
        ((3, 3), Options(padding=(1, 1))),
        ((3, 3), Options()),
        ((3, 3), Options((2, 2), (1, 1))),
        ((5, 5), Options(padding=(2, 2))),
        ((5, 5), Options((2, 2), (2, 2))),
        ((7, 7), Options(padding=(3, 3))),
        ((4, 4), Options(padding="same")),
        ((3, 3), Options(padding=(6, 6), dilation=(6, 6))),
        ((1, 21), Options(padding=(0, 10))),
        ((31, 31), Options(padding=(15, 15))),
    ],
    ids=lambda it: str(it[:3]),
)
@pytest.mark.parametrize("config", FOUR_CONFIGS)
def test_200_image_sizes_need_few_builds(filter_size, options, config):
    device = DeviceLimits()
    builds = {name: set() for name in ("auto", "tiled", "register", "tensorcore")}
    for size in image_sizes():
        if options.padding == (0, 0) and min(size) < max(filter_size):
            continue
        case = Case("depthwise", (2, 64, *size), filter_size, options=options)
        problem = Workload("", "", case).problem(config)
        builds["auto"] |= set(map(instantiation, plans_for_any_batch(problem, device)))
        for name in builds.keys() & VARIANTS.keys():
            if not VARIANTS[name].refusal(problem, device):
                builds[name] |= set(map(instantiation, plans_of(name, problem, device)))
    counts = {name: len(sources) for name, sources in builds.items()}
    assert counts["auto"] > 1 and max(counts.values()) <= MAX_BUILDS, counts


@pytest.mark.sampled
@pytest.mark.parametrize(
    "workload",
    select_workloads(["separable", "pointwise"])[::3],
    ids=lambda it: it.name,
)
@pytest.mark.parametrize("config", FOUR_CONFIGS)
def test_few_of_200_large_images_wait_for_a_product_kernel(workload, config):
    draw, builds, waits = random.Random(0), set(), 0
    for _ in range(200):
        shape = (2, workload.case.input_shape[1], draw.randint(64, 400), draw.randint(64, 400))
        problem = replace(workload, case=replace(workload.case, input_shape=shape)).problem(config)
        needed = set(map(instantiation, plans_for_any_batch(problem, DeviceLimits())))
        waits += not needed <= builds
        builds |= needed
    assert 1 <= waits <= (MAX_16_BIT_NCHW_WAITS if config == "bfloat16/nchw" else MAX_BUILDS)


@pytest.mark.parametrize(
    ("shape", "config"), [((1, 4096, 56, 56), "float32/nchw"), ((1, 58, 1, 1), "bfloat16/nchw")]
)
def test_an_unusual_layers_first_call_builds_for_every_batch(shape, config):
    case = Case("pointwise", shape, (1, 1), out_channels=96, extras={"pointwise_bias"})
    problem, device = Workload("", "", case).problem(config), DeviceLimits()
    built = set(map(instantiation, plans_for_any_batch(problem, device)))
    plans = [it for n in (2, 8, 32, 64) for it in plans_of("auto", problem.with_batch(n), device)]
    assert plans and set(map(instantiation, plans)) <= built


@pytest.mark.sampled
@pytest.mark.parametrize("config", ["float32/nchw", "bfloat16/nchw", "bfloat16/nhwc"])
@pytest.mark.parametrize("name", ["sm_75", "sm_86"])
@pytest.mark.parametrize(
    "workload", select_workloads(["convnext_56", "replknet_k27", "van_*"]), ids=lambda it: it.name
)
def test_autos_plans_run_within_a_smaller_devices_shared_memory(workload, name, config):
    dtype, layout = CONFIGS[config]
    case = replace(
        workload.shrunk(channels=16, size=56).case,
        dtype=dtype,
        placements={"input": Placement(layout == torch.channels_last)},
    )
    cpu = torch.device("cpu")
    # With one multiprocessor, a small problem is planned as a large one would be.
    with planning_for(cpu, replace(DEVICES[name], multiprocessors=1)):
        (call,) = check_case(case, "auto", cpu)
    has_tensor_cores = name != "sm_75" and dtype != torch.float32
    assert call.variant == ("tensorcore" if has_tensor_cores else "register")


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 8, 28, 7), Options((1, 2**30), (1, 1))),
        ((1, 2, 2**27, 2), Options(padding=(0, 1), dilation=(2**26 - 1, 1))),
    ],
    ids=["stride", "dilation"],
)
def test_auto_finds_a_plan_for_huge_steps(shape, options):
    placements = {"depthwise_weight": Placement(channels_last=True)}
    case = Case("depthwise", shape, options=options, placements=placements)
    problem = Workload("", "", case).problem("float16/nchw")
    assert problem.changes_layout and len(plans_of("auto", problem, DeviceLimits())) == 1
