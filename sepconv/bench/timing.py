"""Device time: the median of CUDA-graph replays over buffers too large for the L2 cache."""

import math
import statistics
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple

import torch

from sepconv.problem import Problem
from sepconv.request import Operands

ROTATION_BYTES = 256 * 2**20
_MAX_ROTATION = 512
_MIN_REPLAYS, _MAX_REPLAYS = 3, 51


class Timing(NamedTuple):
    median_us: float
    spread: float  # the interquartile range over the median


def rotation(operands: Operands, problem: Problem) -> list[Operands]:
    """Enough copies of the input that a pass over them and their outputs defeats the cache."""
    count = min(_MAX_ROTATION, max(2, math.ceil(ROTATION_BYTES / problem.bytes_moved)))
    return [operands, *(operands._replace(input=operands.input.clone()) for _ in range(count - 1))]


def time_on_device(calls: Sequence[Callable[[], object]], budget_ms: float = 40) -> Timing:
    """The mean time of the calls, which must be warm. Their outputs live until all have run."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    # A graph has a pool of its own, and cached blocks cannot be released once capture has begun.
    torch.cuda.empty_cache()
    with torch.cuda.stream(_capture_stream()):
        graph.capture_begin()
        try:
            outputs = [call() for call in calls]
        finally:
            graph.capture_end()

    def replay_ms(count: int) -> list[float]:
        # One replay ahead of the first event keeps the GPU busy while the host queues the rest.
        events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
        for event in events:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) for start, end in pairwise(events)]

    (estimate,) = replay_ms(1)
    samples = replay_ms(min(_MAX_REPLAYS, max(_MIN_REPLAYS, int(budget_ms / estimate))))
    del outputs
    return timing_of([1000 * ms / len(calls) for ms in samples])


def timing_of(samples_us: Sequence[float]) -> Timing:
    low, median, high = statistics.quantiles(samples_us, n=4, method="inclusive")
    return Timing(median, (high - low) / median)


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def measure_bandwidth() -> float:
    """Bytes per second, read plus written, of an elementwise kernel. A captured copy_ is slower."""
    source = torch.randn(ROTATION_BYTES // 2, device="cuda")
    negate = partial(torch.neg, source, out=torch.empty_like(source))
    negate()
    return 2 * source.nbytes / (time_on_device([negate] * 4).median_us * 1e-6)
