"""Runs a case through the public functions and checks everything that can be seen."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from sepconv import runtime
from sepconv.describe import describe
from sepconv.dispatch import forget_routes
from sepconv.errors import BuildError
from sepconv.plan import DeviceLimits, Plan
from sepconv.recording import Call, record
from sepconv.request import Operands
from sepconv.variants import plans_of
from sepconv.verify.cases import Case, CaseTensors, call_public_function, map_operands
from sepconv.verify.oracle import Arithmetic, assert_matches, expect
from sepconv.verify.storage import GUARD_ELEMENTS, GuardedOutputs, left_unchanged

_SMALL_SHARED_BYTES = 64 * 1024


def check_case(
    case: Case, variant: str, device: torch.device, guard: int = GUARD_ELEMENTS
) -> list[Call]:
    """Returns the calls that were made. CPU tensors need SEPCONV_EMULATE=1."""
    tensors = CaseTensors(case, device, guard)
    limits = limits_for(case, backend_of(device).limits)
    with planning_for(device, limits), tf32_set(case.tf32):
        for _ in range(2):  # the second round has new data behind the same pointers
            operands = tensors.refill()
            with (
                left_unchanged(tensors.guarded),
                record() as calls,
                GuardedOutputs(guard) as outputs,
            ):
                actual = call_public_function(operands, case.options, variant)

            launches = sum(call.kernel is not None for call in calls)
            outputs.assert_guards_intact(launches)
            if actual.dtype != case.dtype:
                raise AssertionError(f"the type is {actual.dtype}, not {case.dtype}")
            all_ours = launches == len(calls)
            arithmetic = Arithmetic(
                tf32=case.tf32 and limits.has_tensor_cores,
                stepwise=not all_ours,
                exact=all_ours and case.data == "integers",
            )
            expected = expect(map_operands(torch.Tensor.cpu, operands), case.options, arithmetic)
            if all_ours:
                _assert_layout(actual, operands)
            elif case.options.pointwise_activation == "gelu":
                # PyTorch's own kernels disagree on whether gelu(inf) is Inf or NaN.
                actual = torch.where(
                    actual.cpu().isnan() & expected.values.isinf(), expected.values, actual.cpu()
                )
            assert_matches(actual, expected)
    return calls


def _assert_layout(actual: torch.Tensor, operands: Operands) -> None:
    layout = layout_of(operands.input, operands.depthwise_weight, operands.pointwise_weight)
    if not actual.is_contiguous(memory_format=layout):
        raise AssertionError(f"the output has strides {actual.stride()}, which is not {layout}")


def layout_of(*deciders: torch.Tensor | None) -> torch.memory_format:
    """Channels-last, if PyTorch takes any of these for it."""
    suggestions = {torch._prims_common.suggest_memory_format(t) for t in deciders if t is not None}
    return torch.channels_last if torch.channels_last in suggestions else torch.contiguous_format


def plans_for(case: Case, variant: str, limits: DeviceLimits) -> list[Plan]:
    """The launches that a case would make, found without building anything."""
    limits = limits_for(case, limits)
    operands = CaseTensors(case, torch.device("cpu")).operands
    problem = describe(operands, case.options, case.tf32 and limits.has_tensor_cores)
    return plans_of(variant, problem, limits)


def limits_for(case: Case, limits: DeviceLimits) -> DeviceLimits:
    limits = replace(limits, plain_instructions=case.plain_instructions)
    if not case.small_device:
        return limits
    return replace(
        limits,
        multiprocessors=1,
        block_shared_bytes=_SMALL_SHARED_BYTES,
        multiprocessor_shared_bytes=_SMALL_SHARED_BYTES,
    )


def backend_of(device: torch.device) -> runtime.Backend:
    backend = runtime.backend_for(torch.empty(0, device=device).device, device.type == "cpu")
    if isinstance(backend, str):
        raise BuildError(backend)
    return backend


@contextmanager
def planning_for(device: torch.device, limits: DeviceLimits) -> Iterator[None]:
    backend = backend_of(device)
    actual, backend.limits = backend.limits, limits
    forget_routes()
    try:
        yield
    finally:
        backend.limits = actual
        forget_routes()


@contextmanager
def tf32_set(enabled: bool) -> Iterator[None]:
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    earlier = convolutions.fp32_precision
    convolutions.fp32_precision = "tf32" if enabled else "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = earlier
