"""A converted model works with the rest of PyTorch. test_transforms.py covers the functions."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.func import functional_call, grad, jvp, vmap
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import sepconv
from tests.comparison import (
    assert_close,
    assert_same_step,
    converted_copy,
    kernels_of,
    launched,
    small_model,
    step,
)

pytestmark = pytest.mark.usefixtures("naive_in_true_float32", "nothing_compiled")


@pytest.fixture
def plain(device):
    return small_model().to(device)


@pytest.fixture
def ours(plain):
    return converted_copy(plain)


@pytest.fixture
def input(randn):
    return randn(2, 3, 8, 10)


@pytest.fixture
def backend(device):
    return "inductor" if device.type == "cuda" else "aot_eager"


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast(ours, plain, input, backend, compiled):
    def mixed(model):
        return torch.autocast(input.device.type, torch.bfloat16)(model.__call__)

    run = torch.compile(ours, backend=backend, fullgraph=True) if compiled else ours
    with sepconv.record() as calls:
        results = step(ours, input, mixed(run))
    assert len(launched(calls)) >= 4
    for name, expected in step(plain, input, mixed(plain)).items():  # types are compared too
        torch.testing.assert_close(results[name], expected, rtol=0, atol=0.1 * expected.abs().max())


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_one_compilation_serves_every_size(ours, plain, randn, backend, layout):
    compiled = torch.compile(ours, backend=backend, fullgraph=True, dynamic=True)

    def check(batch, height, width):
        input = randn(batch, 3, height, width).contiguous(memory_format=layout)
        assert_same_step(ours, plain, input, compiled)

    check(2, 12, 10)
    # Inductor may fix the image size itself, when it lowers a backward convolution of PyTorch's.
    with torch.compiler.set_stance("default" if backend == "inductor" else "fail_on_recompile"):
        check(5, 6, 14)
        check(2, 7, 10)  # Conv2dSame pads an odd size differently


def test_compiled_pointwise_layers_stay_standard_unless_a_variant_is_forced(
    device, input, monkeypatch
):
    layer = sepconv.convert(nn.Conv2d(3, 4, 1, device=device))
    compiled = torch.compile(nn.Sequential(layer), backend="eager", fullgraph=True)
    monkeypatch.setattr("sepconv.conversion.pointwise_rule.CALL_PS", -1e12)
    monkeypatch.delenv("SEPCONV_VARIANT")
    with sepconv.record() as calls:
        compiled(input)
    assert calls == []
    monkeypatch.setenv("SEPCONV_VARIANT", "naive")
    assert kernels_of(compiled, input) == ["naive_pointwise"]


@pytest.mark.skipif(torch.__version__ < "2.14", reason="older Dynamo may keep its first graph")
def test_a_compiled_model_follows_convert_and_revert(plain, input):
    compiled = torch.compile(plain, backend="eager", fullgraph=True)
    for change, launches in ((sepconv.revert, 0), (sepconv.convert, 4), (sepconv.revert, 0)):
        change(compiled)
        assert len(kernels_of(compiled, input)) == launches


def test_a_layer_compiles_on_its_own(plain, ours, randn):
    for index in (1, 4):
        compiled = torch.compile(ours[index], backend="aot_eager", fullgraph=True)
        assert_same_step(ours[index], plain[index], randn(2, 8, 5, 6), compiled)


def test_every_operator_passes_opcheck(ours, input, device):
    """The samples are the calls that compiled training steps make."""
    samples = []

    class Sampler(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if getattr(target, "namespace", None) == "sepconv":
                samples.append((target, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs))))
            return super().call_function(target, args, kwargs)

    backend = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(Sampler(graph).run))
    block = sepconv.SeparableConv2d(3, 4, 2, padding="same", mid_activation="relu", device=device)
    step(ours, input, torch.compile(ours, backend=backend, fullgraph=True))
    pixels = input.contiguous(memory_format=torch.channels_last)
    step(block, pixels, torch.compile(block, backend=backend, fullgraph=True))
    torch.compile(sepconv.fuse(ours.eval()), backend=backend, fullgraph=True)(input.detach())

    names = torch._C._dispatch_get_all_op_names()
    assert {it[0].name() for it in samples} == {it for it in names if it.startswith("sepconv::")}
    for sample in samples:
        torch.library.opcheck(*sample)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["auto", "fused"])
def test_a_training_step_replays_from_a_cuda_graph(ours, plain, input, variant, monkeypatch):
    monkeypatch.setenv("SEPCONV_VARIANT", variant)

    def train(model):
        results = step(model, input)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 1e-3 * parameter.grad
        return results

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        train(ours), train(plain)  # cuDNN cannot start during a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream), sepconv.record() as calls:
        results = train(ours)
    assert launched(calls)
    for _ in range(3):
        input.normal_()
        graph.replay()
        assert_close(results, train(plain))


@pytest.mark.gpu
def test_a_training_step_under_reduce_overhead(ours, plain, input, monkeypatch):
    monkeypatch.delenv("SEPCONV_VARIANT")
    compiled = torch.compile(ours, mode="reduce-overhead", fullgraph=True)
    launches = []
    for _ in range(4):
        with sepconv.record() as calls:
            assert_close(step(ours, input.normal_(), compiled), step(plain, input))
        launches.append(len(launched(calls)))
    assert launches[0] > 0 and launches[-1] == 0  # record() does not see a replay


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(ours, plain, input, reentrant):
    assert_same_step(ours, plain, input, partial(checkpoint, ours, use_reentrant=reentrant))


def test_activation_checkpointing_inside_a_compiled_model(ours, plain, input, backend):
    def run(input):
        return checkpoint(ours, input, use_reentrant=False)

    assert_same_step(ours, plain, input, torch.compile(run, backend=backend, fullgraph=True))


def test_a_model_converted_on_the_meta_device(plain, input):
    with torch.device("meta"):
        ours = sepconv.convert(small_model())
    assert step(ours, input.to("meta"))["output"].shape == plain(input).shape
    ours.to_empty(device=input.device).load_state_dict(plain.state_dict())
    assert_same_step(ours, plain, input)


def test_a_gradient_penalty(ours, plain, input):
    def penalty(model, input):
        return torch.autograd.grad(model(input).sin().mean(), input, create_graph=True)[0] * 100

    with sepconv.record() as calls:
        results = step(ours, input, partial(penalty, ours))
    assert launched(calls)
    assert_close(results, step(plain, input, partial(penalty, plain)))


def test_torch_func(ours, plain, input):
    weights = {name: 2 * it.detach() for name, it in plain.named_parameters()}

    def transformed(model):
        def loss(weights, image):
            return functional_call(model, weights, image[None]).sin().sum()

        return (
            functional_call(model, weights, input),
            vmap(grad(loss), (None, 0))(weights, input),
            jvp(model, (input,), (input.cos(),)),
        )

    assert_close(transformed(ours), transformed(plain))


def test_a_data_parallel_replica_uses_its_own_weights(ours, plain, randn):
    """nn.DataParallel gives a replica plain attributes in place of parameters."""
    replica, negated = ours[1]._replicate_for_data_parallel(), copy.deepcopy(plain[1])
    replica.weight, replica.bias = negated.weight.data.neg_(), None
    input = randn(1, 8, 4, 4)
    assert_close(replica(input), negated(input))
