"""PyTorch's rules for memory layouts. They also hold for symbolic sizes."""

from collections.abc import Sequence

Shape = tuple[int, int, int, int]


def dense_strides(shape: Sequence[int], channels_last: bool) -> Shape:
    _, channels, height, width = shape
    if channels_last:
        return height * width * channels, 1, width * channels, channels
    return channels * height * width, height * width, width, 1


def with_height(shape: Sequence[int], strides: Sequence[int]) -> tuple[Shape, Shape]:
    """The shape and strides that `unsqueeze(2)` gives a tensor of a 1-D call."""
    (batch, channels, length), (image, channel, step) = shape, strides
    return (batch, channels, 1, length), (image, channel, length * step, step)


def without_height(values: Sequence[int]) -> tuple[int, ...]:
    return values[0], values[1], values[3]


def suggests_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether strides grow in the order C, W, H, N. Ambiguous tensors count as NCHW."""
    reach = strides[1]
    if reach == 0:
        return False
    for axis in (1, 3, 2, 0):
        if shape[axis] == 0 or strides[axis] < reach or (axis == 0 and reach == strides[1]):
            return False
        reach = strides[axis] * shape[axis]
    return True
