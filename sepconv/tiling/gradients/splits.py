"""Into how many blocks the images and rows of the same channels are split."""

from typing import NamedTuple

from sepconv.plan import DeviceLimits, Plan
from sepconv.tiling.arithmetic import ceil_div
from sepconv.tiling.gradients.problem import Backward

# Partial sums as a share of the input and the output. They are freed before a separate input
# gradient is allocated, and then cost only traffic.
WORKSPACE_SHARE, BRIEF_WORKSPACE_SHARE = 0.04, 0.125


class Split(NamedTuple):
    plan: Plan
    splits: int  # each leaves partial sums of every weight and bias gradient


def count_splits(
    backward: Backward, device: DeviceLimits, steps: int, blocks_each: int, resident: float
) -> int:
    """`steps` are shared out. Each split takes `blocks_each`, and a multiprocessor `resident`."""
    most = max(1, int(resident * device.multiprocessors) // blocks_each)
    if backward.wanted.weight:
        share = WORKSPACE_SHARE if backward.wanted.input else BRIEF_WORKSPACE_SHARE
        most = min(
            most, max(1, int(share * backward.forward.bytes_moved) // (4 * backward.filter_sums))
        )
    return ceil_div(steps, ceil_div(steps, most))
