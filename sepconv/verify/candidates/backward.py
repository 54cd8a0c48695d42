"""Checks a candidate's gradients, if it has any."""

import torch
from torch import Tensor

from sepconv.verify.candidates.run import ALLOWED, Run, integers
from sepconv.verify.candidates.trial import Failure, Refusal
from sepconv.verify.candidates.values import first_answer
from sepconv.verify.candidates.weights import TracedSlot, tensors_of
from sepconv.verify.cases import map_operands
from sepconv.verify.gradient_oracle import BackwardArithmetic, expect_gradients
from sepconv.verify.oracle import Expected, assert_matches


def check_backward(run: Run) -> None:
    """On small integers, where the order of a sum and TF32 make no difference."""
    first_answer(run)
    run.refill(integers)
    tensors = tensors_of(run.model)
    leaves = {"input": run.input.detach().requires_grad_()}
    leaves |= {operand: tensors[slot.name] for operand, slot in run.matching.items()}
    with torch.enable_grad(), run.libraries(), run.candidate.running("backward"):
        output = run.as_output(run.model(leaves["input"]))
        if not output.requires_grad:
            raise Refusal("the output has no grad_fn")
        grad = run.fill(output.new_empty(output.shape), integers)
        wanted = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
        found = torch.autograd.grad(output, [*wanted.values()], grad.clone(), allow_unused=True)
    actual: dict[str, Tensor | None] = dict(zip(wanted, found, strict=True))
    if absent := [name for name in leaves if actual.get(name) is None]:
        raise Refusal(f"there is no gradient for {', '.join(absent)}")

    forward = ALLOWED._replace(exact=run.case.dtype.itemsize >= 4)
    arithmetic = BackwardArithmetic(forward, integers=True, depthwise_is_ours=False)
    operands = map_operands(Tensor.cpu, run.operands())
    expected = expect_gradients(operands, run.case.options, grad.cpu(), arithmetic)
    for name, gradient in zip(wanted, found, strict=True):
        right = expected[name]
        slot = run.matching.get(name)
        if isinstance(slot, TracedSlot) and len(slot.sources) > right.values.numel():
            raise Refusal(f"{slot.name} repeats its weights, so its gradient is not Model's")
        if slot:
            right = Expected(*(slot.arrange(it, gradient) for it in right))
        try:
            assert_matches(gradient, right, f"the gradient of {slot.name if slot else 'the input'}")
        except AssertionError as mismatch:
            raise Failure("wrong gradients", str(mismatch)) from None
