"""Blocks of outputs kept in registers, with vector loads and stores."""

from collections.abc import Iterator

from sepconv.plan import DeviceLimits, Kernel, Plan
from sepconv.problem import Problem
from sepconv.tiling import direct, flat, ring, slab
from sepconv.tiling.patch import FEW_TAPS, Patch, max_lanes
from sepconv.tiling.products import choice, pointwise
from sepconv.variants.variant import Variant

POINTWISE = Kernel("register_pointwise", "pointwise.cu", "Pointwise", pointwise.PATHS, tuned=True)


def plan(problem: Problem, device: DeviceLimits) -> Plan:
    if problem.pointwise:
        return next(choice.plans(POINTWISE, problem, device, "cuda_cores"))
    if flat_tile := flat.choose_tile(problem, device):
        return flat.plan(problem, device, flat_tile)
    if ring.applies(problem, device) and (
        ring_plan := ring.plan(problem, device, ring.choose_tile(problem))
    ):
        return ring_plan
    if _stages_filters(problem, device):
        return slab.plan(problem, device, slab.Tile(slab.choose_patch(problem)))
    return direct.plan(problem, direct.choose_patch(problem))


def brief_plan(problem: Problem, device: DeviceLimits) -> Plan:
    """Tiny patches, for a depthwise call so small that one thread's work is all of its time.

    It is one build for any image size.
    """
    assert problem.depthwise is not None
    shape = (1, 2) if problem.depthwise.rows.taps == 1 else (2, 2)
    lanes = min(4 // problem.element_bytes, max_lanes(problem))
    patch = Patch(*shape, lanes, vector=1).fitted(problem)
    if _stages_filters(problem, device):
        return slab.plan(problem, device, slab.Tile(patch))
    return direct.plan(problem, patch)


def candidates(problem: Problem, device: DeviceLimits) -> Iterator[Plan]:
    if problem.pointwise:
        return
    yield from flat.candidates(problem, device)
    if ring.applies(problem, device):
        yield from ring.candidates(problem, device)
    if slab.applies(problem, device):
        yield from slab.candidates(problem, device)
    yield from direct.candidates(problem)


def _stages_filters(problem: Problem, device: DeviceLimits) -> bool:
    """Gathering a few taps costs less than a barrier, but only the slab turns NHWC into NCHW."""
    assert problem.depthwise is not None
    is_worthwhile = problem.depthwise.taps > FEW_TAPS or not problem.channels_last
    return is_worthwhile and slab.applies(problem, device)


VARIANT = Variant(
    "register",
    {
        "depthwise": (flat.KERNEL, ring.KERNEL, slab.KERNEL, direct.KERNEL),
        "pointwise": (POINTWISE,),
    },
    plan,
    candidates=candidates,
)
