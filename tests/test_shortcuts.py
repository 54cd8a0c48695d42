"""A repeated call skips the checks, and still notices everything that has changed."""

import itertools
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import sepconv
from sepconv import custom_op, depthwise_autograd, dispatch, guard, shortcut
from sepconv.codegen import Code
from sepconv.runtime.backend import AddressLauncher


@pytest.fixture
def tensors(randn):
    """An input and a weight whose plain call has a shortcut."""
    dispatch.forget_routes()
    input, weight = randn(2, 4, 6, 6), randn(4, 1, 3, 3)
    sepconv.depthwise_conv2d(input, weight)
    return input, weight


def variant_of(*tensors, **options):
    with sepconv.record() as calls:
        sepconv.depthwise_conv2d(*tensors, **options)
    (call,) = calls
    return call.variant


@pytest.mark.parametrize("stride", [1, (1, 1), [1, 1]], ids=str)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_repeated_call_takes_its_shortcut(tensors, monkeypatch, stride, requires_grad):
    input, weight = tensors
    sepconv.depthwise_conv2d(input, weight.requires_grad_(requires_grad), stride=stride)
    monkeypatch.delattr(shortcut, "route_for")
    monkeypatch.delattr(shortcut, "convolve")
    input, weight = -input, (2 * weight).requires_grad_(requires_grad)
    output = sepconv.depthwise_conv2d(input, weight, stride=stride)
    torch.testing.assert_close(output, F.conv2d(input, weight, groups=4))
    assert output.requires_grad == requires_grad


@pytest.mark.parametrize(
    ("good", "bad"),
    [(1, 1.0), (1, True), ((1, 1), (1, 1.0)), ([1], [True]), (np.int32(1), b"\1\0\0\0")],
    ids=str,
)
def test_a_lookalike_of_a_good_argument_is_refused(tensors, good, bad):
    sepconv.depthwise_conv2d(*tensors, stride=good)
    with pytest.raises(TypeError, match="stride"):
        sepconv.depthwise_conv2d(*tensors, stride=bad)


def test_calls_that_share_a_key_keep_their_own_shortcuts(tensors, randn, monkeypatch):
    input, weight = tensors
    calls = [
        (input, weight),
        (input, randn(8, 1, 2, 3)),
        (input, weight.mT),
        (input.mT, weight),
        (input.half(), weight.half()),
    ]
    first = [sepconv.depthwise_conv2d(*it, variant="naive") for it in calls]
    monkeypatch.delattr(shortcut, "route_for")
    for operands, earlier in zip(calls, first, strict=True):
        assert torch.equal(sepconv.depthwise_conv2d(*operands, variant="naive"), earlier)
        expected = F.conv2d(*(it.float() for it in operands), groups=4)
        torch.testing.assert_close(earlier, expected.to(earlier.dtype))


def test_an_input_that_is_its_own_residual_has_a_shortcut(tensors, randn, monkeypatch):
    input, weight = tensors[0], randn(4, 4, 1, 1)
    sepconv.pointwise_conv2d(input, weight, residual=input, variant="naive")
    monkeypatch.delattr(shortcut, "route_for")
    sepconv.pointwise_conv2d(input, weight, residual=input, variant="naive")
    with pytest.raises(NameError, match="route_for"):
        sepconv.pointwise_conv2d(input, weight, residual=input.mT, variant="naive")


def test_two_stages_keep_their_routes(tensors, randn, monkeypatch):
    (input, depthwise), pointwise = tensors, randn(5, 4, 1, 1)
    first = sepconv.separable_conv2d(input, depthwise, pointwise, variant="naive")
    monkeypatch.delattr(dispatch, "route_for")
    second = sepconv.separable_conv2d(2 * input, depthwise, -pointwise, variant="naive")
    assert torch.equal(second, -2 * first)


def test_an_argument_changed_in_place_is_read_again(tensors):
    for stride in ([1], torch.tensor([1])):
        assert sepconv.depthwise_conv2d(*tensors, stride=stride).shape[2:] == (4, 4)
        stride[0] = 2
        assert sepconv.depthwise_conv2d(*tensors, stride=stride).shape[2:] == (2, 2)


def test_one_functions_shortcut_does_not_serve_another(tensors):
    with pytest.raises(TypeError, match="expected a tensor"):
        sepconv.separable_conv2d(*tensors, None)


def test_a_tensor_that_starts_to_require_grad_is_noticed(tensors):
    input, weight = tensors
    for requires_grad, enabled in itertools.product((False, True, False), (False, True)):
        with torch.set_grad_enabled(enabled):
            output = sepconv.depthwise_conv2d(input, weight.requires_grad_(requires_grad))
        assert output.requires_grad == (requires_grad and enabled)


def test_a_shortcut_serves_only_one_placing_of_the_operands(randn, monkeypatch):
    dispatch.forget_routes()
    learned = []
    monkeypatch.setattr(shortcut, "learn", lambda *it: learned.append(guard.learn(*it)))
    inputs, weights, biases = randn(20), randn(20), randn(20)
    for input_offset, weight_offset in itertools.product(range(4), repeat=2):
        input = inputs[input_offset:][:4].view(1, 1, 2, 2)
        weight = weights[weight_offset:][:1].view(1, 1, 1, 1)
        others = [(None, None), (biases[:1], None), (None, biases[:1]), (None, input)]
        for bias, residual in others * 2:
            sepconv.pointwise_conv2d(input, weight, bias, residual=residual, variant="torch")
    assert len(learned) == 4 * 4 * 4


def test_a_tensor_that_changes_during_the_first_call_is_not_misread(randn):
    def lay_out_anew(tensor):
        tensor.data = tensor.data.mT.contiguous().mT
        return tensor

    input, weight = randn(2, 4, 7, 5), randn(4, 1, 3, 3).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lay_out_anew, lambda it: it):
        sepconv.depthwise_conv2d(input, weight, variant="naive")
    actual = sepconv.depthwise_conv2d(input, weight, variant="naive")
    torch.testing.assert_close(actual, F.conv2d(input, weight, groups=4))


def test_a_launcher_of_addresses_is_given_each_in_its_place(randn):
    seen, (input, weight, output) = [], (randn(2), randn(2), randn(2))
    launcher = AddressLauncher(lambda *addresses: seen.append(addresses))
    code = Code("input", "weight", "output")
    code.launch(launcher, ("input", None, None, "weight", None, "input"), "output")
    code.returning("None")(input, weight, output)
    launcher((input, None, None, weight, None, input), output)
    first, second, third = (it.data_ptr() for it in (input, weight, output))
    assert seen == [(first, 0, 0, second, 0, first, third)] * 2


def test_a_shortcut_follows_autocasts_type(tensors, device, monkeypatch):
    input, weight = tensors
    for is_repeated in (False, True):
        if is_repeated:
            monkeypatch.delattr(shortcut, "route_for")
        for dtype in (torch.bfloat16, torch.float16):
            with torch.autocast(device.type, dtype):
                actual = sepconv.depthwise_conv2d(input, weight.mul_(-1), variant="naive")
            expected = F.conv2d(input.to(dtype).float(), weight.to(dtype).float(), groups=4)
            torch.testing.assert_close(actual, expected.to(dtype))


def test_a_repeated_backward_pass_takes_its_shortcut(tensors, randn, monkeypatch):
    leaves = [it.requires_grad_() for it in (*tensors, randn(4))]
    grads = [randn(2, 4, 4, 4), randn(2, 4, 4, 4).mT, randn(1).expand(2, 4, 4, 4)]
    for round in range(3):
        if round == 2:
            monkeypatch.delattr(depthwise_autograd, "route_for")
        for grad in grads:
            outputs = sepconv.depthwise_conv2d(*leaves), F.conv2d(*leaves, groups=4)
            torch.testing.assert_close(*(torch.autograd.grad(y, leaves, grad) for y in outputs))


def test_a_repeated_backward_pass_notices_what_observes_it(tensors, randn):
    input, weight = (it.requires_grad_() for it in tensors)
    sepconv.depthwise_conv2d(input, weight)
    output, grad = sepconv.depthwise_conv2d(input, weight), randn(2, 4, 4, 4)

    def variants(grad=grad, **options):
        with sepconv.record() as calls:
            torch.autograd.grad(output, weight, grad, retain_graph=True, **options)
        return {call.variant for call in calls}

    assert variants() == variants() == {"register"}
    assert variants(create_graph=True) == variants(grad[None], is_grads_batched=True) == {"torch"}
    with FlopCounterMode(display=False):
        assert variants() == {"torch"}


def test_torch_func_is_noticed(tensors):
    input, weight = tensors
    with sepconv.record() as calls:
        torch.vmap(lambda it: it * sepconv.depthwise_conv2d(input, weight))(input[0, 0, 0])
    assert [call.variant for call in calls] == ["torch"]


@pytest.mark.torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_the_jit_tracer_is_noticed(tensors):
    input, weight = tensors
    with sepconv.record() as calls:
        torch.jit.trace(lambda it: sepconv.depthwise_conv2d(it, weight), input, check_trace=False)
    assert [call.variant for call in calls] == ["torch"]


def test_a_negated_or_unallocated_twin_is_handed_over(tensors):
    input, weight = tensors
    for twin in (input._neg_view(), torch._efficientzerotensor(input.shape, device=input.device)):
        assert variant_of(twin, weight) == "torch"


def test_modes_and_subclasses_are_noticed(tensors, device):
    class Subclass(torch.Tensor):
        pass

    input, weight = tensors
    assert variant_of(input.as_subclass(Subclass), weight) == "torch"
    with FlopCounterMode(display=False):
        assert variant_of(input, weight) == "torch"
    with torch.autograd.forward_ad.dual_level():
        assert variant_of(input, weight) == "torch"
    with torch.autocast(device.type, torch.bfloat16):
        assert sepconv.depthwise_conv2d(input, weight).dtype == torch.bfloat16


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_tracer_sees_pytorchs_operator(tensors, pre_dispatch):
    input, weight = tensors
    graph = make_fx(lambda x, w: sepconv.depthwise_conv2d(x, w), pre_dispatch=pre_dispatch)(
        *tensors
    )
    torch.testing.assert_close(graph(2 * input, weight), F.conv2d(2 * input, weight, groups=4))


def test_a_view_of_freed_storage_is_not_launched(tensors, randn, monkeypatch):
    buffer = randn(100)
    weight = buffer[4:40].view(4, 1, 3, 3)
    assert variant_of(tensors[0], weight) == "register"
    buffer.untyped_storage().resize_(0)
    monkeypatch.setattr(dispatch, "convolve_with_pytorch", lambda *call: None)
    assert variant_of(tensors[0], weight) == "torch"


def test_the_emulator_can_be_switched_off(monkeypatch):
    tensors = torch.ones(1, 2, 5, 5), torch.ones(2, 1, 3, 3)
    assert variant_of(*tensors, variant="naive") == "naive"
    monkeypatch.setenv("SEPCONV_EMULATE", "0")
    assert variant_of(*tensors, variant="naive") == "torch"


def test_a_replaced_environment_is_read(tensors, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    for name in ("naive", "torch"):
        os.environ["SEPCONV_VARIANT"] = name
        assert variant_of(*tensors) == name


def test_shortcuts_are_bounded_and_forgotten(tensors, monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_ROUTES", 3)
    for padding in range(6):
        sepconv.depthwise_conv2d(*tensors, padding=padding, variant="torch")
    assert len(dispatch.shortcuts) == 3
    dispatch.forget_routes()
    assert not dispatch.shortcuts


def test_the_operator_skips_the_dispatcher_unless_something_observes_it(randn, monkeypatch):
    input, weight = randn(2, 4, 8, 8), randn(4, 1, 3, 3)
    arguments = (input, weight, *[None] * 4, [1, 1], [0, 0], None, [1, 1], "relu", None, None)
    expected = sepconv.depthwise_conv2d(input, weight, activation="relu")
    seen = []

    class Observer(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)

    with torch.no_grad():
        torch.ops.sepconv.convolve.default(*arguments)
        monkeypatch.delattr(custom_op, "route_for")  # which only the dispatcher would call
        assert torch.equal(torch.ops.sepconv.convolve.default(*arguments), expected)
        with Observer():
            torch.ops.sepconv.convolve.default(*arguments)
        arguments[6][0] = 2
        with pytest.raises(NameError, match="route_for"):
            torch.ops.sepconv.convolve.default(*arguments)
    assert seen == [torch.ops.sepconv.convolve.default]


@pytest.mark.parametrize("variant", ["register", "torch"])
@pytest.mark.parametrize("wanted", [[True, True, False], [False, True, True]], ids=str)
@torch.no_grad()
def test_the_backward_operator_has_a_shortcut(tensors, randn, monkeypatch, wanted, variant):
    grad = randn(2, 4, 4, 4)
    others = (*tensors, [1, 1], [0, 0], None, [1, 1], wanted, variant)
    first = torch.ops.sepconv.depthwise_backward.default(grad, *others)
    monkeypatch.delattr(custom_op, "backward_route")
    second = torch.ops.sepconv.depthwise_backward.default(-grad, *others)
    assert len(second) == 2
    torch.testing.assert_close(second, [-it for it in first], check_stride=True)
