"""One thread per output."""

import torch

from sepconv.arguments import index_type, pack_call, pack_grid, problem_constants
from sepconv.plan import DeviceLimits, Kernel, Plan
from sepconv.problem import Problem
from sepconv.tiling.arithmetic import ceil_div
from sepconv.variants.variant import TUNED_TYPES, Variant

DEPTHWISE = Kernel("naive_depthwise", "naive_depthwise.cu", "NaiveDepthwise")
POINTWISE = Kernel("naive_pointwise", "naive_pointwise.cu", "NaivePointwise")
THREADS = 256


def plan(problem: Problem, device: DeviceLimits) -> Plan:
    outputs = problem.output.elements
    return Plan(
        DEPTHWISE if problem.depthwise else POINTWISE,
        problem_constants(problem) | {"Index": index_type(outputs), "kThreads": THREADS},
        blocks=ceil_div(outputs, THREADS),
        threads=THREADS,
        shared_bytes=0,
        arguments=pack_call(problem) + pack_grid(*problem.output.shape),
    )


VARIANT = Variant(
    "naive",
    {"depthwise": (DEPTHWISE,), "pointwise": (POINTWISE,)},
    plan,
    dtypes=(*TUNED_TYPES, torch.float64),
)
