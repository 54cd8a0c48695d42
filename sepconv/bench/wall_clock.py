"""Times on the host's clock, which include Python and the gaps between launches."""

import math
import time
from collections.abc import Callable, Mapping

import torch

from sepconv.bench.timing import Timing, timing_of

_ROUNDS, _ROUND_SECONDS = 7, 0.025
_CYCLES_PER_SECOND = 3e9  # more than any GPU's clock

Iteration = Callable[[], object]


def interleaved(iterations: Mapping[str, Iteration]) -> dict[str, Timing]:
    """They take turns, so that a change of clock or load meets them all."""
    counts = {}
    for name, iteration in iterations.items():
        iteration()  # its memory may have been released
        counts[name] = math.ceil(_ROUND_SECONDS / seconds_of(iteration, 1))
    samples: dict[str, list[float]] = {name: [] for name in iterations}
    for _ in range(_ROUNDS):
        for name, iteration in iterations.items():
            samples[name].append(1e6 * seconds_of(iteration, counts[name]))
    return {name: timing_of(us) for name, us in samples.items()}


def seconds_of(iteration: Iteration, count: int) -> float:
    synchronize()
    start = time.perf_counter()
    for _ in range(count):
        iteration()
    synchronize()
    return (time.perf_counter() - start) / count


def queued_device_ms(iteration: Iteration, wall_seconds: float) -> float:
    """The GPU spins while the host queues an iteration, and then has no launch to wait for."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(int(wall_seconds * _CYCLES_PER_SECOND))
    start.record()
    iteration()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
