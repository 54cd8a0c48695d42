"""conv2d stands in for F.conv2d on every call."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import sepconv
from sepconv import shortcut
from sepconv.verify.check import tf32_set

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
# The weight's shape for four input channels, the arguments, and the kernel
LAYERS = {
    "depthwise": ((8, 1, 3, 3), {"groups": 4, "stride": 2, "padding": 1}, "naive_depthwise"),
    "depthwise-1x1": ((4, 1, 1, 1), {"groups": np.int64(4)}, "naive_depthwise"),
    "pointwise": ((5, 4, 1, 1), {"stride": [1], "padding": "same"}, "naive_pointwise"),
    "strided-1x1": ((5, 4, 1, 1), {"stride": (1, 2)}, None),
    "padded-1x1": ((5, 4, 1, 1), {"padding": 1}, None),
    "grouped-1x1": ((6, 2, 1, 1), {"groups": 2}, None),
    "dense": ((5, 4, 3, 3), {"padding": "same"}, None),
}


@pytest.fixture(autouse=True)
def _true_float32():
    with tf32_set(False):
        yield


def assert_close_with_gradients(outputs, tensors):
    results = ((y, torch.autograd.grad(y.sin().sum(), tensors)) for y in outputs)
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("batch", [(2,), ()], ids=["batched", "unbatched"])
@pytest.mark.parametrize(("shape", "options", "kernel"), LAYERS.values(), ids=LAYERS)
def test_each_layer_goes_its_way(randn, shape, options, kernel, batch):
    tensors = [randn(*it, requires_grad=True) for it in ((*batch, 4, 6, 7), shape, shape[:1])]
    with sepconv.record() as calls:
        actual = sepconv.conv2d(*tensors, **options, variant="naive")
    assert [call.kernel for call in calls] == [kernel]
    assert kernel or "neither depthwise nor" in calls[0].reason
    assert_close_with_gradients((actual, F.conv2d(*tensors, **options)), tensors)


@pytest.mark.parametrize(
    ("options", "kernel"),
    [
        ({}, "naive_pointwise"),
        ({"stride": 2}, "naive_depthwise"),
        ({"padding": 1}, "naive_depthwise"),
        ({"dilation": 2}, "naive_depthwise"),
    ],
    ids=str,
)
def test_a_1x1_layer_with_one_input_channel(randn, options, kernel):
    tensors = randn(2, 1, 6, 7), randn(3, 1, 1, 1)
    with sepconv.record() as calls:
        actual = sepconv.conv2d(*tensors, **options, variant="naive")
    assert [call.kernel for call in calls] == [kernel]
    torch.testing.assert_close(actual, F.conv2d(*tensors, **options))


@pytest.mark.parametrize("layer", ["depthwise", "pointwise"])
def test_a_repeated_call_takes_its_shortcut(randn, monkeypatch, layer):
    shape, options, _ = LAYERS[layer]
    input, weight = randn(2, 4, 6, 7), randn(*shape)
    first = sepconv.conv2d(input, weight, **options, variant="naive")
    monkeypatch.delattr(shortcut, "route_for")
    monkeypatch.delattr(shortcut, "convolve")
    assert torch.equal(sepconv.conv2d(input, -weight, **options, variant="naive"), -first)
    for groups in (2, 1.0, True):
        arguments = {"input": input, "weight": weight, **options, "groups": groups}
        ours = outcome(sepconv.conv2d, {**arguments, "variant": "naive"})
        assert ours == outcome(F.conv2d, arguments)


def outcome(convolve, arguments):
    try:
        output = convolve(**arguments)
    except Exception as error:
        return type(error)
    return output.shape, output.dtype, output.device


@pytest.mark.parametrize("layer", ["depthwise", "pointwise", "dense"])
def test_any_two_odd_arguments_end_as_in_pytorch(randn, layer):
    shape, options, _ = LAYERS[layer]
    x, w, b = randn(2, 4, 6, 7), randn(*shape), randn(shape[0])
    steps = [0, -1, 9, 1.0, True, None, (), (1, True), (1, 1, 1), "1", np.int8(1), ((1, 0), (1, 0))]
    odd = {
        "input": [None, x[0, 0], x[None], x[:0], x[:, :0], x[:, :2], x[..., :0], x.double()],
        "weight": [None, w[0], w[None], w[:0], w[:3], w[..., :0], w.half()],
        "bias": [1.0, b, b[:1], b[0], b[:, None], b.double()],
        "stride": steps,
        "padding": [*steps, "same", "valid", "SAME"],
        "dilation": steps,
        "groups": [0, -1, 1, 2, 4, 8, 4.0, 1.0, True, None, (4,)],
    }
    changes = [(name, value) for name, values in odd.items() for value in values]
    for first, second in itertools.combinations_with_replacement(changes, 2):
        arguments = {"input": x, "weight": w, **options, **dict([first, second])}
        expected = [outcome(F.conv2d, arguments)]
        # On one thread, PyTorch's CPU kernel for a 1x1 filter forgets to refuse mixed types.
        if len({it.dtype for it in arguments.values() if torch.is_tensor(it)}) > 1:
            expected.append(RuntimeError)
        assert outcome(sepconv.conv2d, arguments) in expected, (first, second)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_other_types_work(randn, dtype):
    input, weight = randn(1, 2, 5, 5, dtype=dtype), randn(2, 1, 3, 3, dtype=dtype)
    expected = F.conv2d(input, weight, groups=2)
    torch.testing.assert_close(sepconv.conv2d(input, weight, groups=2), expected)


def test_a_mistyped_variant_is_refused_on_a_dense_layer(randn):
    with pytest.raises(ValueError, match="tilde"):
        sepconv.conv2d(randn(1, 2, 5, 5), randn(2, 2, 3, 3), variant="tilde")


def block(input, dense, depthwise, pointwise, convolve=sepconv.conv2d):
    return convolve(convolve(convolve(input, dense), depthwise, None, 1, 1, 1, 4), pointwise)


@pytest.fixture
def tensors(randn, monkeypatch):
    monkeypatch.setenv("SEPCONV_VARIANT", "naive")
    shapes = (2, 3, 6, 7), (4, 3, 3, 3), (4, 1, 3, 3), (5, 4, 1, 1)
    return [(randn(*shape) / 3).requires_grad_() for shape in shapes]


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(tensors, device, dynamic):
    torch.compiler.reset()
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    with sepconv.record() as calls:
        actual = torch.compile(block, backend=backend, fullgraph=True, dynamic=dynamic)(*tensors)
    assert [call.kernel for call in calls] == ["naive_depthwise", "naive_pointwise"]
    assert_close_with_gradients((actual, block(*tensors, F.conv2d)), tensors)


def test_autocast(tensors, device):
    with torch.autocast(device.type, torch.bfloat16), sepconv.record() as calls:
        actual = block(*tensors)
    assert [call.variant for call in calls] == ["torch", "naive", "naive"]
    assert torch.equal(actual, block(*(tensor.bfloat16() for tensor in tensors)))


def test_symbolic_tracing(tensors):
    traced = torch.fx.symbolic_trace(lambda a, b, c, d: block(a, b, c, d))
    torch.testing.assert_close(traced(*tensors), block(*tensors, F.conv2d))
