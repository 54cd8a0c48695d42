"""Runs a case's backward pass through the public functions and checks all that can be seen."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from sepconv.recording import Call, record
from sepconv.request import Operands
from sepconv.verify.cases import Case, CaseTensors, call_public_function, map_operands
from sepconv.verify.check import backend_of, layout_of, limits_for, planning_for, tf32_set
from sepconv.verify.gradient_oracle import BackwardArithmetic, Windows, expect_gradients
from sepconv.verify.oracle import Arithmetic, assert_matches
from sepconv.verify.storage import (
    GUARD_ELEMENTS,
    GuardedOutputs,
    GuardedTensor,
    Placement,
    left_unchanged,
    same_bits,
)


def check_gradients(
    case: Case,
    variant: str,
    device: torch.device,
    guard: int = GUARD_ELEMENTS,
    wanted: Collection[str] = Operands._fields,
    grad_placement: Placement | None = None,
) -> list[Call]:
    """Returns the calls of one backward pass. CPU tensors need SEPCONV_EMULATE=1.

    Those of the `wanted` operands that the case has require a gradient. The output gradient is
    dense in the output's layout unless it is given a placement. Only a depthwise case without an
    activation has non-finite data; the others get normal data in its place.
    """
    names = [name for name in case.shapes() if name in wanted]
    if not names or not set(wanted) <= set(Operands._fields):
        raise ValueError(f"wanted must name some of {list(case.shapes())}, but is {wanted}")
    is_plain = case.operator == "depthwise" and case.options.depthwise_activation is None
    if case.data == "non_finite" and not is_plain:
        case = replace(case, data="normal")

    tensors = CaseTensors(case, device, guard)
    grad = _output_gradient(case, tensors.operands, grad_placement, guard)
    limits = limits_for(case, backend_of(device).limits)
    with planning_for(device, limits), tf32_set(case.tf32), libraries_off():
        # The second round has new data behind the same pointers. A non-finite output gradient
        # waits for it, because it hides which weights a non-finite input reaches.
        for is_second in (False, True):
            operands = map_operands(Tensor.detach, tensors.refill())
            is_special = is_second and case.data == "non_finite"
            grad.fill(tensors.draw_non_finite if is_special else tensors.draw)
            leaves = {name: getattr(operands, name).requires_grad_() for name in names}

            with left_unchanged({**tensors.guarded, "the output gradient": grad}):
                with record() as forward:
                    output = call_public_function(operands, case.options, variant)
                _forbid_unwanted_gradients(output.grad_fn)
                actual, backward = guarded_backward(output, leaves, grad.tensor, guard)
                if is_second:
                    _assert_same_bits(
                        actual, guarded_backward(output, leaves, grad.tensor, guard)[0]
                    )

            arithmetic = _arithmetic(case, forward, backward, limits.has_tensor_cores)
            _assert_values(actual, case, operands, grad.tensor, arithmetic)
            if not _hand_overs(forward):
                _assert_parameter_strides(actual, leaves, case)
            if arithmetic.depthwise_is_ours and "input" in actual:
                _assert_input_layout(actual["input"], operands, grad.tensor)
    return backward


def guarded_backward(
    output: Tensor, leaves: Mapping[str, Tensor], grad: Tensor, guard: int
) -> tuple[dict[str, Tensor], list[Call]]:
    """The leaves' gradients, written into NaN between NaN guards, and the calls that were made."""
    # Given tensors, autograd.grad would go through the mode, which is then off for all it calls.
    root, *edges = map(get_gradient_edge, (output, *leaves.values()))
    on_this_thread = torch.autograd.set_multithreading_enabled(False)
    with on_this_thread, record() as calls, GuardedOutputs(guard) as outputs:
        gradients = torch.autograd.grad([root], edges, [grad], retain_graph=True)
    outputs.assert_guards_intact(len(calls) - _hand_overs(calls), one_each=False)
    return dict(zip(leaves, gradients, strict=True)), calls


@contextmanager
def libraries_off() -> Iterator[None]:
    """Leaves PyTorch its own convolutions, which are repeatable and exact on small integers.

    cuDNN and NNPACK may choose a Winograd or FFT algorithm, and oneDNN's weight gradient is wrong
    for a (9, 1) filter of stride (2, 1) on 33x28 (torch 2.14).
    """
    cudnn: Any = torch.backends.cudnn
    onednn: Any = torch.backends.mkldnn
    earlier = cudnn.enabled, onednn.enabled
    cudnn.enabled = onednn.enabled = False
    try:
        with torch.backends.nnpack.flags(enabled=False):
            yield
    finally:
        cudnn.enabled, onednn.enabled = earlier


def _output_gradient(
    case: Case, operands: Operands, placement: Placement | None, guard: int
) -> GuardedTensor:
    layout = layout_of(operands.input, operands.depthwise_weight, operands.pointwise_weight)
    shape, device = case.output_shape, operands.input.device
    place = (placement or Placement(layout == torch.channels_last)).strides_and_offset(shape)
    return GuardedTensor(shape, *place, guard, dtype=case.dtype, device=device)


def _hand_overs(calls: Sequence[Call]) -> int:
    return sum(call.kernel is None for call in calls)


def _arithmetic(
    case: Case, forward: Sequence[Call], backward: Sequence[Call], has_tf32: bool
) -> BackwardArithmetic:
    # Pointwise gradients make no calls, and nor does a stage that was PyTorch's from the start.
    is_ours = bool(backward) and not _hand_overs(backward)
    is_recomputed = case.operator == "separable" and len(forward) == 1
    stepwise = _hand_overs(forward) > 0 or (is_recomputed and not is_ours)
    integers = case.data == "integers"
    exact = integers and (not stepwise or case.dtype.itemsize > 2)
    return BackwardArithmetic(
        Arithmetic(case.tf32 and has_tf32, stepwise, exact), integers, is_ours
    )


def _forbid_unwanted_gradients(node: Any) -> None:
    """Autograd would drop them without a word."""

    def check(is_wanted: Sequence[bool], gradients: Sequence[Tensor | None], _: object) -> None:
        if any(it is not None and not ok for it, ok in zip(gradients, is_wanted, strict=True)):
            raise AssertionError("a gradient was computed that nothing needs")

    earlier = [it for it, _ in node.next_functions]
    if isinstance(node, BackwardCFunction):
        node.register_hook(partial(check, [it is not None for it in earlier]))
    for it in filter(None, earlier):
        _forbid_unwanted_gradients(it)


def _assert_same_bits(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> None:
    for name, gradient in first.items():
        if not same_bits(gradient, second[name]):
            raise AssertionError(f"the gradient of {name} differs between two runs")


def _assert_values(
    actual: Mapping[str, Tensor],
    case: Case,
    operands: Operands,
    grad: Tensor,
    arithmetic: BackwardArithmetic,
) -> None:
    operands, grad = map_operands(Tensor.cpu, operands), grad.cpu()
    expected = expect_gradients(operands, case.options, grad, arithmetic)
    for name, on_device in actual.items():
        gradient, (values, bound) = on_device.cpu().double(), expected[name]
        # A long float16 sum may be right and yet too large for its type.
        reach = gradient.sign() * values + bound
        excused = gradient.isinf() & (reach > torch.finfo(case.dtype).max)
        if name == "depthwise_weight" and case.data == "non_finite":
            windows = Windows(operands.input.shape, gradient.shape, case.options)
            excused |= gradient.isnan() & windows.padding_meets(~grad.isfinite())
        assert_matches(values.where(excused, gradient), expected[name], f"the gradient of {name}")


def _assert_parameter_strides(
    actual: Mapping[str, Tensor], leaves: Mapping[str, Tensor], case: Case
) -> None:
    for name in actual.keys() & {"depthwise_weight", "pointwise_weight"}:
        # Of a weight that has gaps or overlaps, this keeps the order of the strides.
        weight = leaves[name]
        strides = torch.empty_like(weight).stride()
        # Even an axis of one element tells a plain parameter's layout, and DDP compares it.
        is_plain = case.placements.get(name, Placement()).kind == "dense"
        axes = [axis for axis, size in enumerate(weight.shape) if is_plain or size > 1]
        if any(actual[name].stride(axis) != strides[axis] for axis in axes):
            raise AssertionError(
                f"the gradient of {name} has strides {actual[name].stride()}, not {strides}"
            )


def _assert_input_layout(actual: Tensor, operands: Operands, grad: Tensor) -> None:
    """It is dense, in the layout of the input, of the output or of the output gradient."""
    input = operands.input
    layouts = {layout_of(input), layout_of(input, operands.depthwise_weight), layout_of(grad)}
    if input.stride(1) == 1:  # PyTorch calls some views NCHW whose channels are neighbours
        layouts.add(torch.channels_last)
    if operands.pointwise_weight is not None:  # PyTorch lays out the intermediate's gradient
        layouts = {torch.contiguous_format, torch.channels_last}
    if not any(actual.is_contiguous(memory_format=layout) for layout in layouts):
        raise AssertionError(f"the gradient of input has strides {actual.stride()}, not {layouts}")
