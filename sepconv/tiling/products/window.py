"""A fused block's box of outputs, and the window of kernels/staged_window.cuh under it."""

import math
from typing import NamedTuple

from sepconv.arguments import pack_grid, pack_ints
from sepconv.plan import Constants
from sepconv.problem import VECTOR_BYTES, Problem
from sepconv.tensor_map import BOX_ALIGNMENT, MAX_BOX_SIDE, MapAxis, TensorMap, map_tensor
from sepconv.tiling.arithmetic import ceil_div, round_up
from sepconv.tiling.patch import Patch
from sepconv.tiling.products.block import WORD_BYTES, Block


class Box(NamedTuple):
    images: int
    rows: int
    cols: int

    def counts(self, problem: Problem) -> tuple[int, int, int]:
        """The boxes along the batch, the height and the width."""
        batch, _, height, width = problem.output.shape
        return ceil_div(batch, self.images), ceil_div(height, self.rows), ceil_div(width, self.cols)


class Window:
    """Pitches are in elements."""

    NO_ARGUMENTS = pack_grid(1, 1, 1, 1) + pack_ints(*[0] * 6)

    def __init__(self, problem: Problem, block: Block, patch: Patch) -> None:
        assert problem.depthwise is not None
        self._problem, self._depthwise, self._patch = problem, problem.depthwise, patch
        self._channels = block.chunk_channels
        self._is_planar = problem.input.is_planar
        if self._is_planar:
            self._vector = patch.load_vector(problem)
            self._lead = -problem.depthwise.cols.padding[0] % self._vector
        else:
            aligned = problem.input.vector_along(1, problem.element_bytes)
            self._vector = aligned if problem.multiplier == 1 else 1
            self._lead = 0
        is_wide = self._vector * problem.element_bytes > WORD_BYTES
        most = 1 if problem.multiplier > 1 else 8 if is_wide else 16
        self._strip_channels = math.gcd(most, self._channels)
        # The choice rests on the tensor alone, so that every box shares one build.
        takes_vectors = self._vector * problem.element_bytes == VECTOR_BYTES
        may_be_bulk = block.copies_in_bulk and takes_vectors and problem.multiplier == 1
        self._is_bulk = may_be_bulk and self._map(1, 1, self._vector) is not None

    def extent(self, box: Box) -> tuple[int, int]:
        rows, cols = self._depthwise.rows.span(box.rows), self._depthwise.cols.span(box.cols)
        if not self._is_planar:
            return rows, cols
        vectors = ceil_div(self._lead + cols, self._vector)
        return rows, (vectors | 1 if self._is_bulk else vectors) * self._vector

    def tensor_map(self, box: Box) -> TensorMap | None:
        return self._map(box.images, *self.extent(box)) if self._is_bulk else None

    def bulk_row(self, box: Box) -> int:
        """The bytes of a plane that a bulk copy takes at a time, or 0."""
        return self.extent(box)[1] * self._problem.element_bytes * self._is_planar * self._is_bulk

    @property
    def copy_bytes(self) -> int:
        return 0 if self._is_bulk else self._vector * self._problem.element_bytes

    def read_run(self, box: Box) -> int:
        """The bytes that lie together in a plane."""
        rows, cols = self.extent(box)
        rows = rows if box.cols >= self._problem.output.shape[3] else 1
        return rows * cols * self._problem.element_bytes * self._is_planar

    def patch_loads(self) -> int:
        """The words that a patch reads, and the values that it converts."""
        patch, size = self._patch, self._problem.element_bytes
        rows, cols = self._depthwise.rows.span(patch.rows), self._depthwise.cols.span(patch.cols)
        vector = self._vector if self._is_planar else 1
        words = ceil_div(self._lead + cols, vector) * ceil_div(vector * size, WORD_BYTES)
        return rows * words + patch.lanes * (self._depthwise.taps + rows * cols * (size == 2))

    def allows(self, box: Box) -> bool:
        return not self._is_bulk or max(box.images, *self.extent(box)) <= MAX_BOX_SIDE

    def stage_bytes(self, box: Box) -> int:
        filters = self._channels * (1 + self._depthwise.taps) * self._problem.element_bytes
        return round_up(filters, BOX_ALIGNMENT) + round_up(self.input_bytes(box), BOX_ALIGNMENT)

    def input_bytes(self, box: Box) -> int:
        image, channel, _ = self._pitches(box)
        return max(self._channels * channel, box.images * image) * self._problem.element_bytes

    def constants(self) -> Constants:
        weight, bias, size = (
            self._depthwise.weight,
            self._depthwise.bias,
            self._problem.element_bytes,
        )
        aligned = math.gcd(weight.alignment // size, weight.elements)
        return {
            "kPlanarWindow": self._is_planar,
            "kCopyVector": self._vector,
            "kCopyLead": self._lead,
            "kStripChannels": self._strip_channels,
            "kHasMultiplier": self._problem.multiplier > 1,
            "kTapVector": aligned if weight.is_dense_nchw else 1,
            "kBiasVector": bias.vector_along(0, size) if bias else 1,
        }

    def arguments(self, box: Box) -> bytes:
        """A WindowLayout"""
        rows, cols = self.extent(box)
        if self._is_planar:
            strips = (
                box.images,
                self._channels // self._strip_channels,
                rows,
                cols // self._vector,
            )
        else:
            strips = (box.images, self._channels // self._vector, 1, cols)
        return pack_grid(*strips) + pack_ints(
            rows, cols, *self._pitches(box), self.input_bytes(box)
        )

    def _map(self, images: int, rows: int, cols: int) -> TensorMap | None:
        input, extents = self._problem.input, (images, self._channels, rows, cols)
        order = (3, 1, 2, 0) if self._is_planar else (1, 3, 2, 0)
        axes = [MapAxis(input.shape[i], input.strides[i], extents[i]) for i in order]
        return map_tensor("input", self._problem, input, axes, as_factor=False)

    def _pitches(self, box: Box) -> tuple[int, int, int]:
        """Of an image, a channel and a row"""
        rows, cols = self.extent(box)
        if not self._is_planar:
            return rows * cols * self._channels, 1, cols * self._channels
        # Threads lie along the channels, so an odd number of loads apart they use different banks.
        if self._is_bulk:
            return rows * self._channels * cols, cols, self._channels * cols
        load = max(self._vector, WORD_BYTES // self._problem.element_bytes)
        return rows * cols, (ceil_div(box.images * rows * cols, load) | 1) * load, cols
