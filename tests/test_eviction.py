"""Loaded kernels are bounded, and none is unloaded while something can still run it."""

import gc
import itertools
import threading
from pathlib import Path

import pytest
import torch

import sepconv
from sepconv import dispatch
from sepconv.runtime import loaded
from sepconv.verify.check import backend_of

_dilations = itertools.count(1001)  # compiled in, and used by no other test


@pytest.fixture(autouse=True)
def _tiny_caches(monkeypatch):
    monkeypatch.setattr(loaded, "MAX_RECENT_KERNELS", 1)
    monkeypatch.setattr(dispatch, "MAX_ROUTES", 1)
    dispatch.forget_routes()


def new_kernel(device):
    """A call that no loaded kernel serves, and whose result is all 3."""
    input, dilation = torch.full((1, 1, 2, 2), 3.0, device=device), next(_dilations)
    weight = torch.ones(1, 1, 1, 1, device=device)
    return lambda: sepconv.depthwise_conv2d(input, weight, dilation=dilation, variant="naive")


def test_the_recent_and_the_held_are_not_loaded_again(monkeypatch):
    class Kernel:
        def __init__(self):
            loads.append(name)

    monkeypatch.setattr(loaded, "MAX_RECENT_KERNELS", 2)
    kernels, loads, name = loaded.LoadedKernels(), [], "held"
    held = kernels.get(name, Kernel)
    for name in "abacab":
        kernels.get(name, Kernel)
    assert kernels.get("held", Kernel) is held
    assert loads == ["held", "a", "b", "c", "b"]


def test_the_emulator_unloads_libraries_that_no_route_holds():
    def libraries():
        gc.collect()
        lines = Path("/proc/self/maps").read_text().splitlines()
        return {line.split()[5] for line in lines if line.endswith(".so (deleted)")}

    first, *others = (new_kernel("cpu") for _ in range(4))
    first()
    ((held,),) = dispatch.shortcuts.values()
    before = libraries()
    for call in others:
        call()
    assert len(libraries() - before) == 1
    ones = torch.ones(1, 1, 2, 2), torch.ones(1, 1, 1, 1)
    assert (held(*ones, None, None, None, None) == 1).all()
    assert (others[0]() == 3).all()


@pytest.fixture
def modules(monkeypatch):
    """The modules that a test loads, in order, each as [handle, whether it is still loaded]."""
    from cuda.bindings import driver

    seen, load, unload = [], driver.cuModuleLoadData, driver.cuModuleUnload

    def watched_load(image):
        status, module = load(image)
        seen.append([module, True])
        return status, module

    def watched_unload(module):
        for entry in seen:
            entry[1] &= entry[0] is not module
        return unload(module)

    monkeypatch.setattr(driver, "cuModuleLoadData", watched_load)
    monkeypatch.setattr(driver, "cuModuleUnload", watched_unload)
    return seen


def crowd_out():
    for _ in range(3):
        call = new_kernel("cuda")
        torch.cuda.synchronize()
        assert (call() == 3).all()


@pytest.mark.gpu
def test_an_unused_kernel_is_unloaded_and_comes_back(modules):
    call = new_kernel("cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        call()
    crowd_out()
    assert not modules[0][1]
    assert (call() == 3).all()


@pytest.mark.gpu
def test_a_captured_kernel_stays(modules):
    call, graph = new_kernel("cuda"), torch.cuda.CUDAGraph()
    call()
    with torch.cuda.graph(graph):
        output = call()
    crowd_out()
    assert modules[0][1] and not modules[1][1]
    output.zero_()
    graph.replay()
    assert (output == 3).all()


@pytest.mark.gpu
def test_a_kernel_on_an_external_stream_stays(modules):
    from cuda.bindings import driver

    call = new_kernel("cuda")
    _, stream = driver.cuStreamCreate(0)
    with torch.cuda.stream(torch.cuda.ExternalStream(int(stream))):
        call()
    torch.cuda.synchronize()
    driver.cuStreamDestroy(stream)
    crowd_out()
    assert modules[0][1] and not modules[1][1]


@pytest.mark.gpu
def test_a_kernel_stays_while_its_stream_is_busy(modules, monkeypatch):
    from cuda.bindings import driver

    call, stream, query = new_kernel("cuda"), torch.cuda.Stream(), driver.cuStreamQuery
    with torch.cuda.stream(stream):
        call()
    busy = (driver.CUresult.CUDA_ERROR_NOT_READY,)
    with monkeypatch.context() as patched:  # loading a module may wait for real work
        patched.setattr(
            driver, "cuStreamQuery", lambda it: busy if it == stream.cuda_stream else query(it)
        )
        crowd_out()
    assert modules[0][1] and not modules[1][1]
    crowd_out()
    assert not modules[0][1]


@pytest.mark.gpu
def test_a_kernel_that_an_autograd_node_needs_again_comes_back():
    weights = [torch.ones(1, 1, 1, 1, device="cuda", requires_grad=True) for _ in range(2)]
    output = sepconv.separable_conv2d(
        torch.ones(1, 1, 2, 2, device="cuda"), *weights, variant="fused"
    )
    for _ in range(2):
        crowd_out()
        assert torch.autograd.grad(output.sum(), weights, retain_graph=True) == (4, 4)


@pytest.mark.gpu
@pytest.mark.parametrize("loader", ["the capturing thread", "another thread"])
def test_eviction_leaves_a_capture_intact(modules, loader):
    call, graph, stream = new_kernel("cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with sepconv.record() as recorded:
        crowd_out()
    backend = backend_of(torch.device("cuda"))
    with torch.cuda.stream(stream):
        call()  # so that a retired kernel's stream is the capturing one

    def reload():
        dispatch.forget_routes()
        for earlier in recorded:
            backend.load(earlier.plan)

    with torch.cuda.graph(graph, stream=stream):
        before = len(modules)
        if loader == "another thread":
            thread = threading.Thread(target=reload)
            thread.start()
            thread.join()
        else:
            reload()
        assert len(modules) == before + len(recorded)
        assert modules[before - 1][1]
        assert modules[before][1] == (loader == "the capturing thread")
        output = call()
    graph.replay()
    assert (output == 3).all()
