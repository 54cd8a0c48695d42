"""What every kernel is told about a problem: the structures of kernels/call.cuh, and its Config."""

import struct

import torch

from sepconv.plan import Constants
from sepconv.problem import Problem, View

POINTERS = struct.Struct("7Q")  # the operands, then the output
VALUE_TYPES = {
    torch.float32: "float",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.float64: "double",
}
# Coordinates are 32-bit, and a tile may reach past the end of an axis.
MAX_AXIS = 2**30


def pack_ints(*values: int) -> bytes:
    return struct.pack(f"{len(values)}i", *values)


def pack_strides(view: View) -> bytes:
    return struct.pack("4q", *view.strides)


def pack_divisor(value: int) -> bytes:
    shift = (value - 1).bit_length()
    return struct.pack("3I", value, 2**32 * (2**shift - value) // value + 1, shift)


def pack_grid(images: int, channels: int, rows: int, cols: int) -> bytes:
    count = struct.pack("q", images * channels * rows * cols)
    return padded(count + pack_divisor(channels) + pack_divisor(rows) + pack_divisor(cols))


def pack_call(problem: Problem) -> bytes:
    """A Call after its pointers."""
    depthwise, pointwise, output = problem.depthwise, problem.pointwise, problem.output
    views = (
        problem.input,
        pointwise.weight if pointwise else None,
        pointwise.residual if pointwise else None,
        output,
    )
    per_channel = (
        depthwise.weight if depthwise else None,
        depthwise.bias if depthwise else None,
        pointwise.bias if pointwise else None,
    )
    strides = [stride for view in views for stride in (view.strides if view else (0, 0, 0, 0))]
    strides += [view.strides[0] if view else 0 for view in per_channel]
    padding = (depthwise.rows.padding[0], depthwise.cols.padding[0]) if depthwise else (0, 0)
    channels = (problem.intermediate.shape[1], output.shape[1])
    sizes = pack_ints(*channels, *problem.input.shape[2:], *output.shape[2:], *padding)
    return padded(struct.pack("19q", *strides) + sizes + pack_divisor(problem.multiplier))


def problem_constants(problem: Problem) -> Constants:
    """The part of a Config that does not depend on the tile."""
    constants: Constants = {
        "Value": VALUE_TYPES[problem.dtype],
        "kChannelsLast": problem.channels_last,
    }
    if depthwise := problem.depthwise:
        constants |= geometry_constants(problem) | {
            "kDepthwiseBias": depthwise.bias is not None,
            "kDepthwiseActivation": _enumerator(depthwise.activation),
        }
    if pointwise := problem.pointwise:
        constants |= {
            "kPointwiseBias": pointwise.bias is not None,
            "kResidual": pointwise.residual is not None,
            "kPointwiseActivation": _enumerator(pointwise.activation),
            "kTf32": pointwise.tf32,
        }
    return constants


def geometry_constants(problem: Problem) -> Constants:
    """What a depthwise stage and its gradients have in common."""
    assert problem.depthwise is not None
    rows, cols, weight = problem.depthwise.rows, problem.depthwise.cols, problem.depthwise.weight
    return {
        "Value": VALUE_TYPES[problem.dtype],
        "kFilterHeight": rows.taps,
        "kFilterWidth": cols.taps,
        "kRowStride": rows.stride,
        "kColStride": cols.stride,
        "kRowDilation": rows.dilation,
        "kColDilation": cols.dilation,
        "kTapRowStride": weight.strides[2] if rows.taps > 1 else 0,
        "kTapColStride": weight.strides[3] if cols.taps > 1 else 0,
        "kFlipsFilter": problem.depthwise.is_flipped,
    }


def filter_constants(problem: Problem) -> Constants:
    """How stage_filters() of kernels/filters.cuh reads the depthwise weight."""
    assert problem.depthwise is not None
    return {
        "kDenseFilters": problem.depthwise.weight.is_dense_nchw,
        "kTapsInFlight": 4 if problem.depthwise.taps < 32 else 8,  # about a thread's share of them
    }


def index_type(items: int) -> str:
    """The type that can count this many items, and a block's overshoot, for Divisor.divide."""
    return "u32" if items <= 2**31 - 2**16 else "u64"


def _enumerator(activation: str | None) -> str:
    return f"Activation::k{(activation or 'none').capitalize()}"


def padded(structure: bytes, alignment: int = 8) -> bytes:
    return structure + bytes(-len(structure) % alignment)
