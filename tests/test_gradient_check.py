"""The gradient check passes a right backward pass, and fails on faults planted in it."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from sepconv.activations import activate
from sepconv.recording import Call, note
from sepconv.request import Options
from sepconv.verify import gradients
from sepconv.verify.cases import Case
from sepconv.verify.storage import Placement

CASE = Case("depthwise", (2, 4, 9, 9), options=Options(padding=(1, 1)), extras={"depthwise_bias"})
LONG_SUM = replace(CASE, input_shape=(8, 4, 64, 64), data="integers")
NON_FINITE = replace(CASE, input_shape=(1, 4, 3, 3), data="non_finite")
LAUNCH = Call("mock", "mock_depthwise", "")


class Right:
    """A backward pass in steps that a fault can replace."""

    def compute(self, grad, x, w):
        geometry = ([1, 1], [1, 1], [1, 1], False, [0, 0], 4)
        wide = (it.double() for it in (grad, x, w))
        return torch.ops.aten.convolution_backward(*wide, [4], *geometry, [True] * 3)

    def store(self, values, like):
        strides = torch.empty_like(like).stride()
        return like.new_empty_strided(like.shape, strides).copy_(values)

    def keep(self, is_needed):
        return is_needed


@pytest.fixture
def check(monkeypatch):
    def run(backward, case=CASE, **options):
        class Mock(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, w, b):
                note(LAUNCH)
                ctx.operands = x, w, b
                return F.conv2d(x.double(), w.double(), b.double(), padding=1, groups=4).to(x.dtype)

            @staticmethod
            def backward(ctx, grad):
                note(LAUNCH)
                found = backward.compute(grad, *ctx.operands[:2])
                each = zip(found, ctx.operands, ctx.needs_input_grad, strict=True)
                return tuple(backward.store(*it) if backward.keep(ok) else None for *it, ok in each)

        def convolve(operands, options, variant):
            return activate(Mock.apply(*operands[:3]), options.depthwise_activation)

        monkeypatch.setattr(gradients, "call_public_function", convolve)
        return gradients.check_gradients(case, "auto", torch.device("cpu"), **options)

    return run


def fault(**steps):
    return type("Fault", (Right,), steps)()


def given(change):
    return fault(compute=lambda self, *tensors: Right.compute(self, *change(*tensors)))


def returning(index, change):
    def compute(self, *tensors):
        found = list(Right.compute(self, *tensors))
        found[index] = change(found[index])
        return found

    return fault(compute=compute)


def last_plus(amount):
    def change(values):
        values[(-1,) * values.dim()] += amount
        return values

    return change


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("case", [CASE, LONG_SUM, NON_FINITE])
def test_a_right_backward_passes(check, case, dtype):
    assert check(Right(), replace(case, dtype=dtype)) == [LAUNCH]


def test_products_with_padding_may_be_left_out(check):
    def compute(self, grad, x, w):
        windows = gradients.Windows(x.shape, w.shape, CASE.options)
        grad_x, with_padding, grad_b = Right.compute(self, grad, x, w)
        grad_w = windows.weight_gradient(grad.double(), x.double())
        differences.append(not torch.equal(grad_w.isnan(), with_padding.isnan()))
        return grad_x, grad_w, grad_b

    differences = []
    check(fault(compute=compute), NON_FINITE)
    assert any(differences)


def in_halves(self, grad, x, w):
    """Rounds each image's share of the weight gradient."""
    grad_x, _, grad_b = Right.compute(self, grad, x, w)
    shares = [
        Right.compute(self, g[None], image[None], w)[1] for g, image in zip(grad, x, strict=True)
    ]
    return grad_x, sum(share.to(x.dtype) for share in shares), grad_b


def spread_nan(values):
    return values + 0 * values.roll(1, dims=1)


@pytest.mark.parametrize(
    ("backward", "case", "operand"),
    [
        (returning(0, last_plus(1e-4)), CASE, "input"),
        (returning(1, last_plus(1e-2)), CASE, "depthwise_weight"),
        (returning(2, last_plus(1e-2)), CASE, "depthwise_bias"),
        (returning(1, last_plus(1)), LONG_SUM, "depthwise_weight"),
        (
            returning(1, last_plus(torch.inf)),
            replace(CASE, dtype=torch.float16),
            "depthwise_weight",
        ),
        (given(lambda g, x, w: (g, x, w.flip(3))), CASE, "input"),
        (given(lambda g, x, w: (g.half(), x, w)), CASE, "input"),
        (fault(compute=in_halves), replace(CASE, dtype=torch.bfloat16), "depthwise_weight"),
        (given(lambda g, x, w: (g, x.nan_to_num(0, 0, 0), w)), NON_FINITE, "depthwise_weight"),
        (given(lambda g, x, w: (g.nan_to_num(0, 0, 0), x, w)), NON_FINITE, "input"),
        (returning(0, spread_nan), NON_FINITE, "input"),
        (returning(1, lambda it: it + 0 * it.flip(3)), NON_FINITE, "depthwise_weight"),
        *(
            (
                returning(0, last_plus(1e-3)),
                replace(CASE, options=CASE.options._replace(depthwise_activation=name)),
                "input",
            )
            for name in ("relu", "relu6", "hardswish", "silu", "gelu")
        ),
    ],
)
def test_a_wrong_value_fails(check, backward, case, operand):
    with pytest.raises(AssertionError, match=f"gradient of {operand}: .* are wrong"):
        check(backward, case)


@pytest.mark.parametrize("kind", ["channel_slice", "transposed", "scalar"])
def test_ignoring_the_output_gradients_strides_fails(check, kind):
    as_dense = given(
        lambda g, x, w: (g.as_strided(g.shape, x.stride(), 0 if kind == "scalar" else None), x, w)
    )
    check(Right(), grad_placement=Placement(kind=kind))
    with pytest.raises(AssertionError, match="are wrong"):
        check(as_dense, guard=1024, grad_placement=Placement(kind=kind))


def overrun(self, values, like):
    workspace = like.new_empty_strided((4,), (1,), dtype=torch.float32)
    workspace.as_strided((5,), (1,)).zero_()
    return Right.store(self, values, like)


def stale(self, *tensors):
    return vars(self).setdefault("first", Right.compute(self, *tensors))


def unsteady(self, *tensors):
    self.runs = getattr(self, "runs", 0) + 1
    grad_x, grad_w, grad_b = Right.compute(self, *tensors)
    return grad_x, grad_w * (1 + self.runs % 2 * 2**-22), grad_b


def laid_out(side, change):
    def store(self, values, like):
        stored = Right.store(self, values, like)
        return change(stored) if like.shape[-1] == side else stored

    return fault(store=store)


def channels_last(tensor):
    return tensor.to(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (fault(store=overrun), "beside an output"),
        (fault(store=lambda _, it, like: like.new_empty_strided(it.shape, it.stride())), "is nan"),
        (fault(store=lambda _, it, like: it.to(like.dtype)), "0 allocations for 1 launches"),
        (given(lambda g, x, w: (-g.neg_(), x, w)), "the output gradient was changed"),
        (given(lambda g, x, w: (g, -x.data.neg_(), w)), "input was changed"),
        (fault(compute=stale), "are wrong"),
        (fault(compute=unsteady), "differs between two runs"),
        (fault(keep=lambda *_: True), "nothing needs"),
        (laid_out(3, channels_last), "depthwise_weight has strides"),
        (laid_out(9, channels_last), "input has strides"),
        (laid_out(9, lambda it: F.pad(it, (0, 1))[..., :-1]), "input has strides"),
    ],
)
def test_a_fault_beyond_the_values_fails(check, backward, message):
    with pytest.raises(AssertionError, match=message):
        check(backward, wanted=["input", "depthwise_weight"])


@pytest.mark.parametrize("wanted", [[], ["residual"], ["input", "weight"]])
def test_wanting_nothing_or_an_unknown_operand_is_an_error(check, wanted):
    with pytest.raises(ValueError, match="wanted must name"):
        check(Right(), wanted=wanted)
