"""Depthwise and pointwise in one launch, with the product on tensor cores where the type allows."""

from dataclasses import replace

from sepconv.plan import DeviceLimits, Kernel, Plan
from sepconv.problem import Problem
from sepconv.tiling import product
from sepconv.variants.variant import Variant

SEPARABLE = Kernel(
    "fused_separable",
    "fused_separable.cu",
    "FusedSeparable",
    paths=(*product.PATHS, "tap_blocks", "tensor_cores", "cuda_cores"),
    tuned=True,
)
POINTWISE = Kernel(
    "fused_pointwise",
    "pointwise.cu",
    "Pointwise",
    paths=(*product.PATHS, "tensor_cores", "cuda_cores"),
    tuned=True,
)


def plan(problem: Problem, device: DeviceLimits) -> Plan:
    tensor_cores = product.can_use_tensor_cores(problem, device)
    tile = product.choose_tile(problem, device, tensor_cores)
    kernel = SEPARABLE if problem.depthwise else POINTWISE
    launch = product.plan(kernel, problem, device, tile, tensor_cores)
    return replace(launch, paths=launch.paths | {"tensor_cores" if tensor_cores else "cuda_cores"})


VARIANT = Variant(
    "fused",
    {"separable": (SEPARABLE,), "pointwise": (POINTWISE,)},
    plan,
    siblings={"depthwise": "register"},
)
