"""Integer helpers for tile rules."""

WARP_SIZE = 32
SCHEDULERS = 4  # of a multiprocessor
SECTOR_BYTES = 32  # the least that is fetched from global memory


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def power_of_two_at_least(value: int) -> int:
    return 1 << (value - 1).bit_length()


def largest_divisor(value: int, at_most: int) -> int:
    return next(d for d in range(max(1, min(value, at_most)), 0, -1) if value % d == 0)


def even_share(total: int, at_most: int) -> int:
    """The size of the fewest equal parts, none above `at_most`, that cover `total`."""
    return ceil_div(total, ceil_div(total, max(1, at_most)))
