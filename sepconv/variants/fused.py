"""Depthwise and pointwise in one launch, with the product on tensor cores where the type allows."""

import itertools
from collections.abc import Iterator

from sepconv.plan import DeviceLimits, Kernel, Plan
from sepconv.problem import Problem
from sepconv.tiling.products import choice, launch, pointwise, separable
from sepconv.tiling.products.block import best_engine
from sepconv.tiling.products.typical import LARGE_BATCH
from sepconv.variants.variant import Variant

_ENGINE_PATHS = (*launch.TENSOR_CORE_PATHS, *launch.HOPPER_PATHS)
SEPARABLE = Kernel(
    "fused_separable",
    "fused_separable.cu",
    "FusedSeparable",
    paths=(*separable.PATHS, *_ENGINE_PATHS),
    tuned=True,
)
POINTWISE = Kernel(
    "fused_pointwise", "pointwise.cu", "Pointwise", (*pointwise.PATHS, *_ENGINE_PATHS), tuned=True
)
CANDIDATES = 16


def plan(problem: Problem, device: DeviceLimits) -> Plan:
    """The plan for a large batch, whose one build serves any other."""
    return next(_plans(problem, device, LARGE_BATCH))


def plan_for_batch(problem: Problem, device: DeviceLimits) -> Plan:
    """One of a few builds, of which the others suit a small batch."""
    return next(_plans(problem, device, None))


def candidates(problem: Problem, device: DeviceLimits) -> Iterator[Plan]:
    return itertools.islice(_plans(problem, device, None), CANDIDATES)


def _plans(problem: Problem, device: DeviceLimits, batch: int | None) -> Iterator[Plan]:
    kernel = SEPARABLE if problem.depthwise else POINTWISE
    return choice.plans(kernel, problem, device, best_engine(problem, device), batch)


VARIANT = Variant(
    "fused",
    {"separable": (SEPARABLE,), "pointwise": (POINTWISE,)},
    plan,
    siblings={"depthwise": "register"},
    candidates=candidates,
)
