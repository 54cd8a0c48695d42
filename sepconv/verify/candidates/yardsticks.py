"""The times that a candidate's stands beside, taken in a process that it cannot have touched."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from sepconv.bench.floor import floor_us
from sepconv.bench.measure import check, if_it_fits, timed, timed_peer
from sepconv.bench.results import Measurement
from sepconv.bench.timing import measure_bandwidth, rotation
from sepconv.bench.workloads import CONFIGS, Workload
from sepconv.reference import convolve_with_pytorch
from sepconv.request import Operands
from sepconv.verify.candidates.report import Time
from sepconv.verify.candidates.trial import CannotVerify
from sepconv.verify.cases import Case, call_public_function
from sepconv.verify.check import backend_of


def config_of(dtype: torch.dtype) -> str:
    config = f"{str(dtype).removeprefix('torch.')}/nchw"
    if config not in CONFIGS:
        raise CannotVerify(f"--bench takes float32, float16 or bfloat16, not {dtype}")
    return config


def measure_yardsticks(case: Case) -> list[Time]:
    """The peer, `auto` and the floor."""
    workload, config = Workload("", "", case), config_of(case.dtype)
    limits = backend_of(torch.device("cuda")).limits
    problem = workload.problem(config, limits.has_tensor_cores)
    floor = floor_us(problem, measure_bandwidth(), limits.architecture)
    torch.cuda.empty_cache()
    inputs = rotation(workload.operands(config, "cuda"), problem)

    def eager(operands: Operands) -> Tensor:
        return convolve_with_pytorch(operands, case.options)

    def auto() -> Measurement:
        calls = [partial(call_public_function, it, case.options, "auto") for it in inputs]
        return timed(calls, check(inputs[0], case.options, "auto"))

    peers: dict[str, Callable[[Operands], Tensor]] = {"eager PyTorch": eager}
    if workload.has_steps_to_fuse:
        peers["torch.compile"] = torch.compile(eager, dynamic=False)
    times = []
    for name, peer in peers.items():
        measured = if_it_fits(partial(timed_peer, [partial(peer, it) for it in inputs]))
        times.append(Time("peer", measured.us, measured.failure or name))
    ours = if_it_fits(auto)
    return [
        min(times, key=lambda it: it.us or float("inf")),
        Time("sepconv auto", ours.us, ours.failure or ", ".join(ours.kernels)),
        Time("floor", round(floor, 2), "the least that memory and arithmetic allow"),
    ]
