"""Carries out a trial, in the process that holds the candidate."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from sepconv.problem_file import load_problem
from sepconv.python_file import importing_beside
from sepconv.verify.candidates.backward import check_backward
from sepconv.verify.candidates.candidate import Candidate
from sepconv.verify.candidates.run import Run
from sepconv.verify.candidates.streams import check_graph, check_stream
from sepconv.verify.candidates.timing import time_candidate
from sepconv.verify.candidates.tracing import trace_weights
from sepconv.verify.candidates.trial import FATAL, Check, Failure, Passed, Refusal, Trial
from sepconv.verify.candidates.values import check_new_size, check_values
from sepconv.verify.candidates.weights import Traces

__all__ = ["Trial", "check_trial", "reproduce"]


def _call_once(run: Run) -> None:
    run.call()


_CHECKS: dict[Check, Callable[[Run], Passed | None]] = {
    "values": check_values,
    "new size": check_new_size,
    "stream": check_stream,
    "backward": check_backward,
    "graph": check_graph,
    "sanitize": _call_once,
    "timing": partial(time_candidate, in_graph=True),
    "eager timing": partial(time_candidate, in_graph=False),
}
_OF_ANY_MATCHING = (*FATAL, "wrong shape", "wrong type", "out of memory")
_OF_UNLOADED_WEIGHTS = ("wrong values", "missing weights")


@torch.no_grad()
def check_trial(candidate: Candidate, trial: Trial) -> Passed:
    """Raises a Refusal, or the Failure of the matching of weights that comes closest."""
    try:
        return _check_matchings(candidate, trial, {})
    except Failure as failure:
        may_help = failure.kind in _OF_UNLOADED_WEIGHTS
        if not (may_help and (traces := trace_weights(candidate, trial))):
            raise
        untraced = Failure(*failure.args)
    try:
        return _check_matchings(candidate, trial, traces)
    except Failure as failure:
        if untraced.kind == "missing weights" or _distance(failure) <= _distance(untraced):
            raise
    raise untraced


def _check_matchings(candidate: Candidate, trial: Trial, traces: Traces) -> Passed:
    failures: list[Failure] = []
    choices = 1
    while len(failures) < choices:
        run = Run(candidate, trial, traces, choice=len(failures))
        choices = run.choices
        try:
            passed = _CHECKS[trial.check](run) or Passed()
            return replace(passed, weights={it: slot.name for it, slot in run.matching.items()})
        except Failure as failure:
            if choices == 1 or failure.kind in _OF_ANY_MATCHING:
                raise
            failures.append(Failure(*failure.args))  # its traceback would hold on to the tensors
        del run
    raise min(failures, key=_distance)


def _distance(failure: Failure) -> tuple[bool, int]:
    """A wrong matching gives plain wrong values, nearly everywhere."""
    return failure.kind == "wrong values", failure.map.wrong if failure.map else 0


def reproduce(candidate: str | Path, problem: str | Path, device: str, *trials: Trial) -> None:
    """Runs the trials in this process, where a debugger can follow. Raises what the last does."""
    with importing_beside(Path(candidate)):
        loaded = Candidate(Path(candidate), load_problem(Path(problem)), torch.device(device))
        for trial in trials[:-1]:
            with suppress(Refusal):
                check_trial(loaded, trial)
        for trial in trials[-1:]:
            check_trial(loaded, trial)
