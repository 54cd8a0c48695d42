"""Which of a call's outputs are wrong, as a few lines of text."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from sepconv.verify.oracle import Expected, wrong_elements

_MAX_ROWS, _MAX_COLUMNS, _MAX_RANGES = 24, 64, 8


@dataclass(frozen=True)
class WrongMap:
    shape: tuple[int, ...]
    wrong: int
    nans: int  # among the wrong ones
    first: str
    images: str
    channels: str
    cell: tuple[int, int]  # the rows and columns behind each character
    picture: tuple[str, ...]

    @property
    def summary(self) -> str:
        return f"{self.wrong} of {math.prod(self.shape)} outputs are wrong; {self.first}"

    def lines(self) -> list[str]:
        cell = "an output pixel" if self.cell == (1, 1) else "{}x{} pixels".format(*self.cell)
        return [
            f"Output {'x'.join(map(str, self.shape))}: "
            f"wrong in images {self.images} and channels {self.channels}.",
            f"A character is {cell}, over all images and channels: # all wrong, + some, . none.",
            *self.picture,
        ]


def map_wrong(actual: Tensor, parts: Iterable[tuple[slice, slice, Expected]]) -> WrongMap | None:
    """None if every output is right. The parts are those of `expect_in_parts`."""
    batch, channels, height, width = actual.shape
    planes = torch.zeros(batch, channels, dtype=torch.bool)
    pixels = torch.zeros(height, width, dtype=torch.int64)
    first, nans = "", 0
    for images, rows, expected in parts:
        part = actual[images, :, rows].detach().to(expected.values.device)
        wrong = wrong_elements(part, expected)
        if not wrong.any():
            continue
        planes[images] |= wrong.flatten(2).any(2).cpu()
        pixels[rows] += wrong.sum((0, 1)).cpu()
        nans += int((wrong & part.isnan()).sum())
        first = first or _first(wrong, part, expected, images.start, rows.start)
    if not first:
        return None
    cell = math.ceil(height / _MAX_ROWS), math.ceil(width / _MAX_COLUMNS)
    return WrongMap(
        tuple(actual.shape),
        int(pixels.sum()),
        nans,
        first,
        _ranges(planes.any(1).tolist()),
        _ranges(planes.any(0).tolist()),
        cell,
        _picture(pixels > 0, pixels < batch * channels, cell),
    )


def _first(wrong: Tensor, actual: Tensor, expected: Expected, image: int, row: int) -> str:
    n, c, h, w = where = tuple(wrong.nonzero()[0].tolist())
    return (
        f"the first, at {(image + n, c, row + h, w)}, is {float(actual[where]):.9g} instead of "
        f"{float(expected.values[where]):.9g} +- {float(expected.bound[where]):.2g}"
    )


def _picture(has_wrong: Tensor, has_right: Tensor, cell: tuple[int, int]) -> tuple[str, ...]:
    masks = torch.stack([has_wrong, has_right]).float()
    wrong, right = F.max_pool2d(masks, cell, ceil_mode=True).long()
    return tuple("".join(".+#"[it] for it in row) for row in (wrong * (2 - right)).tolist())


def _ranges(marks: Sequence[bool]) -> str:
    """Such as '0-3, 7'."""
    runs = [list(run) for marked, run in groupby(range(len(marks)), marks.__getitem__) if marked]
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(texts[:_MAX_RANGES] + ["..."] * (len(texts) > _MAX_RANGES))
