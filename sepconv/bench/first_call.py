"""Prints the milliseconds that a workload's first call takes in this process."""

import sys
import time

import torch

from sepconv.bench.workloads import select_workloads
from sepconv.verify.cases import call_public_function


def first_call_ms(name: str) -> float:
    (workload,) = select_workloads([name])
    operands = workload.with_batch(1).operands("float32/nchw", "cuda")
    torch.cuda.synchronize()
    start = time.perf_counter()
    call_public_function(operands, workload.case.options, "auto")
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start)


if __name__ == "__main__":
    print(first_call_ms(sys.argv[1]))
