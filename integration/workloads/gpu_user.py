"""Puts random bytes on each of its GPUs, in each of several processes, and reads them back."""

import ctypes
import glob
import hashlib
import multiprocessing
import os
import sys

from serve import serve

SIZE = int(os.environ.get("MEBIBYTES", "4")) << 20


def work(line):
    cuda = ctypes.CDLL("libcuda.so.1")
    context, pointers, uuid = ctypes.c_void_p(), [], ctypes.create_string_buffer(16)
    while cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), len(pointers)) == 0:
        pointers.append(ctypes.c_uint64())
        cuda.cuCtxSetCurrent(context)
        assert cuda.cuMemAlloc_v2(ctypes.byref(pointers[-1]), ctypes.c_size_t(SIZE)) == 0
        assert (
            cuda.cuMemcpyHtoD_v2(pointers[-1], os.urandom(1 << 20), ctypes.c_size_t(1 << 20)) == 0
        )
    while line.recv():
        found = []
        for ordinal, pointer in enumerate(pointers):
            data = ctypes.create_string_buffer(1 << 20)
            assert cuda.cuMemcpyDtoH_v2(data, pointer, ctypes.c_size_t(len(data))) == 0
            cuda.cuDeviceGetUuid_v2(uuid, ordinal)
            found.append({"gpu": uuid.raw[15], "bytes": hashlib.sha256(data).hexdigest()})
            # So that a snapshot can hold the bytes only by way of the driver.
            ctypes.memset(data, 0, len(data))
        line.send(found)


def devices():
    for line in lines:
        line.send(True)
    assert all(line.poll(5) for line in lines), "a CUDA call is blocked"
    return [found for line in lines for found in line.recv()]


def nodes():
    return sorted(glob.glob("/dev/nvidia*"))


def visible():
    return os.environ["NVIDIA_VISIBLE_DEVICES"]


lines = []
for _ in range(int(sys.argv[1]) if sys.argv[1:] else 1):
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=work, args=(theirs,), daemon=True).start()
    lines.append(ours)
devices()
serve(devices, nodes, visible)
