"""Autograd, torch.func, autocast and torch.compile see what they see with F.conv2d."""

from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters
from torch.autograd import forward_ad

import sepconv
from sepconv.activations import ACTIVATIONS
from sepconv.verify.check import tf32_set


@pytest.fixture(autouse=True)
def _true_float32():
    with tf32_set(False):
        yield


@pytest.fixture
def tensors(randn):
    shapes = (2, 3, 5, 6), (3, 1, 3, 3), (4, 3, 1, 1), (3,), (4,)
    return [randn(*shape, requires_grad=True) for shape in shapes]


def both(**options):
    return (partial(sepconv.separable_conv2d, variant=v, **options) for v in ("fused", "torch"))


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_double_backward(tensors, activation):
    def second_order(convolve):
        first = torch.autograd.grad(convolve(*tensors).sin().sum(), tensors, create_graph=True)
        return torch.autograd.grad(sum(grad.mean() for grad in first), tensors)

    assert_close(*map(second_order, both(mid_activation=activation, padding=1)))


def test_gradcheck_in_float64(tensors):
    convolve = partial(sepconv.separable_conv2d, stride=2, mid_activation="gelu", variant="naive")
    inputs = [tensor.detach().double().requires_grad_() for tensor in tensors]
    assert torch.autograd.gradcheck(convolve, inputs, fast_mode=True, nondet_tol=1e-12)


def test_forward_mode_vmap_and_torch_func(tensors):
    input, *weights = (tensor.detach() for tensor in tensors)

    def transformed(convolve):
        def of(x):
            return convolve(x, *weights)

        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(of(forward_ad.make_dual(input, input.cos()))).tangent
        return (
            tangent,
            torch.func.jvp(of, (input,), (input.cos(),)),
            torch.func.grad(lambda x: of(x).square().sum())(input),
            torch.func.vmap(of)(torch.stack([input, -input])),
        )

    assert_close(*map(transformed, both()))


def test_a_weight_gradient_has_its_parameters_strides(randn):
    weight = randn(3, 1, 3, 3).to(memory_format=torch.channels_last).requires_grad_()
    output = sepconv.depthwise_conv2d(randn(2, 3, 5, 5), weight, variant="register")
    assert torch.autograd.grad(output.sum(), weight)[0].stride() == weight.stride()


def test_the_output_may_be_changed_in_place(tensors):
    assert_close(*(torch.autograd.grad(f(*tensors).relu_().sum(), tensors) for f in both()))


def test_activation_checkpointing(tensors):
    ours, theirs = both(mid_activation="relu")
    output = torch.utils.checkpoint.checkpoint(ours, *tensors, use_reentrant=False)
    assert_close(*(torch.autograd.grad(y.sum(), tensors) for y in (output, theirs(*tensors))))


def test_autocast_casts_and_backward_runs_outside(tensors, device):
    fused, _ = both()
    with torch.autocast(device.type, torch.bfloat16), sepconv.record() as calls:
        output = fused(*tensors)
        doubles = sepconv.depthwise_conv2d(tensors[0].double(), tensors[1].double())
        with_residual = fused(*tensors, residual=torch.ones_like(output, dtype=torch.float32))
    by_hand = fused(*(tensor.bfloat16() for tensor in tensors))
    assert calls[0].kernel == "fused_separable"
    assert output.dtype == torch.bfloat16 and doubles.dtype == torch.float64
    assert torch.equal(output, by_hand) and torch.equal(with_residual, by_hand.float() + 1)
    assert_close(*(torch.autograd.grad(y.sum(), tensors) for y in (output, by_hand)))


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_compiled_model_runs_our_kernels(device, randn, layout, dynamic):
    torch.compiler.reset()
    model = torch.nn.Sequential(
        sepconv.SeparableConv2d(3, 4, 3, bias=True, mid_activation="relu", variant="fused"),
        sepconv.DepthwiseConv2d(4, 2, padding="same", activation="silu", variant="tiled"),
    ).to(device)
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=dynamic)
    for size in (6, 9):
        input = randn(2, 3, size, 8).contiguous(memory_format=layout)
        with sepconv.record() as calls:
            output = compiled(input)
        assert [call.kernel for call in calls] == ["fused_separable", "tiled_depthwise"]
        results = (output, model(input))
        assert_close(*((y, torch.autograd.grad(y.sum(), model.parameters())) for y in results))


def test_compiled_under_autocast_with_one_tensor_as_both_biases(device, randn):
    torch.compiler.reset()
    layer = sepconv.SeparableConv2d(4, 4, 3, bias=True, variant="fused", device=device)
    layer.pointwise.bias = layer.depthwise.bias
    compiled, input = torch.compile(layer, backend="aot_eager", fullgraph=True), randn(2, 4, 6, 6)
    for enabled in (False, True):
        with torch.autocast(device.type, torch.bfloat16, enabled):
            outputs = compiled(input), layer(input)
        assert_close(*(torch.autograd.grad(y.sum(), layer.depthwise.bias) for y in outputs))


def test_a_bad_residual_is_refused_under_autocast_and_compile(device, randn):
    torch.compiler.reset()
    layer, input = sepconv.PointwiseConv2d(4, 4, device=device), randn(2, 4, 3, 3)
    with torch.autocast(device.type, torch.bfloat16), pytest.raises(RuntimeError, match="size"):
        layer(input[:1], input)
    with pytest.raises(RuntimeError, match=r"residual is torch\.float64"):
        torch.compile(layer, backend="aot_eager")(input, input.double())
    with pytest.raises(TypeError, match="expected a tensor"):
        layer(input, 1.0)


def test_dynamo_leaves_our_eager_path_alone_after_a_refused_call(device, randn):
    torch.compiler.reset()
    layer = torch.compile(
        sepconv.PointwiseConv2d(4, 4, device=device, variant="naive"),
        backend="eager",
    )
    input = randn(2, 4, 3, 3)
    with pytest.raises(RuntimeError, match="residual"):
        layer(input, input.double())
    frames = counters["frames"]["total"]
    with sepconv.record() as calls:
        for _ in range(3):
            assert_close(layer(input, -input), torch.conv2d(input, layer.weight) - input)
    assert [call.variant for call in calls] == ["naive"] * 3
    assert counters["frames"]["total"] <= frames + 1


def test_batched_gradients_of_a_channels_last_weight(randn):
    input, grads = randn(2, 3, 5, 5), randn(4, 2, 3, 3, 3)
    weight = randn(3, 1, 3, 3).to(memory_format=torch.channels_last).requires_grad_()
    outputs = (sepconv.depthwise_conv2d(input, weight, variant=v) for v in ("register", "torch"))
    assert_close(*(torch.autograd.grad(y, weight, grads, is_grads_batched=True) for y in outputs))
