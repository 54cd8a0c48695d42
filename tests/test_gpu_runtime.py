"""Streams, threads, graphs and memory, on real hardware."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import sepconv
from sepconv.variants import VARIANTS

pytestmark = pytest.mark.gpu


def ones(*shape, device="cuda"):
    return torch.ones(shape, device=device)


def test_launches_follow_the_current_stream_without_waiting():
    input, weight, stream = ones(1, 2, 8, 8), ones(2, 1, 3, 3), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        sepconv.depthwise_conv2d(input.fill_(1), weight)
        torch.cuda.synchronize()
        torch.cuda._sleep(2 * 10**9)
        output = sepconv.depthwise_conv2d(input.fill_(2), weight)
    assert not stream.query()
    stream.synchronize()
    assert (output == 18).all()


def test_threads_share_a_route_and_need_no_context():
    inputs, weight = [i * ones(1, 2, 8, 8) for i in range(8)], ones(2, 1, 3, 3)

    def convolve_often(input):
        from cuda.bindings import driver

        sepconv.depthwise_conv2d(input, weight)
        driver.cuCtxSetCurrent(0)
        return [sepconv.depthwise_conv2d(input, weight) for _ in range(200)]

    with ThreadPoolExecutor(8) as pool:
        for i, outputs in enumerate(pool.map(convolve_often, inputs)):
            assert (torch.stack(outputs) == 9 * i).all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_tensors_device_wins_over_the_current_one():
    output = sepconv.depthwise_conv2d(ones(1, 2, 8, 8, device=1), ones(2, 1, 3, 3, device=1))
    assert (output.device.index, torch.cuda.current_device()) == (1, 0)
    assert (output == 9).all()


def test_the_very_first_call_can_be_captured(run_python, tmp_path):
    code = """
import torch, sepconv
input, graph = torch.ones(1, 2, 8, 8, device="cuda"), torch.cuda.CUDAGraph()
weights = torch.ones(2, 1, 3, 3, device="cuda"), torch.ones(4, 2, 1, 1, device="cuda")
with torch.cuda.graph(graph):
    output = sepconv.separable_conv2d(input, *weights, variant="fused")
input.fill_(2)
graph.replay()
assert (output == 36).all()
"""
    run_python(code, SEPCONV_CACHE_DIR=str(tmp_path))


def test_a_first_call_that_would_be_handed_over_can_be_captured(run_python):
    code = """
import torch, sepconv
input = torch.ones(32, 14, 14, 2048, device="cuda").half().permute(0, 3, 1, 2)
weight, graph = input.new_ones(2048, 2048, 1, 1), torch.cuda.CUDAGraph()
with sepconv.record() as calls, torch.cuda.graph(graph):
    output = sepconv.pointwise_conv2d(input, weight)
graph.replay()
assert (output == 2048).all() and "capture" in calls[0].reason
"""
    run_python(code)


def test_without_nvrtc_auto_warns_once_and_a_forced_variant_raises(run_python):
    code = """
import sys, warnings, pytest, torch
sys.modules["sepconv.runtime.nvrtc"] = None
import sepconv
weight = torch.ones(2, 1, 3, 3, device="cuda")
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for size in (4, 5):
        input = torch.ones(1, 2, size, size, device="cuda")
        assert (sepconv.depthwise_conv2d(input, weight) == 9).all()
assert ["NVRTC" in str(warning.message) for warning in caught] == [True]
with pytest.raises(sepconv.UnsupportedError, match="NVRTC"):
    sepconv.depthwise_conv2d(input, weight, variant="tiled")
"""
    run_python(code)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_call_allocates_only_its_results(variant, dtype):
    tensors = [ones(*it).to(dtype) for it in ((4, 16, 32, 32), (16, 1, 3, 3), (32, 16, 1, 1))]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    output = sepconv.separable_conv2d(*tensors, padding=1, variant=variant)
    intermediate = 0 if variant == "fused" else tensors[0].nbytes
    assert torch.cuda.max_memory_allocated() - before == output.nbytes + intermediate


def test_a_half_precision_weight_gradient_is_summed_in_float32():
    weight = ones(4, 1, 1, 1).half().requires_grad_()
    sepconv.depthwise_conv2d(ones(8, 4, 64, 64).half(), weight).sum().backward()
    assert (weight.grad == 32768).all()


def test_a_thread_that_outlives_the_main_one_can_build(run_python):
    code = """
import threading, torch, sepconv
def serve():
    threading.main_thread().join()
    ones = torch.ones(1, 1, 3, 3, device="cuda")
    print(sepconv.depthwise_conv2d(ones, ones).item())
threading.Thread(target=serve).start()
"""
    assert run_python(code).strip().endswith("9.0")
