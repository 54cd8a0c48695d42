"""The forms that zero padding takes, and how each reaches a kernel or PyTorch."""

from collections.abc import Sequence
from typing import Any, SupportsIndex

from sepconv.request import Options, Padding, PairLike, Sides, integer, per_axis

PaddingLike = PairLike | Sequence[Sequence[SupportsIndex]] | str


def read_padding(padding: Any, axes: int = 2) -> Padding:
    """A user's padding. It stays a (before, after) pair for each axis only if the sides differ."""
    if isinstance(padding, str):
        return padding
    if not has_sides(padding):
        return per_axis("padding", padding, axes)
    if len(padding) != axes or not all(_is_sequence(axis) and len(axis) == 2 for axis in padding):
        form = "((left, right),)" if axes == 1 else "((top, bottom), (left, right))"
        raise RuntimeError(f"padding by sides must be {form}, but got {padding}")
    sides = tuple((integer("padding", a), integer("padding", b)) for a, b in padding)
    _check_not_negative(sides, padding)
    is_even = all(before == after for before, after in sides)
    return tuple(before for before, _ in sides) if is_even else sides


def has_sides(padding: object) -> bool:
    return isinstance(padding, (tuple, list)) and len(padding) > 0 and _is_sequence(padding[0])


def padding_of(options: Options, filter_size: Sequence[int]) -> Sides:
    """(before, after) for each axis."""
    padding = options.padding
    if padding == "valid":
        return ((0, 0),) * len(filter_size)
    if padding == "same":
        if any(step != 1 for step in options.stride):
            raise RuntimeError(f"padding='same' needs stride 1, but got {options.stride}")
        totals = [(taps - 1) * d for taps, d in zip(filter_size, options.dilation, strict=True)]
        return tuple((total // 2, total - total // 2) for total in totals)
    if isinstance(padding, str):
        raise RuntimeError(f"padding must be 'same', 'valid' or integers, but got {padding!r}")
    sides: Sides = padding if has_sides(padding) else tuple((side, side) for side in padding)
    _check_not_negative(sides, padding)
    return sides


def split_for_pytorch(sides: Sides) -> tuple[tuple[int, ...], list[int]]:
    """The even padding that PyTorch's convolutions take, and the rest, as F.pad takes it."""
    even = tuple(min(before, after) for before, after in sides)
    rest = tuple((before - n, after - n) for (before, after), n in zip(sides, even, strict=True))
    return even, in_pad_order(rest)


def in_pad_order(sides: Sides) -> list[int]:
    """F.pad starts at the last axis."""
    return [side for axis in reversed(sides) for side in axis]


def _check_not_negative(sides: Sides, given: object) -> None:
    if any(before < 0 or after < 0 for before, after in sides):
        raise RuntimeError(f"padding must not be negative, but got {given}")


def _is_sequence(value: object) -> bool:
    return isinstance(value, (tuple, list))
