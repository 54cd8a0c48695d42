"""Blocks of outputs kept in registers, with vector loads and stores."""

from sepconv.plan import DeviceLimits, Kernel, Plan
from sepconv.problem import Problem
from sepconv.tiling import direct, flat, product
from sepconv.variants.variant import Variant

POINTWISE = Kernel("register_pointwise", "pointwise.cu", "Pointwise", product.PATHS, tuned=True)


def plan(problem: Problem, device: DeviceLimits) -> Plan:
    if problem.pointwise:
        tile = product.choose_tile(problem, device, tensor_cores=False)
        return product.plan(POINTWISE, problem, device, tile, tensor_cores=False)
    if flat_tile := flat.choose_tile(problem, device):
        return flat.plan(problem, flat_tile)
    return direct.plan(problem, direct.choose_tile(problem, device))


VARIANT = Variant(
    "register", {"depthwise": (flat.KERNEL, direct.KERNEL), "pointwise": (POINTWISE,)}, plan
)
