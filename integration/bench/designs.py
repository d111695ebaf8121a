"""designs.py FOLDER DESIGN: the seconds to put its packs into an idle process, one way or another.

Each way checks the bytes too. Runs inside the node.
"""

import mmap
import os
import signal
import sys
import time
from pathlib import Path

from warmpod.linux import page_cache, parallel
from warmpod.shim.memory import process_memory
from warmpod.snapshot import memory_map

STEP, SLOT, HUGE = 1 << 20, 32 << 20, process_memory.huge_page_size()
PACKS, DESIGN = list(Path(sys.argv[1]).iterdir()), sys.argv[2]


def load(index):
    buffer, address = page_cache.aligned_buffer(HUGE)[:STEP], start + index * SLOT
    with PACKS[index].open("rb", buffering=0) as file, process_memory.opened(pid) as target:
        while count := file.readinto(buffer):
            if DESIGN == "collapse" and address % (2 * HUGE) == 0:
                target.make_huge([(address, HUGE), (address + HUGE, HUGE)])
            memory_map.checksum(buffer[:count])
            target.write(page_cache.address_of(buffer), [(address, count)])
            address += count


def map_privately(index):
    with PACKS[index].open("rb") as file:
        kept.append(mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE))
    memory_map.checksum(kept[-1])


kept, whole = [], mmap.mmap(-1, (len(PACKS) + 1) * SLOT, mmap.MAP_PRIVATE)
start = -(-page_cache.address_of(memoryview(whole)) // SLOT) * SLOT
if DESIGN == "advise":
    whole.madvise(mmap.MADV_HUGEPAGE)
if not (pid := os.fork()):
    signal.pause()
started = time.perf_counter()
parallel.each(map_privately if DESIGN == "map" else load, range(len(PACKS)), os.cpu_count())
print(time.perf_counter() - started)
os.kill(pid, signal.SIGKILL)
