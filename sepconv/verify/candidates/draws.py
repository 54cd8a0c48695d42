"""Which trials a candidate meets. The sizes and filters are those of the property tests."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import product

from hypothesis import assume
from hypothesis import strategies as st

from sepconv.verify import strategies
from sepconv.verify.candidates.space import GEOMETRY, Knobs, Space, elements_of
from sepconv.verify.candidates.trial import Trial
from sepconv.verify.sampling import sample

_AXIS_FIELDS = dict(zip(GEOMETRY, ("taps", "stride", "padding", "dilation"), strict=True))
_OWN_ARGUMENTS_SHARE, _ONE_ARGUMENT_SHARE = 0.15, 0.3
_USUAL_FILTERS, _USUAL_STRIDES = (3, 5, 7), (1, 2)
_MANY_IMAGES = 67
_BEYOND_A_BLOCK = 1031  # a block has at most 1024 threads


@st.composite
def trials(draw: st.DrawFn, space: Space, varied: Collection[str] | None = None) -> Trial:
    """Small cases that Model accepts. Of its arguments, those in `varied` are drawn, or any."""
    if varied is None:
        varied = [name for name in space.varied if draw(st.sampled_from([True, True, False]))]
    sizes = draw(st.sampled_from([strategies.SIZES, strategies.LARGE_SIZES]))
    rows, cols = (draw(strategies.filter_axes(sizes, same=False)) for _ in range(2))
    knobs = {**space.own, "batch": draw(st.integers(1, 3))}
    for knob in (it for name in varied for it in space.knobs_for(name)):
        if field := next((to for name, to in _AXIS_FIELDS.items() if knob.startswith(name)), None):
            knobs[knob] = getattr(cols if knob.endswith(("_w", "[1]")) else rows, field)
        else:
            knobs[knob] = draw(_values_of(knob, space))

    least = space.least_size(knobs)
    assume(least is not None)
    assert least is not None
    # A size below the filter's would always give one output, so it counts from there.
    for side, size, smallest in zip(("height", "width"), (rows, cols), least, strict=True):
        knobs[side] = size.size if size.size >= smallest else smallest + size.size - 1
    quick: Knobs | None = knobs
    while quick and (case := space.case_of(quick)) and not strategies.is_quick(case):
        quick = space.halved(quick)
    assume(quick and case)
    assert quick is not None
    return space.trial_of(quick)


def _values_of(knob: str, space: Space) -> st.SearchStrategy[int]:
    if knob == "bias":
        return st.sampled_from([0, 1])
    if knob == "multiplier":
        return st.sampled_from([1, 2, 3])
    is_depthwise = space.problem.operator == "depthwise"
    return strategies.FEW_CHANNELS if is_depthwise else strategies.MANY_CHANNELS


def small_own_trial(space: Space, seed: int) -> Trial | None:
    """The problem's own arguments on a small input whose sizes all differ."""
    height, width = space.least_size(space.own) or (1, 1)
    knobs = {**space.own, "batch": 2, "height": height + 8, "width": width + 11}
    return space.trial_of(knobs, seed) if space.case_of(knobs) else None


def plan_trials(space: Space, count: int, seed: int, most_elements: int) -> list[Trial]:
    """Up to `count` distinct trials, those nearest to the problem first.

    Drawing all arguments at once would leave nothing for a candidate that takes few of them.
    """
    small = small_own_trial(space, seed)
    planned = [small] if small else []
    planned += _neighbours(space, small, most_elements)
    shares: list[tuple[list[str] | None, float]] = [([], _OWN_ARGUMENTS_SHARE)]
    shares += [([name], _ONE_ARGUMENT_SHARE / len(space.varied)) for name in space.varied]
    shares.append((None, 2))  # it fills the rest, though some draws repeat
    distinct = {str(trial): trial for trial in planned}
    for varied, share in shares:
        if len(distinct) < count and (examples := int(count * share)):
            distinct |= {str(it): it for it in sample(trials(space, varied), examples, seed)}
    chosen = list(distinct.values())[:count]
    return [replace(trial, seed=seed + index) for index, trial in enumerate(chosen)]


def _neighbours(space: Space, small: Trial | None, most_elements: int) -> list[Trial]:
    """What no seed may miss: each argument changed alone, odd and extreme sizes, usual layers."""
    own, changed = space.own, []
    start = space.knobs_of(small) if small else own
    for knob in (it for name in space.varied for it in space.knobs_for(name)):
        changed.append({**start, knob: 1 - own[knob] if knob == "bias" else own[knob] + 1})
    changed.append({**own, "batch": 3, "height": 67, "width": 131})
    changed.append({**own, "batch": 2, "height": own["height"] + 1, "width": own["width"] + 3})
    changed += [*_extremes(space), *_usual_layers(start)]
    cases = zip(changed, map(space.case_of, changed), strict=True)
    return [space.trial_of(it) for it, case in cases if case and elements_of(case) <= most_elements]


def _extremes(space: Space) -> Iterator[Knobs]:
    """One size is large and the image is small, so that each is quick."""
    height, width = space.least_size(space.own) or (1, 1)
    small = {**space.own, "batch": 1, "height": height + 1, "width": width + 2}
    yield {**small, "batch": _MANY_IMAGES}
    for knob in ("height", "width", "in_channels", "out_channels"):
        if knob in small:
            yield {**small, knob: small[knob] + _BEYOND_A_BLOCK}


def _usual_layers(start: Knobs) -> Iterator[Knobs]:
    """Kernels have special paths for these, and a draw seldom hits all of a layer's arguments."""
    for taps, stride in product(_USUAL_FILTERS, _USUAL_STRIDES):
        layer = dict(zip(GEOMETRY, (taps, stride, taps // 2, 1), strict=True))
        yield start | {it: layer[name] for name in GEOMETRY for it in start if it.startswith(name)}
