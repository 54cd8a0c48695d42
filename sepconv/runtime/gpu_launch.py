"""The driver calls of every launch, through ctypes, which costs less than cuda-bindings."""

import ctypes
import struct
from collections.abc import Sequence
from functools import cache, partial

import torch
from torch import Tensor

from sepconv.arguments import POINTERS
from sepconv.plan import Plan
from sepconv.runtime.backend import Launcher
from sepconv.runtime.gpu_context import Context, checked
from sepconv.runtime.gpu_functions import DEFAULT_STREAM, Function
from sepconv.runtime.gpu_tensor_map import EncodedMap
from sepconv.tensor_map import MAP_BYTES

DRIVER_LIBRARY = "libcuda.so.1"
# CUlaunchConfig: grid, block, shared bytes, stream, and no attributes
_CONFIG = struct.Struct("3I3IIP16x")


class _Scratch:
    """The memory that a launch shares with the driver. It costs more to make than to fill."""

    def __init__(self, plan: Plan) -> None:
        contents = bytes(POINTERS.size) + plan.arguments
        memory = ctypes.create_string_buffer(len(contents) + MAP_BYTES)
        aligned = -ctypes.addressof(memory) % MAP_BYTES  # as the tensor maps in it must be
        self.parameter = (ctypes.c_char * len(contents)).from_buffer(memory, aligned)
        self.parameter.raw = contents
        self.maps = [EncodedMap(it, self.parameter, _driver()[0]) for it in plan.tensor_maps]
        self.table_address = ctypes.byref(ctypes.c_void_p(ctypes.addressof(self.parameter)))
        self.context = ctypes.c_void_p()
        self.context_address = ctypes.byref(self.context)


def launcher(plan: Plan, function: Function, context: Context) -> Launcher:
    """Threads may share one: a launch has its scratch to itself until the driver has copied it."""
    holding, releasing = _driver()
    get_context, launch_kernel = holding.cuCtxGetCurrent, releasing.cuLaunchKernelEx
    current_stream = torch._C._cuda_getCurrentRawStream
    index, our_context = context.index, int(context.handle)
    handle = ctypes.c_void_p.from_param(function.handle)  # converted once, not on every call
    write_pointers = POINTERS.pack_into
    config_for = partial(_CONFIG.pack, plan.blocks, 1, 1, plan.threads, 1, 1, plan.shared_bytes)
    default_config = config_for(DEFAULT_STREAM)
    idle: list[_Scratch] = []  # pop() and append() are atomic

    def start(scratch: _Scratch, config: bytes) -> int:
        for tensor_map in scratch.maps:
            tensor_map.update()
        return launch_kernel(config, handle, scratch.table_address, None)  # type: ignore[no-any-return]

    # It must not call itself: that cycle would keep an evicted kernel loaded until a collection.
    def launch(operands: Sequence[Tensor | None], output: Tensor) -> None:
        input, depthwise, depthwise_bias, pointwise, pointwise_bias, residual = operands
        try:
            scratch = idle.pop()
        except IndexError:
            scratch = _Scratch(plan)
        write_pointers(
            scratch.parameter,
            0,
            0 if input is None else input.data_ptr(),
            0 if depthwise is None else depthwise.data_ptr(),
            0 if depthwise_bias is None else depthwise_bias.data_ptr(),
            0 if pointwise is None else pointwise.data_ptr(),
            0 if pointwise_bias is None else pointwise_bias.data_ptr(),
            0 if residual is None else residual.data_ptr(),
            output.data_ptr(),
        )
        stream, config = current_stream(index), default_config
        if stream != DEFAULT_STREAM:
            function.will_run_on(stream)
            config = config_for(stream)
        # After a failed query, the scratch still holds an earlier launch's context.
        if get_context(scratch.context_address) or scratch.context.value != our_context:
            with context.made_current():
                status = start(scratch, config)
        else:
            status = start(scratch, config)
        idle.append(scratch)
        if status:
            checked((status,))

    return launch


@cache
def _driver() -> tuple[ctypes.CDLL, ctypes.CDLL]:
    """A launch waits when the queue is full, so it alone takes the one that releases the GIL."""
    return ctypes.PyDLL(DRIVER_LIBRARY), ctypes.CDLL(DRIVER_LIBRARY)
