"""Blocks of outputs kept in registers, with vector loads and stores."""

from sepconv.plan import DeviceLimits, Kernel, Plan
from sepconv.problem import Problem
from sepconv.tiling import direct, flat, product
from sepconv.tiling.patch import MANY_TAPS, MAX_BLOCK_TAPS
from sepconv.variants.variant import Variant

POINTWISE = Kernel("register_pointwise", "pointwise.cu", "Pointwise", product.PATHS, tuned=True)


def plan(problem: Problem, device: DeviceLimits) -> Plan:
    if problem.pointwise:
        tile = product.choose_tile(problem, device, tensor_cores=False)
        return product.plan(POINTWISE, problem, device, tile, tensor_cores=False)
    if _gains_from_staging(problem) and (flat_tile := flat.choose_tile(problem, device)):
        return flat.plan(problem, flat_tile)
    return direct.plan(problem, direct.choose_tile(problem, device))


def _gains_from_staging(problem: Problem) -> bool:
    assert problem.depthwise is not None
    depthwise = problem.depthwise
    # Staging the taps of many tiny planes costs as much as staging their pixels.
    if (
        MANY_TAPS <= depthwise.taps <= MAX_BLOCK_TAPS
        and 4 * depthwise.taps >= depthwise.rows.size * depthwise.cols.size
    ):
        return False
    # A strided filter reuses too little of an aligned input to repay the copy.
    return depthwise.cols.stride == 1 or problem.input.vector_along(3, problem.element_bytes) == 1


VARIANT = Variant(
    "register", {"depthwise": (flat.KERNEL, direct.KERNEL), "pointwise": (POINTWISE,)}, plan
)
