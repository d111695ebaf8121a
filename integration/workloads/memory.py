"""Holds memory of every kind, and reports how the kernel treats it."""

import ctypes
import fcntl
import hashlib
import mmap
import os
import random
import re
import time
from multiprocessing import shared_memory
from pathlib import Path

from serve import serve

MIB = 1 << 20
SIZE = 24 * MIB
libc = ctypes.CDLL(None)
libc.shmat.restype = ctypes.c_void_p


def filled(memory):
    memory[: len(memory)] = os.urandom(len(memory))
    return memory


def private(size=SIZE):
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE)


def address(memory):
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def memfd(seals=0):
    fd = os.memfd_create("data", os.MFD_ALLOW_SEALING)
    os.write(fd, os.urandom(SIZE + 5))
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, seals)
    return fd


def digest(data):
    return hashlib.sha1(data).hexdigest()


inherited = filled(private())
inherited.madvise(mmap.MADV_DONTDUMP)
for _ in range(3):
    if not os.fork():
        time.sleep(1000)
held = {
    "inherited": inherited,
    "dense": filled(private(2 * SIZE)),
    "sparse": private(4 * SIZE),
    "zeros": filled(private()),
    "weights": private(),
    "read-only": filled(private(4 * MIB)),
    "no huge pages": filled(private(8 * MIB)),
    "shared": filled(mmap.mmap(-1, SIZE)),
    "mapped memfd": mmap.mmap(memfd(), SIZE - MIB, offset=MIB),
    "named": filled((block := shared_memory.SharedMemory(create=True, size=SIZE)).buf),
}
segment = libc.shmat(libc.shmget(0, SIZE, 0o1600), None, 0)
held["system v"] = filled(memoryview((ctypes.c_char * SIZE).from_address(segment)).cast("B"))
fds = {"memfd": memfd(), "sealed memfd": memfd(fcntl.F_SEAL_WRITE)}
held["sparse"][::MIB] = os.urandom(4 * SIZE // MIB)
held["zeros"][MIB:-MIB] = bytes(SIZE - 2 * MIB)
held["no huge pages"].madvise(mmap.MADV_NOHUGEPAGE)
libc.mprotect(ctypes.c_void_p(address(held["read-only"])), 4 * MIB, mmap.PROT_READ)
# As bfloat16 widened to float32 is, and at an offset that differs from pod to pod.
weights, offset = bytearray(random.Random(0).randbytes(SIZE - MIB)), random.randrange(MIB)
weights[::4] = weights[1::4] = bytes(len(weights) // 4)
held["weights"][offset : offset + len(weights)] = weights
del weights


def digests():
    found = {name: digest(memory) for name, memory in held.items()}
    return found | {name: digest(os.pread(fd, 2 * SIZE, 0)) for name, fd in fds.items()}


def mappings():
    """Of each kind: the flags of its mapping, and how much of that is in huge pages."""
    found = {}
    for part in re.split(r"\n(?=\w+-\w+ )", Path("/proc/self/smaps").read_text()):
        start, end = (int(number, 16) for number in part.split()[0].split("-"))
        for name, memory in held.items():
            if start <= address(memory) < end:
                huge = int(re.search(r"AnonHugePages: +(\d+)", part)[1]) << 10
                is_whole = address(memory) + len(memory) <= end
                found[name] = [re.search(r"VmFlags: (.*)", part)[1], is_whole, huge]
    return found


def charged():
    """Private and shared bytes in the container's cgroup."""
    file = next(filter(Path.exists, map(Path, ("/sys/fs/cgroup/memory", "/sys/fs/cgroup"))))
    counters = dict(map(str.split, (file / "memory.stat").read_text().splitlines()))
    return [int(counters.get("rss") or counters["anon"]), int(counters["shmem"])]


def fork():
    """A child's writes reach shared memory, and no other."""
    before = digests()
    if not (child := os.fork()):
        for name in ("dense", "shared", "mapped memfd"):
            held[name][MIB] ^= 1
        os._exit(0)
    os.waitpid(child, 0)
    return sorted(name for name, found in digests().items() if found != before[name])


def grow():
    dense = held["dense"]
    dense.resize(8 * SIZE)
    return [digest(dense[: 2 * SIZE]), dense[2 * SIZE : 3 * SIZE] == bytes(SIZE)]


def drop():
    """A part that starts and ends inside huge pages, and then a page in each of those again."""
    dense, start, length = held["dense"], 3 * MIB + mmap.PAGESIZE, SIZE
    dense.madvise(mmap.MADV_DONTNEED, start, length)
    dense[start : start + length : MIB] = bytes(length // MIB)
    return digest(dense[: 2 * SIZE])


serve(digests, mappings, charged, fork, grow, drop)
