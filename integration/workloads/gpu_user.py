"""Puts random bytes on each of its GPUs, in each of several processes, and reads them back."""

import ctypes
import glob
import hashlib
import multiprocessing
import os
import shutil
import sys

from serve import serve

SIZE = ctypes.c_size_t(int(os.environ.get("MEBIBYTES", "1")) << 20)
SAMPLE = ctypes.c_size_t(1 << 16)
# Any of: ipc, managed, nccl.
USES = os.environ.get("USES", "").split()


class Handle(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 64)]


def work(line, name):
    ctypes.CDLL(None).prctl(15, name)
    cuda = ctypes.CDLL("libcuda.so.1")
    context, pointers, uuid = ctypes.c_void_p(), [], ctypes.create_string_buffer(16)
    while cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), len(pointers)) == 0:
        pointers.append(ctypes.c_uint64())
        cuda.cuCtxSetCurrent(context)
        assert cuda.cuMemAlloc_v2(ctypes.byref(pointers[-1]), SIZE) == 0
        assert cuda.cuMemcpyHtoD_v2(pointers[-1], os.urandom(SAMPLE.value), SAMPLE) == 0
    if "managed" in USES:
        assert cuda.cuMemAllocManaged(ctypes.byref(context), ctypes.c_size_t(64 << 20), 1) == 0
    if "ipc" in USES:
        handle = Handle()
        assert cuda.cuIpcGetMemHandle(ctypes.byref(handle), pointers[0]) == 0
        line.send(bytes(handle))
        neighbours = Handle.from_buffer_copy(line.recv())
        pointers.append(ctypes.c_uint64())
        assert cuda.cuIpcOpenMemHandle_v2(ctypes.byref(pointers[-1]), neighbours, 1) == 0
    while line.recv():
        found = []
        for ordinal, pointer in enumerate(pointers):
            data = ctypes.create_string_buffer(SAMPLE.value)
            assert cuda.cuMemcpyDtoH_v2(data, pointer, SAMPLE) == 0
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


def gpu_files():
    patterns = ("/dev/nvidia*", "/dev/dri/**/*", "/run/nvidia-container-devices/*")
    return sorted(path for pattern in patterns for path in glob.glob(pattern, recursive=True))


def allowed():
    """The GPUs that its cgroup lets it open. It may make their nodes even where it cannot."""
    minors = []
    for minor in range(16):
        try:
            os.mknod("/dev/try", 0o20600, os.makedev(120, minor))
            os.open("/dev/try", os.O_RDWR)
        except OSError as error:
            minors += [] if isinstance(error, PermissionError) else [minor]
        if os.path.exists("/dev/try"):
            os.unlink("/dev/try")
    return minors


def visible():
    return os.environ["NVIDIA_VISIBLE_DEVICES"]


if "nccl" in USES:
    ctypes.CDLL(shutil.copy("/usr/lib/libcuda.so.1", "/tmp/libnccl.so.2"))
lines = []
for number in range(int(sys.argv[1])):
    ours, theirs = multiprocessing.Pipe()
    arguments = (theirs, b"unlucky" if number == 1 else b"worker")
    multiprocessing.get_context("fork").Process(target=work, args=arguments, daemon=True).start()
    lines.append(ours)
if "ipc" in USES:
    handles = [line.recv() for line in lines]
    for number, line in enumerate(lines):
        line.send(handles[number - 1])
devices()
serve(devices, gpu_files, allowed, visible)
