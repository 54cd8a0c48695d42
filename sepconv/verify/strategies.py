"""Hypothesis strategies for convolution calls. Sizes cross the tile boundaries of every kernel."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from hypothesis import strategies as st

from sepconv.activations import ACTIVATIONS
from sepconv.errors import UnsupportedError
from sepconv.padding import padding_of
from sepconv.plan import DeviceLimits, Kernel
from sepconv.problem import Operator
from sepconv.request import Operands, Options
from sepconv.tiling import ring
from sepconv.variants import VARIANTS
from sepconv.variants.variant import TUNED_TYPES
from sepconv.verify.cases import Case, Data
from sepconv.verify.check import plans_for
from sepconv.verify.oracle import EXACT_ACTIVATIONS
from sepconv.verify.storage import GRADIENT_KINDS, VIEW_KINDS, Placement

MAX_MULTIPLY_ADDS = 8_000_000  # keeps a case well under a second on the emulator
MAX_ELEMENTS = 120_000


class DrawnAxis(NamedTuple):
    size: int
    taps: int
    stride: int
    padding: int
    dilation: int


def _mostly(usual: Sequence[int], rare: Sequence[int]) -> st.SearchStrategy[int]:
    repeats = math.ceil(4 * len(rare) / len(usual))
    return st.sampled_from([*usual] * repeats + [*rare])


SIZES = st.one_of(st.integers(1, 20), st.sampled_from([4, 8, 16, 24, 33, 40, 65, 72, 130, 264]))
LARGE_SIZES = st.sampled_from([28, 32, 33, 38, 56, 75])
FEW_CHANNELS = st.one_of(st.integers(1, 9), st.sampled_from([2, 4, 8, 16, 24, 33, 58, 72, 249]))
MANY_CHANNELS = st.one_of(st.integers(1, 40), st.sampled_from([8, 16, 64, 65, 136, 249, 280, 520]))
WIDE_CHANNELS = st.sampled_from([256, 200, 232])
RING_CHANNELS = st.sampled_from([32, 40, 64, 72, 88, 136])
RING_FILTERS = ((5, 5), (5, 5), (7, 7), (3, 7), (5, 3), (4, 4), (6, 5))
RING_VIEWS = ("dense", "aligned_slice", "crop", "transposed")
MULTIPLIERS = _mostly([1], [2, 3])


@st.composite
def filter_axes(draw: st.DrawFn, sizes: st.SearchStrategy[int], same: bool) -> DrawnAxis:
    taps = draw(_mostly([1, 3, 3, 2, 5, 7], [4, 6, 9, 13, 21, 31]))
    stride = 1 if same else draw(_mostly([1, 1, 2], [3, 4, 5, 40]))
    dilation = draw(_mostly([1], [2, 2, 3, 12, 36, 70]))
    span = (taps - 1) * dilation + 1
    size = draw(sizes)
    padding = draw(_mostly([0, 1, span // 2], [2, 3, min(span + 1, 12)]))
    return DrawnAxis(size, taps, stride, max(padding, -((size - span) // 2)), dilation)


@st.composite
def placements(draw: st.DrawFn) -> dict[str, Placement]:
    """Half of the cases are plain tensors, which the tuned paths need; in the rest, anything."""
    channels_last = draw(st.booleans())
    if not draw(st.booleans()):
        return {name: Placement(channels_last) for name in ("input", "residual")}
    kinds = st.sampled_from(VIEW_KINDS)
    return {
        name: Placement(channels_last ^ bool(draw(_mostly([0], [1]))), draw(kinds))
        for name in Operands._fields
    }


def grad_placements() -> st.SearchStrategy[Placement | None]:
    """For an output gradient. None is dense in the output's layout, which the tuned paths need."""
    return st.none() | st.builds(Placement, st.booleans(), st.sampled_from(GRADIENT_KINDS))


def wanted_gradients(case: Case) -> st.SearchStrategy[frozenset[str]]:
    names = list(case.shapes())
    return st.just(frozenset(names)) | st.frozensets(st.sampled_from(names), min_size=1)


@st.composite
def cases(
    draw: st.DrawFn,
    operator: Operator,
    dtypes: Sequence[torch.dtype] = TUNED_TYPES,
    data_kinds: Sequence[Data] = ("normal", "integers", "non_finite"),
) -> Case:
    data = draw(st.sampled_from(data_kinds))
    activations = st.none() | st.sampled_from(
        EXACT_ACTIVATIONS if data == "integers" else [*ACTIVATIONS]
    )
    same = operator != "pointwise" and bool(draw(_mostly([0], [1])))
    sizes = draw(st.sampled_from([SIZES, LARGE_SIZES]))
    axes = (
        sizes.map(lambda n: DrawnAxis(n, 1, 1, 0, 1))
        if operator == "pointwise"
        else filter_axes(sizes, same)
    )
    size, taps, stride, padding, dilation = zip(draw(axes), draw(axes), strict=True)
    channels = draw(FEW_CHANNELS if operator == "depthwise" else MANY_CHANNELS)
    sides: Any = padding
    if operator != "pointwise" and draw(_mostly([0], [1])):
        shifts = [draw(st.integers(-side, side)) for side in padding]
        sides = tuple(
            (side - shift, side + shift) for side, shift in zip(padding, shifts, strict=True)
        )
    options = Options(
        stride, "same" if same else sides, dilation, draw(activations), draw(activations)
    )
    return _affordable(
        Case(
            operator,
            (draw(st.integers(1, 3)), channels, *size),
            taps,
            multiplier=1 if operator == "pointwise" else draw(MULTIPLIERS),
            out_channels=1 if operator == "depthwise" else draw(MANY_CHANNELS),
            options=options,
            extras=draw(
                st.frozensets(st.sampled_from(["depthwise_bias", "pointwise_bias", "residual"]))
            ),
            dtype=draw(st.sampled_from(dtypes)),
            tf32=draw(st.booleans()),
            placements=draw(placements()),
            data=data,
            seed=draw(st.integers(0, 2**16)),
            small_device=draw(st.booleans()),
            plain_instructions=operator != "depthwise" and bool(draw(_mostly([0], [1]))),
        )
    )


@st.composite
def ring_cases(draw: st.DrawFn, drawn: st.SearchStrategy[Case]) -> Case:
    """Depthwise cases moved within the narrow bounds of the ring kernels."""
    case = draw(drawn)
    taps = draw(st.sampled_from(RING_FILTERS))
    stride = draw(st.sampled_from([(1, 1), (1, 1), (1, 1), (2, 2), (2, 2), (2, 1), (1, 2)]))
    padding = [(draw(st.integers(0, it)), draw(st.integers(0, it))) for it in taps]
    size = [
        max(draw(st.integers(1, 24)), it - sum(sides))
        for it, sides in zip(taps, padding, strict=True)
    ]
    kind = draw(st.sampled_from(RING_VIEWS))
    case = replace(
        case,
        input_shape=(draw(st.integers(1, 5)), draw(RING_CHANNELS), size[0], size[1]),
        filter_size=taps,
        multiplier=1,
        options=case.options._replace(
            stride=stride, padding=(padding[0], padding[1]), dilation=(1, 1)
        ),
        placements={**case.placements, "input": Placement(True, kind)},
    )
    return _affordable(case)


def cases_reaching(
    variant: str, operator: Operator, kernel: Kernel, path: str | None, limits: DeviceLimits
) -> st.SearchStrategy[Case]:
    """The cases that a variant runs with this kernel, along one of its paths."""

    def reaches(case: Case) -> bool:
        (plan,) = plans_for(case, variant, limits)
        return plan.kernel == kernel and (path is None or path in plan.paths)

    drawn = cases_for(variant, operator, limits)
    if path == "relay":  # too few cases would be this wide by chance
        drawn = st.builds(_widened, drawn, WIDE_CHANNELS, WIDE_CHANNELS)
    if kernel == ring.KERNEL:
        drawn = ring_cases(drawn)
    return drawn.filter(reaches)


def _widened(case: Case, channels: int, out_channels: int) -> Case:
    """With dense weights, on a whole Hopper GPU."""
    batch, _, height, width = case.input_shape
    placements = {name: it for name, it in case.placements.items() if name != "pointwise_weight"}
    case = replace(case, input_shape=(batch, channels, height, width), out_channels=out_channels)
    case = replace(case, tf32=True, small_device=False, plain_instructions=False)
    return _affordable(replace(case, placements=placements))


def cases_for(variant: str, operator: Operator, limits: DeviceLimits) -> st.SearchStrategy[Case]:
    """The cases within a variant's stated limits."""

    def is_accepted(case: Case) -> bool:
        try:
            plans_for(case, variant, limits)
        except UnsupportedError:
            return False
        return True

    if variant not in VARIANTS:
        return cases(operator)
    drawn = cases(operator, VARIANTS[variant].dtypes)
    return drawn if VARIANTS[variant].limit is None else drawn.filter(is_accepted)


def _affordable(case: Case) -> Case:
    """Halves the largest dimension, padding it to fit the filter, until the case is quick."""
    while not is_quick(case):
        shape = list(case.input_shape)
        weights = (8, 0.1 if case.operator != "depthwise" else 1, 1, 1)  # the batch goes first
        axis = max(range(4), key=lambda i: (shape[i] - 1) * weights[i])
        if shape[axis] == 1:
            return replace(case, options=case.options._replace(padding="same", stride=(1, 1)))
        shape[axis] //= 2
        options = case.options
        if not isinstance(options.padding, str) and axis >= 2:
            padding, i = list(padding_of(options, case.filter_size)), axis - 2
            span = (case.filter_size[i] - 1) * options.dilation[i] + 1
            missing = max(0, span - shape[axis] - sum(padding[i]))
            padding[i] = (padding[i][0] + missing // 2, padding[i][1] + missing - missing // 2)
            options = options._replace(padding=(padding[0], padding[1]))
        case = replace(case, input_shape=(shape[0], shape[1], shape[2], shape[3]), options=options)
    return case


def is_quick(case: Case) -> bool:
    batch, _, height, width = case.output_shape
    pixels, channels = batch * height * width, case.input_shape[1] * case.multiplier
    multiply_adds = pixels * channels * (4 * math.prod(case.filter_size) + case.out_channels)
    elements = max(math.prod(case.input_shape), pixels * max(channels, case.out_channels))
    return multiply_adds <= MAX_MULTIPLY_ADDS and elements <= MAX_ELEMENTS
