"""Which launches make the depthwise gradients, and what they cost in builds and memory."""

import itertools
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import sepconv
from sepconv import backward
from sepconv.backward.route import route_for
from sepconv.bench.workloads import CONFIGS, Workload, load_workloads
from sepconv.plan import DeviceLimits
from sepconv.request import Options
from sepconv.runtime.source import instantiation
from sepconv.verify.cases import Case
from tests.test_builds import DEVICES

LAYERS = [it for it in load_workloads() if it.group in ("depthwise", "large")]


def backward_calls(input, weight, bias=None, create_graph=False, **options):
    output = sepconv.depthwise_conv2d(input, weight, bias, **options)
    leaves = [it for it in (input, weight, bias) if it is not None and it.requires_grad]
    with sepconv.record() as calls:
        torch.autograd.grad(output, leaves, torch.ones_like(output), create_graph=create_graph)
    return calls


# The table of backward kernels in docs/kernels.md
@pytest.mark.sampled
@pytest.mark.parametrize(
    ("variant", "taps", "stride", "kernels"),
    [
        ("naive", 3, 1, "naive_filter_gradient naive_input_gradient"),
        ("tiled", 3, 1, "register_gradient_flat register_gradient_sum tiled_depthwise"),
        ("tiled", 3, 2, "register_gradient_flat register_gradient_sum register_gradient_flat"),
        ("register", 3, 1, "register_gradient_flat register_gradient_sum"),
        ("fused", 3, 2, "register_gradient_flat register_gradient_sum"),
        ("register", 9, 1, "register_gradient_flat register_gradient_sum register_depthwise_flat"),
        ("register", 3, 9, "naive_filter_gradient naive_input_gradient"),
        ("tensorcore", 3, 1, "tensorcore_gradient register_gradient_sum tensorcore_depthwise"),
    ],
)
def test_each_variant_has_its_backward(variant, taps, stride, kernels, dtype, randn):
    shapes = (2, 4, 16, 16), (4, 1, taps, taps)
    input, weight = (randn(*it, dtype=dtype, requires_grad=True) for it in shapes)
    calls = backward_calls(input, weight, stride=stride, variant=variant)
    assert [call.kernel or call.variant for call in calls] == kernels.split()


@pytest.mark.parametrize(
    ("wanted", "create_graph", "reason"),
    [
        ((False, False, True), False, "plain sum"),
        ((True, True, True), True, "differentiated again"),
    ],
)
def test_a_hand_over_says_why(wanted, create_graph, reason, randn):
    shapes = (2, 4, 8, 8), (4, 1, 3, 3), (4,)
    tensors = [randn(*it, requires_grad=want) for it, want in zip(shapes, wanted, strict=True)]
    (call,) = backward_calls(*tensors, create_graph=create_graph)
    assert call.variant == "torch" and reason in call.reason


@pytest.mark.parametrize("variant", ["naive", "register", "tensorcore"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_non_finite_input_reaches_only_the_taps_that_meet_it(variant, layout, dtype, device):
    input = torch.ones(2, 4, 8, 8, dtype=dtype, device=device).contiguous(memory_format=layout)
    input[0, 0, 0, 0] = math.inf  # the first tap alone meets a corner
    input[1, 1, 7] = math.nan  # the stride leaves this row out
    weight = torch.ones(4, 1, 3, 3, dtype=dtype, device=device, requires_grad=True)
    sepconv.depthwise_conv2d(input, weight, stride=2, variant=variant).sum().backward()
    expected = torch.full_like(weight, 18)
    expected[0, 0, 0, 0] = math.inf
    assert torch.equal(weight.grad, expected)


@pytest.mark.parametrize("stride", [1, 2])
def test_partial_sums_are_freed_before_a_separate_input_gradient(stride, randn):
    input, weight = randn(2, 4, 8, 8, requires_grad=True), randn(4, 1, 3, 3)
    grad = torch.ones_like(F.conv2d(input, weight, stride=stride, groups=4))
    workspaces, were_freed = [], []

    class Watcher(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if func is torch.Tensor.new_empty_strided and result.dim() == 1:
                workspaces.append(weakref.ref(result))
            elif func is torch.Tensor.new_empty_strided and result.shape == input.shape:
                were_freed.extend(it() is None for it in workspaces)
            return result

    with Watcher():
        options = Options(stride=(stride, stride))
        route_for(grad, input, weight, options, (True, True, False), "tiled").run(
            grad, input, weight
        )
    assert were_freed == [True]


def test_saved_tensors_may_come_back_with_other_strides(randn):
    input, weight = randn(2, 4, 8, 8, requires_grad=True), randn(4, 1, 3, 3, requires_grad=True)
    expected = torch.autograd.grad(
        F.conv2d(input, weight, groups=4).square().sum(), (input, weight)
    )
    for unpack in (torch.clone, lambda saved: saved.mT.contiguous().mT):
        with torch.autograd.graph.saved_tensors_hooks(torch.detach, unpack):
            output = sepconv.depthwise_conv2d(input, weight)
        actual = torch.autograd.grad(output.square().sum(), (input, weight))
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3)


def test_a_weight_that_changed_its_shape_after_the_forward_pass_is_an_error(randn):
    weight = randn(4, 1, 3, 3, requires_grad=True)
    output = sepconv.depthwise_conv2d(randn(2, 4, 8, 8), weight)
    weight.data = randn(4, 1, 1, 1)
    with pytest.raises(RuntimeError, match="does not match the saved input and weight"):
        output.sum().backward()


def test_batched_output_gradients(randn):
    input, weight, grads = (
        randn(1, 2, 5, 5, requires_grad=True),
        randn(2, 1, 3, 3),
        randn(3, 1, 2, 3, 3),
    )
    outputs = sepconv.depthwise_conv2d(input, weight), F.conv2d(input, weight, groups=2)
    ours, theirs = (torch.autograd.grad(it, input, grads, is_grads_batched=True) for it in outputs)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("device", DEVICES.values(), ids=DEVICES)
def test_every_layer_fits_and_its_first_pass_builds_for_every_batch(device):
    for layer, config in itertools.product(LAYERS, CONFIGS):
        builds = []
        for batch in (1, 6, 200):
            plans = backward.plans_of("auto", layer.with_batch(batch).problem(config), device)
            assert not any(it.exceeded_limit(device) or "naive" in it.kernel.name for it in plans)
            builds.append(set(map(instantiation, plans)))
        assert builds[0] == builds[1] == builds[2], (layer.name, config)


@pytest.mark.gpu
@pytest.mark.parametrize("taps", [3, 7, 31])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_pass_repeats_and_needs_little_more_than_its_results(taps, layout, dtype, randn):
    input = randn(64, 96, 28, 28, dtype=dtype).contiguous(memory_format=layout).requires_grad_()
    weight = randn(96, 1, taps, taps, dtype=dtype, requires_grad=True)
    output = sepconv.depthwise_conv2d(input, weight, padding="same")
    grad = torch.randn_like(output)
    torch.cuda.empty_cache()  # a larger cached block would count in full
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    first = torch.autograd.grad(output, (input, weight), grad, retain_graph=True)
    assert torch.cuda.max_memory_allocated() - before <= 1.1 * (input.nbytes + weight.nbytes)
    for _ in range(20):
        again = torch.autograd.grad(output, (input, weight), grad, retain_graph=True)
        assert all(map(torch.equal, first, again))


def test_a_small_nhwc_call_fills_the_gpu_with_the_same_build():
    def launch(batch, **device):
        case = Case("depthwise", (batch, 256, 25, 38), (5, 5), options=Options(padding=(2, 2)))
        problem = Workload("", "", case).problem("bfloat16/nhwc")
        return backward.plans_of("auto", problem, DeviceLimits(**device))[0]

    # With bulk copies, the large call would take the ring kernel.
    small, large = launch(2), launch(64, plain_instructions=True)
    assert small.blocks >= DeviceLimits().multiprocessors
    assert small.constants == large.constants
