"""Into how many blocks the images and rows of the same channels are split."""

from typing import NamedTuple

from sepconv.plan import DeviceLimits, Plan
from sepconv.tiling.arithmetic import ceil_div
from sepconv.tiling.gradients.problem import Backward

# Partial sums as a share of the input and the output. They are freed before a separate input
# gradient is allocated, and then cost only traffic.
WORKSPACE_SHARE, BRIEF_WORKSPACE_SHARE = 0.04, 0.125
# PyTorch's allocator may round a block of over 1 MiB up by as much again, and a step must still
# need no more than this share beyond PyTorch's.
ALLOCATOR_ROUNDING, ROUNDED_WORKSPACE_SHARE = 2**20, 0.05
MAX_WAVES = 4
BLOCK_STEPS = 1  # what a block's start and its sum cost, in steps
TAIL_SHARE = 0.15  # of a block's time; blocks drift apart, and the last ones run alone


class Split(NamedTuple):
    plan: Plan
    splits: int  # each leaves partial sums of every weight and bias gradient


def count_splits(
    backward: Backward,
    device: DeviceLimits,
    steps: int,
    blocks_each: int,
    resident: int,
    is_even: bool = False,
) -> int:
    """`steps` are shared out. Each split takes `blocks_each`, and a multiprocessor `resident`.

    Blocks whose work `is_even` are fastest as a single wave.
    """
    wave, most = resident * device.multiprocessors, steps
    if backward.wanted.weight:
        most = _workspace_bytes(backward) // (4 * backward.filter_sums)

    def filling(waves: int) -> int:
        return ceil_div(steps, ceil_div(steps, max(1, min(most, waves * wave // blocks_each))))

    def duration(splits: int) -> float:
        each = ceil_div(steps, splits)
        return ceil_div(splits * blocks_each, wave) * (each + BLOCK_STEPS) + TAIL_SHARE * each

    if is_even:
        return filling(1)
    return min(map(filling, range(1, MAX_WAVES + 1)), key=duration)


def _workspace_bytes(backward: Backward) -> int:
    moved = backward.forward.bytes_moved
    if not backward.wanted.input:
        return int(BRIEF_WORKSPACE_SHARE * moved)
    unrounded = max(ALLOCATOR_ROUNDING, ROUNDED_WORKSPACE_SHARE * moved - ALLOCATOR_ROUNDING)
    return int(min(WORKSPACE_SHARE * moved, unrounded))
