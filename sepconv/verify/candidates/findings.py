"""Turns a failure into a finding: the smallest case that has it, confirmed in a new process."""

from collections.abc import Sequence

from sepconv.verify.candidates.report import Finding
from sepconv.verify.candidates.scripts import command_script, trials_script
from sepconv.verify.candidates.serve import Setup
from sepconv.verify.candidates.shrinking import shrink
from sepconv.verify.candidates.space import Space, case_of, elements_of
from sepconv.verify.candidates.trial import FATAL, Failure, Trial
from sepconv.verify.candidates.worker import Worker

# Shrinking is bounded by work and not by time, so that a seed gives the same case everywhere.
_BUDGET = 300
_NEW_PROCESS_COST, _SANITIZED_PROCESS_COST, _STREAM_COST = 40, 300, 15
_ELEMENTS_PER_COST = 2**25
_NOT_SHRUNK = ("hang", "refused own case", "compile error", "out of memory")


class Investigator:
    def __init__(
        self, space: Space, setup: Setup, options: Sequence[str], notes: list[str]
    ) -> None:
        """`options` would repeat the run on the command line."""
        self._space, self._setup, self._options, self._notes = space, setup, options, notes

    def finding(self, worker: Worker, trial: Trial | None, failure: Failure) -> Finding:
        """The trial is the last that the worker ran, or None if the import failed."""
        if trial is None or failure.kind in _NOT_SHRUNK or trial.check.endswith("timing"):
            return self._finding([trial] if trial else [], failure)
        earlier = worker.history[:-1]
        small, small_failure = self._shrink(worker, trial, failure)
        if trial.check == "sanitize":  # a new process under the sanitizer takes too long
            return self._finding([small], small_failure, trial, failure)

        # A candidate may keep state, so that the fault needs a case before it.
        attempts = [[small], [trial], [*earlier[:1], trial], [*earlier[-1:], trial]]
        for trials in {repr(it): it for it in attempts}.values():
            worker.stop()
            *_, outcome = map(worker.run, trials)
            if isinstance(outcome, Failure) and outcome.kind == failure.kind:
                return self._finding(trials, outcome, trial, failure)
        self._notes.append(
            f"The {failure.kind} did not show again in a new process. It depends on chance or on "
            "many earlier calls, so its script repeats the whole run."
        )
        return self.of_whole_run(failure, trial)

    def of_whole_run(self, failure: Failure, trial: Trial | None = None) -> Finding:
        script = command_script(self._setup, self._options)
        return Finding(failure.kind, failure.message, trial, failure.map, failure.details, script)

    def _shrink(self, worker: Worker, trial: Trial, failure: Failure) -> tuple[Trial, Failure]:
        budget, latest, is_cut_short = _BUDGET, failure, False

        def still_fails(smaller: Trial) -> bool:
            nonlocal budget, latest, is_cut_short
            if budget <= 0:
                is_cut_short = True
                return False
            outcome = worker.run(smaller)
            budget -= _STREAM_COST if smaller.check == "stream" else 1
            budget -= elements_of(case_of(self._space.problem, smaller)) // _ELEMENTS_PER_COST
            if not isinstance(outcome, Failure):
                return False
            if smaller.check == "sanitize":
                budget -= _SANITIZED_PROCESS_COST
            elif outcome.kind in FATAL:
                budget -= _BUDGET if outcome.kind == "hang" else _NEW_PROCESS_COST
            if outcome.kind == failure.kind:
                latest = outcome
            return outcome.kind == failure.kind

        small = shrink(self._space, trial, still_fails)
        if is_cut_short:
            self._notes.append(f"Shrinking the {failure.kind} was costly, and stopped early.")
        return small, latest

    def _finding(
        self,
        trials: Sequence[Trial],
        failure: Failure,
        found_in: Trial | None = None,
        found: Failure | None = None,
    ) -> Finding:
        case = trials[-1] if trials else None
        origin = (found_in, found.map) if found and found_in != case else (None, None)
        script = trials_script(self._setup, trials)
        return Finding(
            failure.kind, failure.message, case, failure.map, failure.details, script, *origin
        )
