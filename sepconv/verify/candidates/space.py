"""The cases that a problem's Model admits, as a few integers that can be drawn and shrunk."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from sepconv.classify import operator_of
from sepconv.describe import axes_of
from sepconv.errors import ProblemFileError
from sepconv.problem_file import Layer, ProblemFile
from sepconv.request import Options
from sepconv.verify.candidates.trial import Trial
from sepconv.verify.cases import Case

GEOMETRY = ("kernel_size", "stride", "padding", "dilation")
_RECOGNISED = (
    "in_channels",
    "out_channels",
    *(name + axis for name in GEOMETRY for axis in ("", "_h", "_w")),
    "bias",
)
_ROOMY = 2**20  # an image size that every filter fits

# A knob is an input size or a constructor argument. An argument that is a pair has two, and a
# depthwise layer's out_channels is "multiplier".
Knobs = dict[str, int]


def least(knob: str) -> int:
    return 0 if knob.startswith(("padding", "bias")) else 1


def stages_of(problem: ProblemFile) -> tuple[str, ...]:
    return ("depthwise", "pointwise") if problem.operator == "separable" else (problem.operator,)


def case_of(problem: ProblemFile, trial: Trial) -> Case:
    """What the problem's Model computes in a trial."""
    layers = problem.layers_for(trial.arguments, trial.input_shape)
    if len(layers) != len(problem.layers) or not _are_of_kind(layers, problem):
        raise ProblemFileError(f"{problem.path}: Model is not {problem.operator} for {trial}")
    first, last = layers[0], layers[-1]
    stages = stages_of(problem)
    return Case(
        problem.operator,
        trial.input_shape,
        first.kernel_size,
        multiplier=1 if stages == ("pointwise",) else first.out_channels // first.in_channels,
        out_channels=1 if stages == ("depthwise",) else last.out_channels,
        options=Options() if stages == ("pointwise",) else first.options,
        extras=frozenset(f"{it}_bias" for it, by in zip(stages, layers, strict=True) if by.bias),
        dtype=problem.dtype,
    )


def _are_of_kind(layers: Sequence[Layer], problem: ProblemFile) -> bool:
    first, last = layers[0], layers[-1]
    is_pointwise = operator_of(last.in_channels, last.groups, last.kernel_size, last.options)
    return (problem.operator == "pointwise" or first.groups == first.in_channels) and (
        problem.operator == "depthwise" or is_pointwise == "pointwise"
    )


def elements_of(case: Case) -> int:
    return max(math.prod(case.input_shape), math.prod(case.output_shape))


class Space:
    def __init__(self, problem: ProblemFile) -> None:
        self.problem = problem
        own = problem.arguments
        recognised = [name for name in own if name in _RECOGNISED and _is_integral(own[name])]
        # An argument that Model ignores has no meaning that a candidate could get wrong.
        self.varied = [name for name in recognised if self._has_effect(name)]
        # These stay equal to in_channels, as a candidate may assume that they are.
        self._followers = [
            name
            for name in ("groups", "out_channels")
            if "in_channels" in self.varied
            and name not in self.varied
            and own.get(name) == own["in_channels"]
        ]
        self._has_multiplier = (
            problem.operator == "depthwise"
            and "out_channels" in self.varied
            and own["out_channels"] % problem.input_shape[1] == 0
        )
        self.own = self.knobs_of(Trial(problem.input_shape, own))

    def _has_effect(self, name: str) -> bool:
        problem, value = self.problem, self.problem.arguments[name]
        other: Any = not value
        if name != "bias":
            pair = isinstance(value, Sequence)
            other = [2 * it or 1 for it in value] if pair else 2 * value or 1
        try:
            return problem.layers_for({name: other}, problem.input_shape) != problem.layers
        except ProblemFileError:
            return True

    def knobs_for(self, argument: str) -> list[str]:
        if argument == "out_channels" and self._has_multiplier:
            return ["multiplier"]
        value = self.problem.arguments[argument]
        if isinstance(value, Sequence):
            return [f"{argument}[{index}]" for index in range(len(value))]
        return [argument]

    def knobs_of(self, trial: Trial) -> Knobs:
        batch, channels, height, width = trial.input_shape
        knobs: Knobs = {}
        for name in self.varied:
            value = trial.arguments[name]
            values = value if isinstance(value, Sequence) else [value]
            knobs.update(zip(self.knobs_for(name), map(int, values), strict=True))
        if self._has_multiplier:
            knobs["multiplier"] //= channels
        return {"batch": batch, **knobs, "height": height, "width": width}

    def trial_of(self, knobs: Mapping[str, int], seed: int = 0) -> Trial:
        channels = knobs.get("in_channels", self.problem.input_shape[1])
        arguments: dict[str, Any] = {}
        for name, own in self.problem.arguments.items():
            if name in self._followers:
                arguments[name] = channels
            elif name == "out_channels" and self._has_multiplier:
                arguments[name] = channels * knobs["multiplier"]
            elif name in self.varied:
                values = [knobs[it] for it in self.knobs_for(name)]
                plain: Any = list if isinstance(own, list) else tuple
                convert = bool if name == "bias" else int
                arguments[name] = plain(values) if isinstance(own, Sequence) else convert(*values)
        return Trial((knobs["batch"], channels, knobs["height"], knobs["width"]), arguments, seed)

    def case_of(self, knobs: Mapping[str, int]) -> Case | None:
        """None if Model itself refuses it."""
        try:
            return case_of(self.problem, self.trial_of(knobs))
        except ProblemFileError:
            return None

    def least_size(self, knobs: Mapping[str, int]) -> tuple[int, int] | None:
        """The smallest height and width that the filter fits, or None if Model refuses any."""
        case = self.case_of({**knobs, "height": _ROOMY, "width": _ROOMY})
        if case is None:
            return None
        axes = axes_of((0, 0), case.filter_size, case.options)
        height, width = (max(1, it.span() - it.padded_size) for it in axes)
        return height, width

    def halved(self, knobs: Mapping[str, int]) -> Knobs | None:
        """With half the batch, or else half the longer side; None if neither can be cut."""
        if knobs["batch"] > 1:
            return {**knobs, "batch": knobs["batch"] // 2}
        limits = dict(zip(("height", "width"), self.least_size(knobs) or (1, 1), strict=True))
        side = max(limits, key=lambda it: knobs[it] - limits[it])
        spare = knobs[side] - limits[side]
        return {**knobs, side: limits[side] + spare // 2} if spare > 0 else None


def _is_integral(value: object) -> bool:
    is_pair = isinstance(value, (tuple, list)) and len(value) == 2
    return all(isinstance(it, int) for it in (value if is_pair else [value]))  # type: ignore[attr-defined]
