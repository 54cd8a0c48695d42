"""Gradients through every variant against those of a float64 convolution."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sepconv.reference import convolve_with_pytorch
from sepconv.verify.cases import CaseTensors, call_public_function
from sepconv.verify.check import tf32_set
from sepconv.verify.strategies import cases


def gradients(operands, convolve, wanted, summed):
    leaves = operands._make(t if t is None else t.detach() for t in operands)
    present = [tensor for tensor in leaves if tensor is not None]
    chosen = [t for t, is_wanted in zip(present, wanted, strict=False) if is_wanted] or present
    for tensor in chosen:
        tensor.requires_grad_()
    output = convolve(leaves)
    signs = (torch.arange(output.numel()) % 3 - 1).view(output.shape).to(output)
    return torch.autograd.grad(output.sum() if summed else (output * signs).sum(), chosen)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("operator", ["depthwise", "pointwise", "separable"])
@pytest.mark.parametrize("variant", ["auto", "register", "fused"])
def test_small_integer_gradients_are_exact(variant, operator, device, monkeypatch):
    # cuDNN may choose a Winograd or FFT algorithm, and those are not exact.
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    # oneDNN's weight gradient is wrong for a (9, 1) filter of stride (2, 1) on 33x28 (torch 2.14).
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)

    @settings(max_examples=settings().max_examples // 2)
    @given(
        cases(operator, [torch.float32], ["integers"]),
        st.tuples(*[st.booleans()] * 6),
        st.booleans(),
    )
    def check(case, wanted, summed):
        operands = CaseTensors(case, device).refill()
        exact = operands._make(t if t is None else t.cpu().double() for t in operands)
        with tf32_set(False):
            actual = gradients(
                operands, lambda it: call_public_function(it, case.options, variant), wanted, summed
            )
        expected = gradients(
            exact, lambda it: convolve_with_pytorch(it, case.options), wanted, summed
        )
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=0, check_dtype=False, check_device=False
        )

    check()
