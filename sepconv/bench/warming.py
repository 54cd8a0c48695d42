"""Fills Inductor's disk caches on many cores, so that a run finds its peers compiled.

No peer runs here. Triton's autotuning and cuDNN's search come with the first call, which must
have the GPU to itself.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from sepconv.bench.measure import compiled_peer
from sepconv.bench.tasks import LayerTask
from sepconv.bench.workers import run_jobs

_FEWEST_PEERS = 16  # to start the workers takes about as long as to compile these
_PEERS_PER_WORKER = 4  # at least
_PATIENCE = 180  # seconds; whatever is left then is compiled when it is measured


def warm_peers(tasks: Sequence[LayerTask], workers: int, deadline: float, device: str) -> None:
    """When it returns the workers have ended. A failure only leaves a cache cold."""
    compiled = [it for it in tasks if not it.is_step and it.workload.has_steps_to_fuse]
    workers = min(workers, len(compiled) // _PEERS_PER_WORKER)
    if len(compiled) < _FEWEST_PEERS or workers < 2:
        return
    jobs = [_WarmingJob(compiled[first::workers], device) for first in range(workers)]
    with suppress(OSError):  # no more processes
        list(run_jobs(jobs, workers, min(deadline, time.monotonic() + _PATIENCE)))


@dataclass(frozen=True)
class _WarmingJob:
    tasks: Sequence[LayerTask]
    device: str

    def prepare(self) -> Callable[[], None]:
        torch._inductor.config.compile_threads = 1  # a pool would outlive this process
        for task in self.tasks:
            with suppress(Exception):  # the measurement reports any that is not _compile_only's
                peer = compiled_peer(task.workload.case.options, _compile_only)
                peer(task.workload.operands(task.config, self.device))
            torch.cuda.empty_cache()
        return lambda: None


def _compile_only(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., NoReturn]:
    from torch._inductor.compile_fx import compile_fx

    def refuse(*_: object) -> NoReturn:
        raise RuntimeError("this graph is compiled, but not to be run")

    compile_fx(graph, inputs)
    return refuse
