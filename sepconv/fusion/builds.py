"""Builds a graph's kernels side by side, so that its first run does not wait for each in turn."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from sepconv import runtime
from sepconv.describe import describe
from sepconv.dispatch import allows_tf32
from sepconv.errors import UnsupportedError
from sepconv.request import Operands, Options
from sepconv.runtime.source import instantiation
from sepconv.settings import emulating
from sepconv.variants import plans_for_any_batch, plans_of, variant_name


class ExpectedCall(NamedTuple):
    operands: Operands  # on the meta device
    options: Options
    variant: str | None
    device: torch.device


def build_kernels(calls: Iterable[ExpectedCall]) -> None:
    """A kernel that is missed here, or that fails, is built when it is needed."""
    started: set[tuple[torch.device, str]] = set()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for operands, options, variant, device in calls:
            backend = runtime.backend_for(device, device.type == "cpu" and emulating())
            if isinstance(backend, str):
                continue
            limits, name = backend.limits, variant_name(variant)
            problem = describe(operands, options, limits.has_tensor_cores and allows_tf32())
            if name == "auto":
                plans = plans_for_any_batch(problem, limits)
            else:
                try:
                    plans = plans_of(name, problem, limits)
                except UnsupportedError:  # the call raises it again, outside the compiler
                    continue
            for plan in plans:
                if (key := (device, instantiation(plan))) not in started:
                    started.add(key)
                    pool.submit(backend.prepare, [plan])
