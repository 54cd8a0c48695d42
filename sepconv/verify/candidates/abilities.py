"""What a candidate may lack without failing, and the trial that asks for each."""

from dataclasses import replace

import torch

from sepconv.verify.candidates.trial import FATAL, Failure, Trial

GRAPH = "graph capture"
_TYPES = ("float32", "float16", "bfloat16", "float64")


def ability_trials(probe: Trial, dtype: torch.dtype, on_gpu: bool) -> dict[str, Trial]:
    """The probe is a case that passed, in the problem's own type."""
    own_type = str(dtype).removeprefix("torch.")
    trials = {name: replace(probe, dtype=name) for name in _TYPES if name != own_type}
    trials["channels-last"] = replace(probe, channels_last=True)
    trials["a second input size"] = replace(probe, check="new size")
    trials["backward"] = replace(probe, check="backward")
    if on_gpu:
        trials[GRAPH] = replace(probe, check="graph")  # last: it may ruin the process
    return trials


def is_inability(name: str, failure: Failure) -> bool:
    """Whatever it raises, a candidate that gives no answer has given no wrong one."""
    is_loud = failure.kind in ("exception", "compile error", "out of memory")
    return is_loud or (name == GRAPH and failure.kind in FATAL)
