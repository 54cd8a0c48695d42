"""The times that a candidate's stands beside, taken in a process that it cannot have touched."""

import torch

from sepconv.bench.floor import floor_us
from sepconv.bench.measure import measure_peers, measure_variant
from sepconv.bench.timing import measure_bandwidth, rotation
from sepconv.bench.workloads import CONFIGS, Workload
from sepconv.verify.candidates.report import Time
from sepconv.verify.candidates.trial import CannotVerify
from sepconv.verify.cases import Case
from sepconv.verify.check import backend_of

_PEERS = {"eager": "eager PyTorch", "compile": "torch.compile"}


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
    times = [
        Time("peer", measured.us, measured.failure or _PEERS[name])
        for name, measured in measure_peers(workload, inputs).items()
    ]
    ours = measure_variant(inputs, case.options, "auto")
    return [
        min(times, key=lambda it: it.us or float("inf")),
        Time("sepconv auto", ours.us, ours.failure or ", ".join(ours.kernels)),
        Time("floor", round(floor, 2), "the least that memory and arithmetic allow"),
    ]
