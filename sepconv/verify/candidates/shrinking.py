"""Shrinks a failing trial, one knob at a time.

Hypothesis's shrinker can start only from a case that it drew, which the problem's own is not.
"""

from collections.abc import Callable
from dataclasses import replace

from sepconv.verify.candidates.space import Knobs, Space, least
from sepconv.verify.candidates.trial import Trial

_TRIED_IN_TURN = 4  # a fault of odd or even sizes has no threshold for bisection to find


def shrink(space: Space, trial: Trial, still_fails: Callable[[Trial], bool]) -> Trial:
    """A trial that fails, and that does not if any one knob is turned down."""
    best, tried = space.knobs_of(trial), set()

    def trial_of(knobs: Knobs) -> Trial:
        shaped = space.trial_of(knobs)
        return replace(trial, input_shape=shaped.input_shape, arguments=shaped.arguments)

    def accept(changes: Knobs) -> bool:
        nonlocal best
        knobs = {**best, **changes}
        if knobs == best or (key := tuple(knobs.values())) in tried:
            return False
        tried.add(key)
        if space.case_of(knobs) is None or not still_fails(trial_of(knobs)):
            return False
        best = knobs
        return True

    def least_size() -> Knobs:
        return dict(zip(("height", "width"), space.least_size(best) or (1, 1), strict=True))

    def lower(knob: str) -> None:
        low = least_size().get(knob, least(knob))
        if any(accept({knob: it}) for it in range(low, min(low + _TRIED_IN_TURN, best[knob]))):
            return
        low += _TRIED_IN_TURN
        while low < best[knob]:
            middle = (low + best[knob]) // 2
            if not accept({knob: middle}):
                low = middle + 1

    # Long strides first, since each step that crashes costs a new process.
    if not accept({knob: least(knob) for knob in best}):
        accept({"batch": 1, **least_size()})
        accept({it: 1 for it in ("batch", "in_channels", "out_channels") if it in best})
    earlier = None
    while earlier != best:
        earlier = best
        for knob in earlier:
            lower(knob)
    return trial_of(best)
