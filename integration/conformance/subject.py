"""subject.py LIBCUDA NVML WORD...: a process for the driver's calls to act on.

Each word is a function below, and sets something up. The process then prints a line of JSON, and
answers each line that it reads with another.
"""

import ctypes
import hashlib
import json
import mmap
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path

MIB = 1 << 20
SAMPLE = c_size_t(MIB)
REGION = c_size_t(32 * MIB)
ZEROS = int(os.environ.get("ZEROS_MIB", "64")) * MIB
BUSY_SECONDS = 3
SPIN = b""".version 7.0
.target sm_70
.address_size 64
.visible .entry spin(.param .u64 nanoseconds) {
    .reg .u64 until, time;
    .reg .pred is_early;
    ld.param.u64 until, [nanoseconds];
    mov.u64 time, %globaltimer;
    add.u64 until, until, time;
again:
    mov.u64 time, %globaltimer;
    setp.lt.u64 is_early, time, until;
    @is_early bra again;
    ret;
}"""
POSIX_FILE_DESCRIPTOR = 1
MADV_POPULATE_WRITE = 23
MAP_FIXED = 0x10

libc = ctypes.CDLL(None)
report = {"pids": [os.getpid()], "cuInit": None}
# Each gives some bytes that must survive.
readers = []
# By the line that asks for it.
commands = {}


class Handle(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 64)]


def call(name, *arguments):
    if code := getattr(ctypes.CDLL(sys.argv[1]), name)(*arguments):
        raise RuntimeError(f"{name} gave {code}")


def allocate(size):
    call("cuMemAlloc_v2", byref(pointer := c_uint64()), c_size_t(size))
    return pointer


def read_back(pointer):
    data = ctypes.create_string_buffer(SAMPLE.value)
    call("cuMemcpyDtoH_v2", data, pointer, SAMPLE)
    return data.raw


def written(size):
    call("cuMemcpyHtoD_v2", pointer := allocate(size), os.urandom(SAMPLE.value), SAMPLE)
    readers.append(lambda: read_back(pointer))
    return pointer


def partner(word, given, **options):
    """A second CUDA process, which opens what this one shares."""
    command = [sys.executable, *sys.argv[:3], "init", "context", word]
    pipe, environment = subprocess.PIPE, {**os.environ, "GIVEN": given}
    child = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, **options)
    report["pids"] += json.loads(child.stdout.readline())["pids"]

    def ask():
        os.write(child.stdin.fileno(), b"digest\n")
        return child.stdout.readline()

    readers.append(ask)


def plain():
    pass


def init():
    report["cuInit"] = ctypes.CDLL(sys.argv[1]).cuInit(0)


def context():
    call("cuDevicePrimaryCtxRetain", byref(made := c_void_p()), 0)
    call("cuCtxSetCurrent", made)
    written(32 * MIB)


def large():
    middle = c_uint64(written(256 * MIB).value + 128 * MIB)
    call("cuMemcpyHtoD_v2", middle, os.urandom(SAMPLE.value), SAMPLE)
    readers.append(lambda: read_back(middle))


def zeros():
    call("cuMemsetD8_v2", pointer := allocate(ZEROS), 0, c_size_t(ZEROS))
    readers.append(lambda: read_back(pointer))


def reserve():
    anywhere = c_size_t(0), c_uint64(0), c_uint64(0)
    call("cuMemAddressReserve", byref(pointer := c_uint64()), REGION, *anywhere)
    return pointer


def create_at(pointer):
    """As vLLM's allocator does. Returns the handle."""
    # Pinned, not exportable, on a device, the first. That device may read and write.
    properties, access = (c_int * 8)(1, 0, 1, 0), (c_int * 3)(1, 0, 3)
    call("cuMemCreate", byref(handle := c_uint64()), REGION, properties, c_uint64(0))
    call("cuMemMap", pointer, REGION, c_size_t(0), handle, c_uint64(0))
    call("cuMemSetAccess", pointer, REGION, access, c_size_t(1))
    return handle


def created():
    create_at(pointer := reserve())
    call("cuMemcpyHtoD_v2", pointer, os.urandom(SAMPLE.value), SAMPLE)
    readers.append(lambda: read_back(pointer))


def released_cache():
    """Its address stays reserved."""
    handle = create_at(pointer := reserve())
    call("cuMemUnmap", pointer, REGION)
    call("cuMemRelease", handle)

    def make_cache():
        create_at(pointer)
        call("cuMemcpyHtoD_v2", pointer, data := os.urandom(SAMPLE.value), SAMPLE)
        return read_back(pointer) == data

    commands["make_cache"] = make_cache


def pinned():
    call("cuMemHostAlloc", byref(address := c_void_p()), c_size_t(32 * MIB), 0)
    ctypes.memmove(address, os.urandom(SAMPLE.value), SAMPLE.value)
    readers.append(lambda: ctypes.string_at(address, SAMPLE.value))


def managed():
    """Never more: managed memory that a GPU has no room for can hang it."""
    call("cuMemAllocManaged", byref(c_void_p()), c_size_t(8 * MIB), 1)


def nvml():
    if code := ctypes.CDLL(sys.argv[2]).nvmlInit_v2():
        raise RuntimeError(f"nvmlInit gave {code}")


def close_nvml():
    """As warmpod's adapter does in an engine's front process."""
    library = ctypes.CDLL(sys.argv[2])
    library.nvmlShutdown()
    if not library.nvmlDeviceGetCount_v2(byref(c_int())):
        raise RuntimeError("NVML still answers")


def fork():
    if not (child := os.fork()):
        time.sleep(600)
        os._exit(0)
    report["pids"] = [child]


def busy():
    call("cuModuleLoadData", byref(module := c_void_p()), SPIN)
    call("cuModuleGetFunction", byref(kernel := c_void_p()), module, b"spin")
    arguments = ctypes.pointer(ctypes.pointer(c_uint64(BUSY_SECONDS * 10**9)))
    report["launch"] = lambda: call(
        "cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, None, arguments, None
    )


def ipc():
    call("cuIpcGetMemHandle", byref(handle := Handle()), written(2 * MIB))
    partner("open_ipc", bytes(handle).hex())


def open_ipc():
    handle = Handle.from_buffer_copy(bytes.fromhex(os.environ["GIVEN"]))
    call("cuIpcOpenMemHandle_v2", byref(pointer := c_uint64()), handle, 1)
    readers.append(lambda: read_back(pointer))


def export():
    # CUmemAllocationProp: pinned, exportable, on a device, the first.
    properties = (c_int * 8)(1, POSIX_FILE_DESCRIPTOR, 1, 0)
    call("cuMemCreate", byref(memory := c_uint64()), c_size_t(2 * MIB), properties, c_uint64(0))
    fd = c_int()
    call("cuMemExportToShareableHandle", byref(fd), memory, POSIX_FILE_DESCRIPTOR, c_uint64(0))
    partner("open_export", str(fd.value), pass_fds=[fd.value])
    os.close(fd.value)


def open_export():
    fd = int(os.environ["GIVEN"])
    call("cuMemImportFromShareableHandle", byref(c_uint64()), c_void_p(fd), POSIX_FILE_DESCRIPTOR)
    os.close(fd)


def fill():
    """Plain allocations, until the GPU has no room for one more."""
    for size in (1024 * MIB, 32 * MIB):
        while not ctypes.CDLL(sys.argv[1]).cuMemAlloc_v2(byref(c_uint64()), c_size_t(size)):
            pass


def torch():
    import torch

    weights = [torch.randn(4096, 4096, device="cuda") for _ in range(16)]
    start = torch.randn(8, 4096, device="cuda")

    def forward():
        value = start
        for layer in weights:
            value = torch.tanh(value @ layer / 64)
        return value

    forward()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = forward()

    def result():
        graph.replay()
        return repr(torch.cat([forward(), replayed]).tolist()).encode()

    readers.append(result)


def digest():
    return hashlib.sha256(b"".join(read() for read in readers)).hexdigest()


def large_areas(least):
    """The private anonymous mappings of that size, among which the GPU's copy may be."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        bounds, rights, *_, name = [*line.split(maxsplit=5), ""][:6]
        start, end = (int(address, 16) for address in bounds.split("-"))
        if rights == "rw-p" and not name and end - start >= least:
            yield start, end


def drop():
    """Leave the zero pages of the GPU's copy out, as a snapshot does. Returns those blocks."""
    block, dropped = 2 * MIB, []
    nothing = bytes(block)
    for start, end in large_areas(ZEROS // 2):
        for at in range(start + -start % block, end - block + 1, block):
            if not libc.memcmp(c_void_p(at), nothing, c_size_t(block)):
                libc.madvise(c_void_p(at), c_size_t(block), mmap.MADV_DONTNEED)
                dropped.append((c_void_p(at), c_size_t(block)))
    return dropped


def map_from_file():
    """Replace the GPU's copy by a private mapping of a file with the same bytes."""
    libc.mmap.restype, mapped = c_void_p, 0
    for start, end in large_areas(128 * MIB):
        # The kernel may have joined it to a neighbour that is in use, such as Python's own heap.
        start, size = start + 32 * MIB, end - start - 64 * MIB
        with tempfile.TemporaryFile() as file:
            file.write((ctypes.c_char * size).from_address(start))
            file.flush()
            rights, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | MAP_FIXED
            place = c_void_p(start), c_size_t(size)
            if libc.mmap(*place, rights, flags, file.fileno(), c_size_t(0)) == start:
                mapped += size
    return {"bytes_from_a_file": mapped}


def drop_and_fault_in():
    dropped, started = drop(), time.monotonic()
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(lambda block: libc.madvise(*block, MADV_POPULATE_WRITE), dropped))
    return {"blocks": len(dropped), "seconds_to_fault_in": round(time.monotonic() - started, 3)}


def main():
    for word in sys.argv[3:]:
        globals()[word]()
    launch = report.pop("launch", plain)
    commands.update(digest=digest, launch=launch, map_from_file=map_from_file)
    commands.update(drop=lambda: {"blocks": len(drop())}, drop_and_fault_in=drop_and_fault_in)
    print(json.dumps({**report, "digest": digest()}), flush=True)
    for line in sys.stdin:
        try:
            answer = commands[line.strip()]()
        except RuntimeError as error:
            answer = str(error)
        print(json.dumps(answer), flush=True)


main()
