"""Decides what a candidate is asked, in which order, and what the answers mean."""

import re
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from sepconv.problem_file import ProblemFile, load_problem
from sepconv.verify.candidates import yardsticks
from sepconv.verify.candidates.abilities import GRAPH, ability_trials, is_inability
from sepconv.verify.candidates.devices import chosen_device, has_gpu_kernel, sign_of_needing_gpu
from sepconv.verify.candidates.draws import plan_trials, small_own_trial
from sepconv.verify.candidates.findings import Investigator
from sepconv.verify.candidates.report import Refused, Report, Time
from sepconv.verify.candidates.run import LARGE_ELEMENTS
from sepconv.verify.candidates.sanitizer import SanitizedWorker, find_sanitizer
from sepconv.verify.candidates.serve import Setup
from sepconv.verify.candidates.space import Space, case_of, elements_of
from sepconv.verify.candidates.trial import (
    CannotVerify,
    Failure,
    Outcome,
    Passed,
    Refusal,
    Trial,
)
from sepconv.verify.candidates.worker import Limits, Worker

DEFAULT_CASES = 150
_SEARCH_SECONDS = 30  # for the default cases
_CPU_ELEMENTS = 2**21  # float64 convolutions are slow there
_GPU_NEIGHBOUR_ELEMENTS = 2**29
_SANITIZED_CASES = 60


@dataclass(frozen=True)
class Settings:
    device: str | None = None  # "cuda" or "cpu"; by default the GPU if there is one
    seed: int = 0
    cases: int | None = None  # by default DEFAULT_CASES, as far as time allows
    limits: Limits = field(default_factory=Limits)
    sanitize: bool = False
    bench: bool = False


def verify_candidate(candidate: Path, problem: Path, settings: Settings) -> Report:
    """Raises CannotVerify or ProblemFileError for what is not the candidate's fault."""
    if not candidate.is_file():
        raise CannotVerify(f"{candidate} is not a file")
    device = chosen_device(settings.device)
    for option in ("sanitize", "bench"):
        if getattr(settings, option) and device != "cuda":
            raise CannotVerify(f"--{option} needs a CUDA GPU")
    if settings.sanitize:
        find_sanitizer()
    reference = load_problem(problem)
    if settings.bench:
        yardsticks.config_of(reference.dtype)

    setup = Setup(candidate.absolute(), problem.absolute(), device)
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    report = Report(str(candidate), str(problem), reference.operator, name, settings.seed)
    if device == "cpu" and has_gpu_kernel(candidate):
        report.notes.append("The file has a GPU kernel, which a run on the CPU does not check.")
    with Worker(setup, settings.limits) as worker, suppress(_Over):
        _Verification(reference, setup, settings, report, worker).carry_out()
    return report


class _Over(Exception):
    """Nothing more can be learnt."""


class _Verification:
    def __init__(
        self, problem: ProblemFile, setup: Setup, settings: Settings, report: Report, worker: Worker
    ) -> None:
        self._setup, self._settings, self._report, self._worker = setup, settings, report, worker
        self._space = Space(problem)
        self._on_gpu = setup.device == "cuda"
        self._count = settings.cases or DEFAULT_CASES
        self._passed: list[Trial] = []
        options = ["--seed", str(settings.seed), "--cases", str(self._count)]
        options += ["--sanitize"] * settings.sanitize
        self._investigator = Investigator(self._space, setup, options, report.notes)

    def carry_out(self) -> None:
        if isinstance(loading := self._worker.load(), Failure):
            self._fail(None, loading)
        self._search()
        own = self._own_case()
        probe = self._probe() or own
        if self._on_gpu:
            self._streams(probe, own)
        if probe:
            self._abilities(probe)
        self._worker.stop()
        if (self._settings.sanitize or self._settings.bench) and not own:
            self._report.notes.append("It fails the problem's own case: no sanitizer or timing.")
        if self._settings.sanitize and own:
            self._sanitize(own)
        if self._settings.bench and own:
            self._bench(own)

    def _search(self) -> None:
        """Until the first failure."""
        report, settings = self._report, self._settings
        most = _GPU_NEIGHBOUR_ELEMENTS if self._on_gpu else LARGE_ELEMENTS
        trials = plan_trials(self._space, self._count, settings.seed, most)
        refusals: dict[str, Refused] = {}
        deadline = None
        for trial in trials:
            if settings.cases is None and deadline and time.monotonic() > deadline:
                report.notes.append(
                    f"Only {report.cases_tried} of {len(trials)} cases fitted in "
                    f"{_SEARCH_SECONDS} s; --cases sets a number with no such limit."
                )
                return
            outcome = self._worker.run(trial)
            deadline = deadline or time.monotonic() + _SEARCH_SECONDS  # the first may build
            if self._is_too_large(trial, outcome):
                continue
            report.cases_tried += 1
            if isinstance(outcome, Failure):
                self._fail(trial, outcome)
                return
            if isinstance(outcome, Refusal):
                alike = re.sub(r"\d+", "", str(outcome))
                refusals.setdefault(alike, Refused(str(outcome), trial)).cases += 1
                report.refusals = sorted(refusals.values(), key=lambda it: -it.cases)
            else:
                report.cases_passed += 1
                self._note_pass(trial, outcome)

    def _note_pass(self, trial: Trial, outcome: Passed) -> None:
        self._passed.append(trial)
        self._report.weights = dict(outcome.weights) | self._report.weights
        for name in self._space.varied:
            values = self._report.passed_with.setdefault(name, [])
            if trial.arguments[name] not in values:
                values[:] = sorted([*values, trial.arguments[name]])

    def _own_case(self) -> Trial | None:
        """Returns it if it passes. It is cut only as far as the device demands."""
        space, report, seed = self._space, self._report, self._settings.seed
        whole = trial = space.trial_of(space.own, seed)
        while not self._on_gpu and self._elements(trial) > _CPU_ELEMENTS:
            if (smaller := space.halved(space.knobs_of(trial))) is None:
                break
            trial = space.trial_of(smaller, seed)
        outcome = self._worker.run(trial)
        if isinstance(outcome, Refusal) and trial != whole:
            self._stop_if_gpu_is_needed(Failure("refused own case", str(outcome)))
            outcome = self._worker.run(trial := whole)
        while self._is_too_large(trial, outcome) and trial.input_shape[0] > 1:
            knobs = space.knobs_of(trial)
            trial = space.trial_of({**knobs, "batch": knobs["batch"] // 2}, seed)
            outcome = self._worker.run(trial)

        if trial != whole:
            why = "memory ran out" if self._on_gpu else "it is too large for a CPU"
            report.notes.append(f"The problem's own case ({whole}) was cut, since {why}.")
        if isinstance(outcome, Passed):
            report.own_case = f"passed ({trial})"
            self._note_pass(trial, outcome)
            return trial
        report.own_case = f"{'refused' if isinstance(outcome, Refusal) else 'failed'} ({trial})"
        if isinstance(outcome, Refusal):
            outcome = Failure("refused own case", str(outcome))
        self._fail(trial, outcome)
        return None

    def _probe(self) -> Trial | None:
        """A small case that passed, with enough pixels and channels for a layout to matter."""
        small = small_own_trial(self._space, self._settings.seed)
        if small in self._passed and small and small.input_shape[1] > 1:
            return small
        fitting = [it for it in self._passed if self._elements(it) <= LARGE_ELEMENTS]
        return max(fitting, key=lambda it: min(it.input_shape[1:]), default=None)

    def _streams(self, probe: Trial | None, own: Trial | None) -> None:
        """On several cases, since each may take another of the candidate's kernels."""
        first = probe or small_own_trial(self._space, self._settings.seed)
        for trial in {str(it): it for it in (first, *self._passed[-3:], own) if it}.values():
            outcome = self._worker.run(on_side := replace(trial, check="stream"))
            if isinstance(outcome, Failure):
                # A case that never passed may fail here for the reason that is already known.
                is_news = trial in self._passed and outcome.kind != "out of memory"
                if is_news or outcome.kind == "wrong stream":
                    self._fail(on_side, outcome)
                return

    def _abilities(self, probe: Trial) -> None:
        trials = ability_trials(probe, self._space.problem.dtype, self._on_gpu)
        if self._elements(probe) > _CPU_ELEMENTS:
            del trials["backward"], trials["a second input size"]
            self._report.notes.append(
                "Backward and a second input size were not tried, since no small case passed."
            )
        for name, trial in trials.items():
            outcome = self._worker.run(trial)
            if isinstance(outcome, Passed):
                self._report.abilities.append(name)
            elif isinstance(outcome, Refusal) or is_inability(name, outcome):
                self._report.missing_abilities[name] = str(outcome)
            else:
                self._fail(trial, outcome)

    def _sanitize(self, own: Trial) -> None:
        # The smallest first, since the sanitizer ends the process at a fault.
        chosen = [it for it in self._passed if it != own][:_SANITIZED_CASES]
        trials = [
            replace(it, check="sanitize") for it in [*sorted(chosen, key=self._elements), own]
        ]
        with SanitizedWorker(self._setup, self._settings.limits) as worker:
            for trial in trials:
                outcome = worker.run(trial)
                if isinstance(outcome, Failure):
                    self._fail(trial, outcome, worker)
                    return
                self._report.sanitized_cases += isinstance(outcome, Passed)
            if unplaced := worker.finish():
                self._report.failures.append(self._investigator.of_whole_run(unplaced))

    def _bench(self, own: Trial) -> None:
        report = self._report
        if report.failures:
            report.notes.append("A candidate that fails is not timed.")
            return
        in_graph = GRAPH in report.abilities
        outcome = self._worker.run(
            trial := replace(own, check="timing" if in_graph else "eager timing")
        )
        if isinstance(outcome, Failure) and outcome.kind != "out of memory":
            self._fail(trial, outcome)
            return
        self._worker.stop()
        how = "replays of a CUDA graph" if in_graph else "eager calls, since it cannot be captured"
        if isinstance(outcome, Passed):
            report.times.append(Time("candidate", round(outcome.time_us or 0, 2), how))
        else:
            report.times.append(Time("candidate", None, str(outcome)))
        try:
            report.times += yardsticks.measure_yardsticks(case_of(self._space.problem, own))
        except torch.OutOfMemoryError:
            report.notes.append("Memory ran out before the peer and sepconv were timed.")

    def _fail(self, trial: Trial | None, failure: Failure, worker: Worker | None = None) -> None:
        """Reports the first failure of each kind."""
        self._stop_if_gpu_is_needed(failure)
        if all(it.kind != failure.kind for it in self._report.failures):
            finding = self._investigator.finding(worker or self._worker, trial, failure)
            self._report.failures.append(finding)
        self._worker.stop()  # its state may have been damaged
        if trial is None or failure.kind in ("hang", "compile error"):
            raise _Over

    def _stop_if_gpu_is_needed(self, failure: Failure) -> None:
        if self._on_gpu or self._passed:
            return
        if sign := sign_of_needing_gpu(self._setup.candidate, failure):
            raise CannotVerify(
                f"{self._report.candidate} needs a CUDA GPU, and ran without one: {sign}"
            )

    def _is_too_large(self, trial: Trial, outcome: Outcome) -> bool:
        is_out = isinstance(outcome, Failure) and outcome.kind == "out of memory"
        return is_out and self._elements(trial) > LARGE_ELEMENTS

    def _elements(self, trial: Trial) -> int:
        return elements_of(case_of(self._space.problem, trial))
