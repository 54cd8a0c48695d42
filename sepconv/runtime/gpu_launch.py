"""The driver calls of every launch, through ctypes, which costs less than cuda-bindings."""

import ctypes
import struct
from functools import cache, partial

import torch

from sepconv.arguments import POINTERS
from sepconv.plan import Plan
from sepconv.runtime.backend import AddressLauncher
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
        self.write_pointers = partial(POINTERS.pack_into, self.parameter, 0)
        self.maps = [EncodedMap(it, self.parameter, _driver()[0]) for it in plan.tensor_maps]
        self.table_address = ctypes.byref(ctypes.c_void_p(ctypes.addressof(self.parameter)))
        self.context = ctypes.c_void_p()
        self.context_address = ctypes.byref(self.context)


def launcher(plan: Plan, function: Function, context: Context) -> AddressLauncher:
    """Threads may share one: a launch has its scratch to itself until the driver has copied it."""
    holding, releasing = _driver()
    get_context, launch_kernel = holding.cuCtxGetCurrent, releasing.cuLaunchKernelEx
    current_stream = torch._C._cuda_getCurrentRawStream
    index, our_context = context.index, int(context.handle)
    handle = ctypes.c_void_p.from_param(function.handle)  # converted once, not on every call
    config_for = partial(_CONFIG.pack, plan.blocks, 1, 1, plan.threads, 1, 1, plan.shared_bytes)
    default_config = config_for(DEFAULT_STREAM)
    idle: list[_Scratch] = []  # pop() and append() are atomic

    # It must not call itself: that cycle would keep an evicted kernel loaded until a collection.
    def launch(*addresses: int) -> None:
        try:
            scratch = idle.pop()
        except IndexError:
            scratch = _Scratch(plan)
        scratch.write_pointers(*addresses)
        stream, config = current_stream(index), default_config
        if stream != DEFAULT_STREAM:
            function.will_run_on(stream)
            config = config_for(stream)
        # After a failed query, the scratch still holds an earlier launch's context.
        is_foreign = get_context(scratch.context_address) or scratch.context.value != our_context
        if is_foreign:
            context.push()
        try:
            for tensor_map in scratch.maps:
                tensor_map.update()
            status = launch_kernel(config, handle, scratch.table_address, None)
        finally:
            if is_foreign:
                context.pop()
        idle.append(scratch)
        if status:
            checked((status,))

    return AddressLauncher(launch)


@cache
def _driver() -> tuple[ctypes.CDLL, ctypes.CDLL]:
    """A launch waits when the queue is full, so it alone takes the one that releases the GIL."""
    return ctypes.PyDLL(DRIVER_LIBRARY), ctypes.CDLL(DRIVER_LIBRARY)
