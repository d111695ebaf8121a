"""bulk.py MEBIBYTES [PROCESSES]: random bytes, in its own memory or shared with its children."""

import mmap
import multiprocessing
import os
import random
import sys
import threading
import time

from serve import serve

BLOCK = 1 << 20


def filled(mebibytes, flags):
    memory = mmap.mmap(-1, mebibytes * BLOCK, flags)
    # Ten times as quick as asking the kernel for all of it. No two blocks are alike.
    noise = os.urandom(BLOCK)
    for _ in range(mebibytes):
        memory.write(noise.translate(bytes(random.sample(range(256), 256))))
    return memory


def touched(memory):
    """Reads one byte of every page."""
    return hash(memory[:: mmap.PAGESIZE])


def child(line, memory):
    while line.recv():
        line.send(touched(memory))


def touch():
    for line in lines:
        line.send(True)
    return [line.recv() for line in lines] if lines else touched(own)


def tick():
    while True:
        before = time.monotonic()
        time.sleep(0.005)
        gaps[0] = max(gaps[0], time.monotonic() - before)


def warm():
    """See warm_memory in the benchmark. This is for the page cache that a dump fills."""
    with mmap.mmap(-1, (size + 512) * BLOCK, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        for offset in range(0, len(memory), mmap.PAGESIZE):
            memory[offset] = 1
    longest_pause()


def longest_pause():
    time.sleep(0.02)
    longest, gaps[0] = gaps[0], 0
    return longest


size, count = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
lines, shared, gaps = [], [], [0]
for _ in range(count):
    ours, theirs = multiprocessing.Pipe()
    shared.append(filled(size // count, mmap.MAP_SHARED))
    multiprocessing.Process(target=child, args=(theirs, shared[-1]), daemon=True).start()
    lines.append(ours)
own = None if count else filled(size, mmap.MAP_PRIVATE)
threading.Thread(target=tick, daemon=True).start()
serve(touch, warm, longest_pause)
