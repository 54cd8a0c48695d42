"""From a call to its plans, in the order of their estimated times on a typical call."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from sepconv.plan import DeviceLimits, Kernel, Plan
from sepconv.problem import Problem
from sepconv.tiling.arithmetic import ceil_div
from sepconv.tiling.products import pointwise, separable
from sepconv.tiling.products.block import Engine, best_engine, modest_block
from sepconv.tiling.products.typical import LARGE_BATCH, typical

FINALISTS = 12


def plans(
    kernel: Kernel,
    problem: Problem,
    device: DeviceLimits,
    engine: Engine,
    batch: int | None = LARGE_BATCH,
) -> Iterator[Plan]:
    """There is at least one. With a fixed `batch`, their builds serve any batch."""
    like = typical(problem, batch)
    if problem.depthwise is None:
        for _, block in _ranked(like, device, engine):
            plan = pointwise.plan(kernel, problem, device, block)
            if plan.shared_bytes <= device.shared_bytes_for(block.resident):
                yield plan
        yield pointwise.plan(kernel, problem, device, modest_block(problem, engine))
        return
    for _, tile in _ranked(like, device, engine):
        if separable.fits(problem, device, tile):
            yield separable.plan(kernel, problem, device, tile)
    yield separable.plan(kernel, problem, device, separable.modest_tile(problem, engine))


def microseconds(like: Problem, device: DeviceLimits) -> float:
    """The estimate for a typical call's best tile"""
    ranking = _ranked(like, device, best_engine(like, device))
    return ranking[0][0] if ranking else math.inf


@lru_cache(maxsize=1024)
def _ranked(like: Problem, device: DeviceLimits, engine: Engine) -> list[tuple[float, Any]]:
    """The best few are judged on other batches too, lest one win by just filling its last wave."""
    kind = separable if like.depthwise else pointwise
    ranking: list[tuple[float, Any]] = list(kind.ranked(like, device, engine))
    batch = like.input.shape[0]
    others = [like.with_batch(it) for it in (ceil_div(batch, 2), 2 * batch)]
    ranking[:FINALISTS] = sorted(
        ranking[:FINALISTS],
        key=lambda it: it[0] * math.prod(kind.microseconds(p, device, it[1]) for p in others),
    )
    return ranking
