"""Every kernel compiles for every supported GPU, and the tuned ones spill no registers."""

import itertools
import re
import subprocess
from dataclasses import replace

import pytest

from sepconv import BuildError
from sepconv.backward.choice import KERNELS as BACKWARD_KERNELS
from sepconv.backward.choice import plans_of as backward_plans
from sepconv.bench.workloads import CONFIGS, Workload, load_workloads, select_workloads
from sepconv.plan import DeviceLimits
from sepconv.request import Options
from sepconv.runtime.source import instantiation, kernel_files
from sepconv.variants import VARIANTS
from sepconv.verify.cases import Case
from tests.assembly import registers_touched_in_flight

nvrtc = pytest.importorskip("sepconv.runtime.nvrtc", reason="needs cuda-bindings")

# Kilobytes of shared memory on a multiprocessor
SHARED = {75: 64, 80: 164, 86: 100, 89: 100, 90: 228, 100: 228, 120: 100}
SAMPLE = ["kb85", "kb86", "kb87", "mobilenetv2_14", "segnext_21x1", "efficientnet_project_28"]
SAMPLE_CONFIGS = ["float32/nchw", "float16/nchw", "bfloat16/nhwc"]


def spilled_bytes(source, architecture):
    _, log = nvrtc.compile_source(source, architecture, ["--ptxas-options=-v", "--no-cache"])
    assert "warning" not in log, log
    return int(re.search(r"(\d+) bytes stack frame", log)[1])


def assert_compile(variant, architecture, workloads, configs):
    """Returns the kernels that were built."""

    def plan(problem, device):
        applies = problem.operator in variant.kernels and not variant.refusal(problem, device)
        return [variant.plan(problem, device)] if applies else []

    return assert_plans_compile(plan, architecture, workloads, configs)


def assert_plans_compile(plans_of, architecture, workloads, configs):
    if architecture not in nvrtc.architectures():
        pytest.skip(f"this NVRTC does not know sm_{architecture}")
    shared = 1024 * SHARED[architecture]
    device = DeviceLimits(architecture, 100, shared - 1024, shared)
    builds = {}
    for workload, config in itertools.product(workloads, configs):
        for plan in plans_of(workload.problem(config, device.has_tensor_cores), device):
            builds[instantiation(plan)] = (plan.kernel, f"{workload.name} {config}")
    spills = {
        (label, kernel.name): size
        for text, (kernel, label) in builds.items()
        if (size := spilled_bytes(text, architecture)) and kernel.tuned
    }
    assert not spills
    return {kernel for kernel, _ in builds.values()}


def usable_on(architecture, kernels):
    lacking = ["tensorcore"] * (architecture < 80) + ["ring"] * (architecture != 90)
    return {it for it in kernels if not any(word in it.name for word in lacking)}


def gradient_plans(*variants):
    def plans_of(problem, device):
        if problem.operator != "depthwise":
            return []
        plans = [it for name in variants for it in backward_plans(name, problem, device)]
        return [plan for plan in plans if plan.kernel in BACKWARD_KERNELS]

    return plans_of


@pytest.mark.sampled
@pytest.mark.parametrize("architecture", SHARED)
@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_every_kernel_on_every_architecture(variant, architecture, request):
    deep = request.config.getoption("deep")
    workloads = load_workloads() if deep else select_workloads(SAMPLE)
    built = assert_compile(variant, architecture, workloads, CONFIGS if deep else SAMPLE_CONFIGS)
    assert built == usable_on(architecture, itertools.chain(*variant.kernels.values()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "config"),
    [
        *itertools.product(["register", "fused"], ["float32/nchw", "bfloat16/nhwc"]),
        *itertools.product(["tensorcore"], ["float16/nchw", "bfloat16/nhwc"]),
    ],
)
def test_every_workload_on_the_h100(variant, config):
    assert assert_compile(VARIANTS[variant], 90, load_workloads(), [config])


@pytest.mark.sampled
@pytest.mark.parametrize("architecture", SHARED)
def test_every_backward_kernel_on_every_architecture(architecture):
    plans_of = gradient_plans("naive", "register", "tensorcore")
    layers = ["mobilenetv2_14", *["efficientnet_28_k5"] * (architecture == 90)]
    built = assert_plans_compile(
        plans_of, architecture, select_workloads(layers), SAMPLE_CONFIGS[::2]
    )
    assert built == usable_on(architecture, BACKWARD_KERNELS)


@pytest.mark.slow
@pytest.mark.parametrize("config", SAMPLE_CONFIGS[::2])
def test_every_workloads_backward_on_the_h100(config):
    assert assert_plans_compile(gradient_plans("auto"), 90, load_workloads(), [config])


@pytest.mark.sampled
@pytest.mark.parametrize("taps", [(1, 64), (1, 255), (13, 13), (21, 21)], ids=str)
def test_long_filters_with_a_multiplier_have_a_backward(taps):
    case = Case("depthwise", (2, 8, 32, 512), taps, multiplier=2, options=Options(padding="same"))
    plans = backward_plans("auto", Workload("", "", case).problem("float32/nchw"), DeviceLimits())
    assert all(nvrtc.cubin(instantiation(plan), 90) for plan in plans)


@pytest.mark.sampled
@pytest.mark.parametrize(("taps", "dilation"), [(3, 12), (5, 12), (7, 9)])
@pytest.mark.parametrize(
    ("variant", "operator"), [("register", "depthwise"), ("fused", "separable")]
)
def test_widely_dilated_filters(variant, operator, taps, dilation):
    options = Options(padding="same", dilation=(dilation, dilation))
    case = Case(operator, (8, 64, 64, 64), (taps, taps), out_channels=128, options=options)
    assert assert_compile(VARIANTS[variant], 90, [Workload("", "dilated", case)], SAMPLE_CONFIGS)


@pytest.mark.slow
@pytest.mark.parametrize("config", SAMPLE_CONFIGS)
def test_nothing_touches_a_running_products_registers(config, tmp_path):
    """ptxas can move a read ahead of the wait, and the emulator would not show it."""
    nvdisasm = pytest.importorskip("triton").knobs.nvidia.nvdisasm.path
    for workload in select_workloads(["separable", "pointwise"]):
        plan = VARIANTS["fused"].plan(workload.problem(config), DeviceLimits())
        (tmp_path / "cubin").write_bytes(nvrtc.cubin(instantiation(plan), 90))
        assembly = subprocess.check_output([nvdisasm, "-c", tmp_path / "cubin"], text=True)
        assert "HGMMA" in assembly and not registers_touched_in_flight(assembly), workload.name
    without_waits = assembly.replace("WARPGROUP.DEPBAR", "")
    assert registers_touched_in_flight(without_waits)


def test_a_spill_is_seen():
    (workload,) = select_workloads(["kb86"])
    device = DeviceLimits(plain_instructions=True)
    plan = VARIANTS["fused"].plan(workload.problem("float32/nchw"), device)
    starved = replace(plan, constants=plan.constants | {"kMinBlocks": 8})
    assert spilled_bytes(instantiation(starved), 90) > 0


def test_every_kernel_file_belongs_to_a_variant():
    used = {
        kernel.file for it in VARIANTS.values() for kernel in itertools.chain(*it.kernels.values())
    }
    used |= {kernel.file for kernel in BACKWARD_KERNELS}
    assert used == {name for name in kernel_files() if name.endswith(".cu")}


def test_inline_ptx_stays_behind_the_primitives():
    users = [
        name
        for name, text in kernel_files().items()
        if re.search(r"\basm\b|reinterpret_cast", text)
    ]
    assert users == ["primitives.cuh"]


def test_a_build_error_shows_the_compilers_message():
    with pytest.raises(BuildError, match=r'instantiation.cu\(1\): error: identifier "nonsense"'):
        nvrtc.cubin("__global__ void broken() { nonsense(); }", 90)
