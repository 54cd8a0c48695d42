"""Depthwise and pointwise in one launch, with the product on tensor cores where the type allows."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from sepconv.plan import DeviceLimits, Kernel, Plan
from sepconv.problem import Problem
from sepconv.tiling import product
from sepconv.tiling.patch import Patch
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
    return _plan(problem, device, _choose_tile(problem, device))


def candidates(problem: Problem, device: DeviceLimits) -> Iterator[Plan]:
    """The rule's tile with other choices for staging, and for how long a block lives."""
    rule = _choose_tile(problem, device)
    patches, in_flight = [rule.patch], [rule.items_in_flight]
    if problem.depthwise:
        patches = list(
            dict.fromkeys(Patch(rows, 4, interleaves=False).fitted(problem) for rows in (2, 4))
        )
        in_flight = [1, 2]
    for patch, items, block_tiles, prefetches in itertools.product(
        patches, in_flight, (2, 4, 1024), (False, True)
    ):
        tile = rule._replace(
            patch=patch, items_in_flight=items, block_tiles=block_tiles, prefetches=prefetches
        )
        name = f"patch {patch.rows}x{patch.cols}, {items} in flight, {block_tiles} tiles a block"
        yield replace(_plan(problem, device, tile), tile=name + ", prefetch" * prefetches)


def _choose_tile(problem: Problem, device: DeviceLimits) -> product.Tile:
    return product.choose_tile(problem, device, product.can_use_tensor_cores(problem, device))


def _plan(problem: Problem, device: DeviceLimits, tile: product.Tile) -> Plan:
    tensor_cores = product.can_use_tensor_cores(problem, device)
    kernel = SEPARABLE if problem.depthwise else POINTWISE
    launch = product.plan(kernel, problem, device, tile, tensor_cores)
    return replace(launch, paths=launch.paths | {"tensor_cores" if tensor_cores else "cuda_cores"})


VARIANT = Variant(
    "fused",
    {"separable": (SEPARABLE,), "pointwise": (POINTWISE,)},
    plan,
    siblings={"depthwise": "register"},
    candidates=candidates,
)
