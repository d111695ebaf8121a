"""Puts random bytes on each of its GPUs, in each of several processes, and reads them back."""

import _ctypes
import ctypes
import glob
import hashlib
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

from serve import serve

SIZE = ctypes.c_size_t(int(os.environ.get("MEBIBYTES", "1")) << 20)
SAMPLE = ctypes.c_size_t(1 << 16)
# Any of: ipc, export, multicast, managed, nccl, pinned, nvml, busy, gdrdrv, first-gpu, random.
USES = os.environ.get("USES", "").split()
# A process beside the workers. Any of: forked, nvml, no-context, stopped, no-gpu, bad-job.
HELPER = os.environ.get("HELPER", "")
LIBCUDA = os.environ.get("LIBCUDA", "libcuda.so.1")
# How many times slower than usual the machine is.
PATIENCE = float(os.environ.get("PATIENCE", "1"))
ONE_AT_A_TIME = threading.Lock()


class Handle(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 64)]


def work(line, name):
    ctypes.CDLL(None).prctl(15, name)
    cuda = ctypes.CDLL(LIBCUDA)
    assert cuda.cuInit(0) == 0
    context, pointers, uuid = ctypes.c_void_p(), [], ctypes.create_string_buffer(16)
    while cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), len(pointers)) == 0:
        pointers.append(ctypes.c_uint64())
        cuda.cuCtxSetCurrent(context)
        assert cuda.cuMemAlloc_v2(ctypes.byref(pointers[-1]), SIZE) == 0
        assert cuda.cuMemcpyHtoD_v2(pointers[-1], os.urandom(SAMPLE.value), SAMPLE) == 0
        if "first-gpu" in USES:
            break
    pinned = use_more(cuda, pointers[0])
    if HELPER == "forked" and not os.fork():
        ctypes.CDLL(None).prctl(15, b"pt_data_worker")
        time.sleep(1e6)
    if "ipc" in USES:
        handle = Handle()
        assert cuda.cuIpcGetMemHandle(ctypes.byref(handle), pointers[0]) == 0
        line.send(bytes(handle))
        neighbours = Handle.from_buffer_copy(line.recv())
        pointers.append(ctypes.c_uint64())
        assert cuda.cuIpcOpenMemHandle_v2(ctypes.byref(pointers[-1]), neighbours, 1) == 0
    while order := line.recv():
        if isinstance(order, float):
            launch(cuda, order)
        found = []
        for ordinal, pointer in enumerate(pointers):
            data = ctypes.create_string_buffer(SAMPLE.value)
            digest = hashlib.sha256(bytes(pinned))
            for offset in range(0, SIZE.value, SAMPLE.value):
                place = ctypes.c_uint64(pointer.value + offset)
                assert cuda.cuMemcpyDtoH_v2(data, place, SAMPLE) == 0
                digest.update(data)
            cuda.cuDeviceGetUuid_v2(uuid, ordinal)
            found.append({"gpu": uuid.raw[15], "bytes": digest.hexdigest()})
            # So that a snapshot can hold the bytes only by way of the driver.
            ctypes.memset(data, 0, len(data))
        line.send(found)


def launch(cuda, seconds):
    arguments = ctypes.pointer(ctypes.pointer(ctypes.c_uint64(int(seconds * 10**9))))
    assert cuda.cuLaunchKernel(None, 1, 1, 1, 1, 1, 1, 0, None, arguments, None) == 0


def use_more(cuda, pointer):
    """Returns the pinned buffer, if there is one."""
    out, fd = ctypes.c_void_p(), ctypes.c_int()
    if "managed" in USES:
        assert cuda.cuMemAllocManaged(ctypes.byref(out), ctypes.c_size_t(64 << 20), 1) == 0
    if "export" in USES:
        assert cuda.cuMemExportToShareableHandle(ctypes.byref(fd), pointer, 1, 0) == 0
        os.close(fd.value)
    if "multicast" in USES:
        assert cuda.cuMulticastCreate(ctypes.byref(out), None) == 0
    for offset in range(SAMPLE.value, SIZE.value, SAMPLE.value) if "random" in USES else ():
        place = ctypes.c_uint64(pointer.value + offset)
        assert cuda.cuMemcpyHtoD_v2(place, os.urandom(SAMPLE.value), SAMPLE) == 0
    if "nvml" in USES:
        assert ctypes.CDLL("libnvidia-ml.so.1").nvmlInit_v2() == 0
    if "gdrdrv" in USES:
        os.open("/dev/gdrdrv", os.O_PATH)
    if "busy" in USES:
        launch(cuda, 3600)
    if "pinned" not in USES:
        return b""
    assert cuda.cuMemHostAlloc(ctypes.byref(out), SIZE, 0) == 0
    ctypes.memmove(out, os.urandom(SAMPLE.value), SAMPLE.value)
    return (ctypes.c_char * SAMPLE.value).from_address(out.value)


def start_helper():
    call = "nvmlInit_v2()" if HELPER == "nvml" else "cuInit(0)"
    library = "libnvidia-ml.so.1" if HELPER == "nvml" else LIBCUDA
    code = f"""import ctypes, time
ctypes.CDLL(None).prctl(15, b"helper")
print(ctypes.CDLL({library!r}).{call}, flush=True)
time.sleep(1e6)"""
    variables = {
        "no-gpu": {"CUDA_VISIBLE_DEVICES": ""},
        "bad-job": {"CUDA_CHECKPOINT_JOB_FILE": "/nowhere"},
    }
    environment = os.environ | variables.get(HELPER, {})
    helper = subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, env=environment)
    result = int(helper.stdout.readline())
    if HELPER == "stopped":
        helper.send_signal(signal.SIGSTOP)
    return result


def helpers_result():
    return HELPERS_RESULT


def uvm_major():
    return os.major(os.stat("/dev/nvidia-uvm").st_rdev)


def devices():
    with ONE_AT_A_TIME:
        for line in lines:
            line.send(True)
        assert all(line.poll(30 * PATIENCE) for line in lines), "a CUDA call is blocked"
        return [found for line in lines for found in line.recv()]


def devices_later(seconds):
    """Nothing but a timer leads to this CUDA call."""
    threading.Timer(float(seconds), lambda: print("later:", *digests(), flush=True)).start()


def compute(seconds):
    """Keeps the GPU busy, and no CPU."""
    lines[0].send(float(seconds))
    lines[0].recv()


def digests():
    return [device["bytes"] for device in devices()]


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
    ctypes.CDLL(shutil.copy(_ctypes.__file__, "/tmp/libnccl.so.2"))
# Code that makes this an engine's front process.
exec(os.environ.get("FIRST", ""))
HELPERS_RESULT = start_helper() if HELPER not in ("", "forked") else None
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
serve(
    devices, devices_later, compute, digests, gpu_files, allowed, visible, helpers_result, uvm_major
)
