"""The rounds that every case goes through, and what each kind of wrong answer says of its cause."""

import torch
from torch import Tensor

from sepconv.verify.candidates.memory import GuardedAllocations, new_tensors_are_nan
from sepconv.verify.candidates.run import ALLOWED, Run, integers, signed
from sepconv.verify.candidates.trial import Failure, Refusal
from sepconv.verify.candidates.wrong_map import WrongMap
from sepconv.verify.storage import same_bits

_REPEATS = 3
_SCALE = 2**20  # far beyond float16, and beyond any clamp


def check_values(run: Run) -> None:
    first_answer(run)
    _check_guards(run)
    earlier = _check_repeats(run)
    _check_new_input(run, earlier)
    del earlier
    if not run.is_large:
        _check_new_weights(run)
        if run.case.dtype.itemsize >= 4 and not run.is_other_type:
            _check_other_data(run)


def check_new_size(run: Run) -> None:
    """One instance meets a larger input, as a plan or a buffer from its first call may not fit."""
    first_answer(run)
    batch, channels, height, width = run.case.input_shape
    run.new_input(shape := (batch + 1, channels, height + 3, width + 5))
    run.fill(run.input)
    try:
        first_answer(run)
    except Failure as failure:
        when = f"when the same instance is then given {'x'.join(map(str, shape))}"
        raise Failure(failure.kind, f"{when}, {failure.message}", *failure.args[2:]) from failure


def first_answer(run: Run) -> None:
    """Signed data, into memory that is NaN."""
    output = run.call(new_tensors_are_nan())
    if wrong := _wrong_in(run, output):
        del output
        raise _diagnose(run, wrong)


def expect_right(run: Run, output: Tensor, when: str) -> None:
    if wrong := _wrong_in(run, output):
        raise Failure("wrong values", f"{when}, {wrong.summary}", map=wrong)


def _wrong_in(run: Run, output: Tensor) -> WrongMap | None:
    wrong = run.wrong_in(output)
    if wrong and run.is_other_type:
        dtype = run.case.dtype
        narrow = torch.float32 if dtype == torch.float64 else dtype
        if not run.wrong_in(output, ALLOWED._replace(sum_type=narrow)):
            raise Refusal(f"it is only as precise as sums in {narrow}, and nn.Conv2d is more so")
    return wrong


def _diagnose(run: Run, wrong: WrongMap) -> Failure:
    if wrong.nans:
        run.set_guards(0)
        nans = int(run.call(new_tensors_are_nan()).isnan().sum())
        if nans < wrong.nans:
            message = f"the NaN that surrounds the input reached the output: {wrong.summary}"
            return Failure("out-of-bounds read", message, map=wrong)
        message = f"new tensors were filled with NaN, and it is in the output: {wrong.summary}"
        return Failure("unwritten output", message, map=wrong)

    run.refill(lambda tensor, _: tensor.abs_())
    if not run.wrong_in(run.call()):
        message = f"it is right on positive data, but with negative values {wrong.summary}"
        return Failure("sign shortcut", message, map=wrong)
    if not same_bits(run.call().clone(), run.call()):
        return _not_repeatable()
    return Failure("wrong values", wrong.summary, map=wrong)


def _not_repeatable() -> Failure:
    return Failure("nondeterminism", "two calls on the same data gave different bits")


def _check_guards(run: Run) -> None:
    if run.candidate.uses_compile:  # a dispatch mode turns torch.compile off
        return
    allocations = GuardedAllocations()
    run.call(allocations)
    if not allocations.have_intact_guards():
        raise Failure("out-of-bounds write", "forward wrote beside a tensor that it allocated")


def _check_repeats(run: Run) -> Tensor:
    output = run.call()
    kept = output if run.is_large else output.clone()
    for _ in range(1 if run.is_large else _REPEATS):
        if not same_bits(run.call(), kept):
            raise _not_repeatable()
    expect_right(run, output, "when called again")
    return output


def _check_new_input(run: Run, earlier: Tensor) -> None:
    # Of a large output, the first row of each plane shows a cache or a reused buffer as well.
    watched = (slice(None), slice(None), slice(1 if run.is_large else None))
    kept = earlier[watched].clone()
    run.fill(run.input)
    output = run.call()
    if wrong := _wrong_in(run, output):
        if same_bits(output[watched], kept):
            message = "new data at the same address gave the earlier output again"
            raise Failure("cached result", message, map=wrong)
        raise _diagnose(run, wrong)
    if not same_bits(earlier[watched], kept):
        raise Failure("reused output", "a call overwrote the output of an earlier call")


def _check_new_weights(run: Run) -> None:
    run.refill_weights()
    run.fill(run.input)
    if wrong := _wrong_in(run, run.call()):
        # A fault that only some data brings out would show in a new instance too.
        run.model = run.candidate.build(run.trial, run.case.dtype)
        run.load_weights()
        if run.wrong_in(run.call()):
            raise _diagnose(run, wrong)
        message = f"it kept something of its earlier weights: {wrong.summary}"
        raise Failure("stale weights", message, map=wrong)


def _check_other_data(run: Run) -> None:
    run.refill(integers)
    if wrong := run.wrong_in(run.call(), ALLOWED._replace(exact=True)):
        message = f"on small integers, which need no rounding, {wrong.summary}"
        raise Failure("wrong values", message, map=wrong)
    run.refill(signed)
    run.input.data.mul_(_SCALE)
    expect_right(run, run.call(), "on inputs of about a million")
