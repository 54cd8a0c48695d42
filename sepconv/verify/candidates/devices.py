"""Which device a check runs on, and what a run on the CPU cannot say about a CUDA candidate."""

import re
from pathlib import Path

import torch

from sepconv.verify.candidates.trial import CannotVerify, Failure

_ASKS_FOR_GPU = re.compile(r"cuda|gpu|nvidia|active driver", re.IGNORECASE)
_LACKS_TOOLKIT = re.compile(r"(\bcuda\w*\.h|\bnvcc): (No such file|(command )?not found)")


def chosen_device(name: str | None) -> str:
    if name == "cuda" and not torch.cuda.is_available():
        raise CannotVerify("--device cuda needs a CUDA GPU, and there is none")
    return name or ("cuda" if torch.cuda.is_available() else "cpu")


def has_gpu_kernel(candidate: Path) -> bool:
    return re.search(rb"__global__|triton\.jit", candidate.read_bytes()) is not None


def sign_of_needing_gpu(candidate: Path, failure: Failure) -> str | None:
    """What shows that a failure on the CPU is for want of a GPU, or None."""
    is_loud = failure.kind in ("refused own case", "exception", "CUDA error")
    if is_loud and _ASKS_FOR_GPU.search(failure.message):
        return failure.message
    if is_loud and "_get_cuda_arch_flags" in failure.details:  # a bare IndexError
        return "load_inline found no GPU to build for"
    if failure.kind == "compile error" and (missing := _LACKS_TOOLKIT.search(failure.details)):
        return f"its build needs the CUDA toolkit ({missing[0]})"
    if failure.kind == "unwritten output" and has_gpu_kernel(candidate):
        return "its kernel wrote nothing"  # and nothing read the launch's status
    return None
