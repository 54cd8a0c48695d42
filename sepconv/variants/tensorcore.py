"""Depthwise filters as banded matrices on the tensor cores."""

import torch

from sepconv.plan import DeviceLimits, Plan
from sepconv.problem import Problem
from sepconv.tiling import banded, tensorcore
from sepconv.variants.variant import Variant

MAX_MULTIPLIER = 64


def limit(problem: Problem, device: DeviceLimits) -> str | None:
    assert problem.depthwise is not None
    cols = problem.depthwise.cols
    if not device.has_tensor_cores:
        return f"it needs sm_80 or later, not sm_{device.architecture}"
    if problem.multiplier > MAX_MULTIPLIER:
        return f"the channel multiplier is limited to {MAX_MULTIPLIER}, but is {problem.multiplier}"
    if banded.choose_band(cols).chunks > banded.MAX_CHUNKS:
        most, span = banded.MAX_CHUNKS * banded.CHUNK_COLS, cols.span(banded.CHUNK_COLS)
        return f"8 neighbouring outputs may span about {most} columns of input, but span {span}"
    return None


def plan(problem: Problem, device: DeviceLimits) -> Plan:
    return tensorcore.plan(problem, device, tensorcore.choose_tile(problem))


VARIANT = Variant(
    "tensorcore",
    {"depthwise": (tensorcore.KERNEL,)},
    plan,
    siblings={"pointwise": "fused"},
    dtypes=(torch.float16, torch.bfloat16),
    candidates=tensorcore.candidates,
    limit=limit,
)
