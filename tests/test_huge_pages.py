"""Pages that are moved into a stopped process leave no trace but their size."""

import itertools
import mmap
import os
import re
import signal
from pathlib import Path

import pytest

from warmpod.linux import page_cache, procfs
from warmpod.shim.memory import process_memory
from warmpod.shim.memory.huge_pages import SpareMapping

HUGE = 2 << 20


def mappings(pid):
    smaps = Path(f"/proc/{pid}/smaps").read_text()
    return re.findall(r"^(\w+-\w+) .*\n(?:[A-Z].*\n)*?VmFlags:(.*)", smaps, re.MULTILINE)


@pytest.fixture
def stopped():
    """A stopped child, the address of its empty memory, and a pipe that it reads once it runs."""
    memory, (reading, writing) = mmap.mmap(-1, 12 * HUGE, mmap.MAP_PRIVATE), os.pipe()
    start = page_cache.address_of(memoryview(memory))
    start += -start % HUGE
    memory.madvise(
        mmap.MADV_NOHUGEPAGE, start - page_cache.address_of(memoryview(memory)) + 8 * HUGE, HUGE
    )
    if not (pid := os.fork()):
        os._exit(os.read(reading, 1)[0])
    os.kill(pid, signal.SIGSTOP)
    os.waitpid(pid, os.WUNTRACED)
    yield pid, start, writing
    if procfs.status(pid):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def test_bytes_arrive_in_huge_pages_and_the_process_is_as_it_was(stopped):
    pid, start, pipe = stopped
    before = mappings(pid), procfs.descriptors(pid)
    data = memoryview(bytearray(os.urandom(10 * HUGE)))
    # Ranges begin and end on both sides of each block's edges.
    cuts = [0, 4096, HUGE + 4096, 3 * HUGE - 4096, 7 * HUGE + 8192, 10 * HUGE]
    ranges = [(start + low, high - low) for low, high in itertools.pairwise(cuts)]

    spare = SpareMapping(pid, [(start + block * HUGE, HUGE) for block in (1, 2, 5, 7, 8)])
    with process_memory.opened(pid) as target:
        target.write(page_cache.address_of(data), spare.redirected(ranges))
        spare.move_into_place()
        found = memoryview(bytearray(len(data)))
        target.read(page_cache.address_of(found), [(start, len(data))])

    assert found == data
    assert (mappings(pid), procfs.descriptors(pid)) == before
    huge = re.search(r"AnonHugePages: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())
    assert int(huge[1]) << 10 >= 4 * process_memory.huge_page_size()
    assert procfs.status(pid)["State"].startswith("T")
    os.kill(pid, signal.SIGCONT)
    os.write(pipe, b"\7")
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
