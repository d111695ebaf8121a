"""Finds cryptographic generators in the memory of processes that the agent cannot reseed."""

import os
import re
import struct
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

from warmpod.linux import procfs
from warmpod.linux.syscalls import closing
from warmpod.shim.workload import agents

_INT_MAX = 2**31 - 1
# The limits of OpenSSL's AES-256 generator. Its counters and the time of its last seed follow.
_LIMITS = struct.pack("7Q", 1 << 16, 32, _INT_MAX, 16, _INT_MAX, _INT_MAX, _INT_MAX)
_SEEDED = struct.Struct("8xqq")
_SEED_LIFETIMES = (7 * 60, 60 * 60)
# Python packages with a copy of OpenSSL that the `ssl` module does not reach.
_BUNDLED_OPENSSL = re.compile(r"/libcrypto-|/cryptography/")
_NODE = re.compile(r"/(node|nodejs|libnode\.so[.\d]*)$")
# V8 has this name in its heap once Node's crypto module has been compiled.
_NODE_POOL = b"getBufferedUUID"
# Small objects come from the heap or from an allocator's arenas. The bulk is weights and caches.
_LARGEST_ARENA = 1 << 30
_CHUNK = 4 << 20


def expire_openssl(pids: Iterable[int]) -> None:
    """Make each generator's seed look too old, so that its next use takes one from the kernel.

    OpenSSL otherwise reseeds only for a new pid, and a restore keeps the pid. The processes must be
    frozen.
    """
    for pid in pids:
        if agents.has_agent(pid) and not _maps(pid, _BUNDLED_OPENSSL):
            continue
        with suppress(*procfs.GONE), closing(os.open(f"/proc/{pid}/mem", os.O_RDWR)) as memory:
            for address in _search(pid, memory, _LIMITS):
                state = os.pread(memory, _SEEDED.size, address).ljust(_SEEDED.size)
                seeded, lifetime = _SEEDED.unpack(state)
                if lifetime in _SEED_LIFETIMES and 0 < seeded <= time.time() + lifetime:
                    os.pwrite(memory, bytes(8), address + 8)


def has_node_pool(pid: int) -> bool:
    """randomUUID and randomInt hand out bytes that they drew earlier, from the JavaScript heap."""
    return _maps(pid, _NODE) and holds(pid, _NODE_POOL)


def holds(pid: int, wanted: bytes) -> bool:
    """Whether those bytes are on the process's heap."""
    with suppress(*procfs.GONE), closing(os.open(f"/proc/{pid}/mem", os.O_RDONLY)) as memory:
        return any(_search(pid, memory, wanted))
    return False


def _maps(pid: int, pattern: re.Pattern[str]) -> bool:
    return any(pattern.search(mapping.path) for mapping in procfs.mappings(pid))


def _search(pid: int, memory: int, wanted: bytes) -> Iterator[int]:
    """The address after each occurrence."""
    for start, end in _used(pid):
        for first in range(start, end, _CHUNK):
            # A process that runs may have unmapped it by now.
            with suppress(OSError):
                data, at = os.pread(memory, min(end - first, _CHUNK + len(wanted)), first), 0
                while (at := data.find(wanted, at) + 1) > 0:
                    yield first + at - 1 + len(wanted)


def _used(pid: int) -> Iterator[tuple[int, int]]:
    """Ranges of private memory that have pages. Reading any other would give it one."""
    for start, end, rights, _, path in procfs.mappings(pid):
        is_arena = (not path or path.startswith("[anon:")) and end - start <= _LARGEST_ARENA
        if rights.startswith("rw") and rights.endswith("p") and (is_arena or path == "[heap]"):
            yield from procfs.page_runs(pid, start, end, _has_content)


def _has_content(flags: int) -> bool:
    return bool(flags & (procfs.PRESENT | procfs.SWAPPED))
