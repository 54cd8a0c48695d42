"""Times the contenders for one problem, and decides whether one replaces the rules' choice."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from sepconv.bench.timing import Timing, time_on_device
from sepconv.errors import BuildError, EmulatorFault
from sepconv.request import Operands, Options
from sepconv.runtime import Backend
from sepconv.tuning.contenders import Contender, Convolve
from sepconv.verify.oracle import Arithmetic, assert_matches_in_parts
from sepconv.verify.storage import GUARD_ELEMENTS, GuardedOutputs

Timer = Callable[[Contender, Sequence[Callable[[], object]]], Timing]

MIN_GAIN = 0.03  # over and above the spread of the timings
REMATCH_ROUNDS = 3  # the best of many timings is partly luck, so it must win again, in turns
PYTHON_CALL_US = 12  # about what an eager call costs the host
BUDGET_MS = 3
WRONG = "wrong result"


def time_on_gpu(contender: Contender, calls: Sequence[Callable[[], object]]) -> Timing:
    calls[0]()
    try:
        return time_on_device(calls, BUDGET_MS)
    finally:
        torch.cuda.empty_cache()  # a graph's memory is not reused until it is released


@dataclass
class Trial:
    contender: Contender
    us: float | None = None
    failure: str | None = None


class Verdict(NamedTuple):
    trials: list[Trial]  # the first is the rules' choice
    winner: Contender
    us: float
    rules_us: float

    @property
    def keeps_rules(self) -> bool:
        return self.winner is self.trials[0].contender


@dataclass
class Contest:
    inputs: Sequence[Operands]
    options: Options
    backend: Backend
    timer: Timer

    def decide(self, contenders: Sequence[Contender], check_all: bool) -> Verdict:
        rules, *others = contenders
        self._time(rules)  # the GPU has been idle, and its clock may be low
        rules_us = self._time(rules).median_us
        trials = [Trial(rules, rules_us), *map(self._trial, others)]
        if check_all:
            for trial in trials:
                trial.failure = trial.failure or self._mismatch(trial.contender)

        def cost(trial: Trial) -> float:
            assert trial.us is not None
            # Device time that is won with more calls is lost again if the host cannot keep up.
            calls = trial.contender.python_calls
            return max(trial.us, calls * PYTHON_CALL_US if calls > rules.python_calls else 0)

        for trial in sorted((it for it in trials[1:] if not it.failure), key=cost):
            is_promising = cost(trial) <= rules_us * (1 - MIN_GAIN)
            if not (is_promising and (times := self._rematch(trial.contender, rules))):
                break
            trial.failure = None if check_all else self._mismatch(trial.contender)
            if not trial.failure:
                return Verdict(trials, trial.contender, *times)
        return Verdict(trials, rules, rules_us, rules_us)

    def _trial(self, contender: Contender) -> Trial:
        try:
            return Trial(contender, self._time(contender).median_us)
        except BuildError as error:
            return Trial(contender, failure=f"did not build: {error}")

    def _rematch(self, challenger: Contender, rules: Contender) -> tuple[float, float] | None:
        """The times of the two, if the challenger's worst is clearly below the rules' best."""
        rounds = [(self._time(challenger), self._time(rules)) for _ in range(REMATCH_ROUNDS)]
        new, old = ([timing.median_us for timing in side] for side in zip(*rounds, strict=True))
        noise = statistics.median(first.spread + second.spread for first, second in rounds)
        if max(new) > min(old) * (1 - MIN_GAIN - noise):
            return None
        return statistics.median(new), statistics.median(old)

    def _time(self, contender: Contender) -> Timing:
        convolve = self._load(contender)
        return self.timer(contender, [partial(convolve, operands) for operands in self.inputs])

    def _mismatch(self, contender: Contender) -> str | None:
        """Compares every element with the float64 result."""
        convolve, pointwise = self._load(contender), contender.problem.pointwise
        launches = sum(step.plan is not None for step in contender.steps)
        arithmetic = Arithmetic(
            tf32=pointwise is not None and pointwise.tf32, stepwise=launches < len(contender.steps)
        )
        try:
            # Reused memory could still hold the right answer where a kernel writes nothing.
            with GuardedOutputs(GUARD_ELEMENTS) as outputs:
                output = convolve(self.inputs[0])
            outputs.assert_guards_intact(launches)
            assert_matches_in_parts(output, self.inputs[0], self.options, arithmetic)
        except (AssertionError, EmulatorFault) as mismatch:
            return f"{WRONG}: {mismatch}"
        return None

    def _load(self, contender: Contender) -> Convolve:
        return contender.load(self.backend, self.options)
