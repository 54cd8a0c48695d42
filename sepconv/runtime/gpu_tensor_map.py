"""Has the driver encode a tensor map among a launch's arguments."""

import ctypes

from sepconv.runtime.gpu_context import checked
from sepconv.tensor_map import RANK, TensorMap

# From CUtensorMapDataType, CUtensorMapSwizzle and CUtensorMapL2promotion
_UNSIGNED_TYPES = {2: 1, 4: 2}
_TF32 = 11
_SWIZZLE_128_BYTES = 3
_FETCH_128_BYTES = 2


class EncodedMap:
    """It holds an address and a shape, and nothing of the tensor's values."""

    def __init__(
        self, described: TensorMap, arguments: "ctypes.Array[ctypes.c_char]", driver: ctypes.CDLL
    ) -> None:
        self._described, self._driver = described, driver
        self._map = ctypes.byref(arguments, described.offset)
        pointer_bytes = ctypes.sizeof(ctypes.c_void_p)
        self._pointer = ctypes.c_void_p.from_buffer(arguments, described.operand * pointer_bytes)
        self._encoded_address: int | None = None

    def update(self) -> None:
        """Follows the operand's pointer in the arguments. The context must be current."""
        address = self._pointer.value
        if address == self._encoded_address:
            return
        if self._encoded_address is None:
            status = self._encode()
        else:
            status = self._driver.cuTensorMapReplaceAddress(self._map, self._pointer)
        if status:
            checked((status,))
        self._encoded_address = address

    def _encode(self) -> int:
        it = self._described
        element_bytes, *strides = it.strides
        status: int = self._driver.cuTensorMapEncodeTiled(
            self._map,
            _TF32 if it.rounds_to_tf32 else _UNSIGNED_TYPES[element_bytes],
            RANK,
            self._pointer,
            (ctypes.c_uint64 * RANK)(*it.sizes),
            (ctypes.c_uint64 * RANK)(*strides),
            (ctypes.c_uint32 * RANK)(*it.box),
            (ctypes.c_uint32 * RANK)(*[1] * RANK),  # every element
            0,  # not interleaved
            _SWIZZLE_128_BYTES if it.is_swizzled else 0,
            _FETCH_128_BYTES,
            0,  # zeros outside the tensor
        )
        return status
