"""Times a candidate as the benchmark times a variant, and then checks what it computed."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from sepconv.bench.timing import rotation, time_on_device, timing_of
from sepconv.describe import describe
from sepconv.request import Operands
from sepconv.verify.candidates.run import Run
from sepconv.verify.candidates.trial import Passed
from sepconv.verify.candidates.values import expect_right, first_answer

_EAGER_PASSES = 11


def time_candidate(run: Run, in_graph: bool) -> Passed:
    first_answer(run)
    operands = Operands(run.input, **run.weights)
    problem = describe(operands, run.case.options, tf32=True)
    # The run's own input goes last, so that its output is the one that is left.
    inputs = [it.input for it in reversed(rotation(operands, problem))]
    latest: list[object] = []

    def call(input: Tensor) -> object:
        latest[:] = [run.model(input)]
        return latest[0]

    calls = [partial(call, input) for input in inputs]
    with run.candidate.running("the timed calls"):
        calls[0]()
        run.fill(run.input)  # no output that lies in memory is right any more
        latest.clear()
        time_us = time_on_device(calls).median_us if in_graph else _time_eagerly(calls)
    expect_right(run, run.as_output(latest.pop()), "in the last timed call")
    run.fill(run.input)
    expect_right(run, run.call(), "after the timing")
    return Passed(time_us=time_us)


def _time_eagerly(calls: Sequence[Callable[[], object]]) -> float:
    """For a candidate that cannot be captured. The host's time counts wherever it is longer."""
    samples = []
    for _ in range(_EAGER_PASSES):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        outputs = [call() for call in calls]
        end.record()
        torch.cuda.synchronize()
        del outputs
        samples.append(1000 * start.elapsed_time(end) / len(calls))
    return timing_of(samples).median_us
