"""Weights that are just bytes on the GPU, through the driver's own calls, which the fake has too.

Its logits are a digest of the prompt and of every byte, read back through a pinned buffer.
"""

import ctypes
import hashlib
import os

_FILE = "plain.bin"
_BLOCK = 4 << 20


def make(folder, _device, size):
    with open(os.path.join(folder, _FILE), "wb") as file:
        for _ in range(size // _BLOCK):
            file.write(os.urandom(_BLOCK))


class Model:
    def __init__(self, folder, _device):
        self._cuda = ctypes.CDLL("libcuda.so.1")
        context, pinned, weights = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_uint64()
        size = os.path.getsize(path := os.path.join(folder, _FILE))
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self._call("cuCtxSetCurrent", context)
        self._call("cuMemAlloc_v2", ctypes.byref(weights), ctypes.c_size_t(size))
        self._call("cuMemHostAlloc", ctypes.byref(pinned), ctypes.c_size_t(_BLOCK), 0)
        self._pinned = (ctypes.c_char * _BLOCK).from_address(pinned.value)
        self._blocks = [ctypes.c_uint64(weights.value + at) for at in range(0, size, _BLOCK)]
        with open(path, "rb", buffering=0) as file:
            for block in self._blocks:
                file.readinto(self._pinned)
                self._call("cuMemcpyHtoD_v2", block, self._pinned, ctypes.c_size_t(_BLOCK))

    def _call(self, name, *arguments):
        if code := getattr(self._cuda, name)(*arguments):
            raise RuntimeError(f"{name} gave error {code}")

    def warm_up(self):
        pass

    def logits(self, prompt):
        digest = hashlib.sha256(str(prompt).encode())
        for block in self._blocks:
            self._call("cuMemcpyDtoH_v2", self._pinned, block, ctypes.c_size_t(_BLOCK))
            digest.update(self._pinned)
        # So that a snapshot can hold the weights only by way of the driver.
        ctypes.memset(self._pinned, 0, _BLOCK)
        return digest.hexdigest()[:32]
