"""A model's weights and cache on the GPU, from cuMemCreate, as vLLM's allocator makes them.

These are the driver's own calls, so they work on the fake driver too.
"""

import ctypes
import os
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

WEIGHTS = "weights.bin"
# The driver maps memory in units of this size.
UNIT = 2 << 20
_CACHE_SHARE = 4
# CUmemAllocationProp: pinned, not exportable, on a device, the first.
_PROPERTIES = (c_int * 8)(1, 0, 1, 0)
# CUmemAccessDesc: that device may read and write.
_ACCESS = (c_int * 3)(1, 0, 3)

_cuda = ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    if code := getattr(_cuda, name)(*arguments):
        raise RuntimeError(f"{name} gave error {code}")


def width_for(size):
    """Each layer is one square matrix of bfloat16."""
    return 8192 if size >= 1 << 30 else 1024


class Region:
    """Its address stays the same when its memory is released and made again."""

    def __init__(self, size):
        self.size, self._address, self._handle = size, c_uint64(), c_uint64()
        anywhere = c_size_t(0), c_uint64(0), c_uint64(0)
        call("cuMemAddressReserve", byref(self._address), c_size_t(size), *anywhere)
        self.allocate()

    def allocate(self):
        size, no_flags = c_size_t(self.size), c_uint64(0)
        call("cuMemCreate", byref(self._handle), size, _PROPERTIES, no_flags)
        call("cuMemMap", self._address, size, c_size_t(0), self._handle, no_flags)
        call("cuMemSetAccess", self._address, size, _ACCESS, c_size_t(1))

    def release(self):
        call("cuCtxSynchronize")
        call("cuMemUnmap", self._address, c_size_t(self.size))
        call("cuMemRelease", self._handle)

    def at(self, offset):
        return c_uint64(self._address.value + offset)

    @property
    def __cuda_array_interface__(self):
        data = (self._address.value, False)
        return {"shape": (self.size,), "typestr": "|u1", "data": data, "version": 2}


class Memory:
    def __init__(self, folder):
        context, pinned = c_void_p(), c_void_p()
        call("cuInit", 0)
        call("cuDevicePrimaryCtxRetain", byref(context), 0)
        call("cuCtxSetCurrent", context)
        call("cuMemHostAlloc", byref(pinned), c_size_t(UNIT), 0)
        self._pinned = (ctypes.c_char * UNIT).from_address(pinned.value)
        path = os.path.join(folder, WEIGHTS)
        size = os.path.getsize(path)
        self.width = width_for(size)
        layer_size = 2 * self.width**2
        self.layers = [Region(layer_size) for _ in range(size // layer_size)]
        with open(path, "rb") as file:
            for layer in self.layers:
                for offset in range(0, layer_size, UNIT):
                    file.readinto(self._pinned)
                    call("cuMemcpyHtoD_v2", layer.at(offset), self._pinned, c_size_t(UNIT))
        self.cache = Region(size // _CACHE_SHARE // UNIT * UNIT)

    def blocks(self, region):
        """Each is valid until the next one."""
        for offset in range(0, region.size, UNIT):
            call("cuMemcpyDtoH_v2", self._pinned, region.at(offset), c_size_t(UNIT))
            yield self._pinned
        # So that a snapshot can hold the weights only by way of the driver.
        ctypes.memset(self._pinned, 0, UNIT)
