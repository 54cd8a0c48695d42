"""Launches of kernels/filter_gradient.cu and kernels/naive_input_gradient.cu, for any call."""

from sepconv.arguments import (
    geometry_constants,
    index_type,
    pack_call,
    pack_divisor,
    pack_grid,
    pack_ints,
    pack_strides,
)
from sepconv.plan import Kernel, Plan
from sepconv.tiling.arithmetic import WARP_SIZE, ceil_div, power_of_two_at_least
from sepconv.tiling.gradients.problem import (
    BIAS_GRADIENT,
    INPUT_GRADIENT,
    WEIGHT_GRADIENT,
    Backward,
)

NAIVE_INPUT = Kernel("naive_input_gradient", "naive_input_gradient.cu", "NaiveInputGradient")
NAIVE_FILTER = Kernel("naive_filter_gradient", "filter_gradient.cu", "FilterGradient")
FILTER_SUM = Kernel("register_gradient_sum", "filter_gradient.cu", "FilterGradient", tuned=True)
THREADS = 256
TERMS_EACH = 8  # a thread's loads are then all in flight together


def plan_input(backward: Backward) -> Plan:
    forward = backward.forward
    inputs = forward.input.elements
    constants = geometry_constants(forward)
    constants |= {
        "kChannelsLast": backward.channels_last,
        "Index": index_type(inputs),
        "kThreads": THREADS,
    }
    arguments = pack_call(forward) + pack_grid(*forward.input.shape)
    blocks = ceil_div(inputs, THREADS)
    return Plan(NAIVE_INPUT, constants, blocks, THREADS, 0, arguments, written=(INPUT_GRADIENT,))


def plan_filter(backward: Backward, splits: int = 0) -> Plan:
    """Adds up the partial sums of this many splits or, with none, every product."""
    forward, wanted = backward.forward, backward.wanted
    batch, _, height, width = forward.output.shape
    terms, most = (splits, WARP_SIZE) if splits else (batch * height * width, THREADS)
    slices = min(most, power_of_two_at_least(ceil_div(terms, TERMS_EACH)))
    block_sums = THREADS // slices
    tiling = pack_grid(batch, 1, height, width) + pack_strides(backward.weight_gradient)
    constants = geometry_constants(forward)
    constants |= {
        "Index": index_type(batch * height * width),
        "kThreads": THREADS,
        "kHasPartialSums": splits > 0,
        "kWeightGradient": wanted.weight,
        "kBiasGradient": wanted.bias,
    }
    return Plan(
        FILTER_SUM if splits else NAIVE_FILTER,
        constants,
        blocks=ceil_div(backward.filter_sums, block_sums),
        threads=THREADS,
        shared_bytes=2 * THREADS * max(4, forward.element_bytes),
        arguments=pack_call(forward) + tiling + pack_divisor(block_sums) + pack_ints(splits),
        written=(BIAS_GRADIENT,) * wanted.bias + (WEIGHT_GRADIENT,) * wanted.weight,
    )
