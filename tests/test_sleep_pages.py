"""The table of a sleeping process's dropped pages."""

import mmap
import random
import subprocess

import pytest

from warmpod.linux import ptrace
from warmpod.shim.sleep import pages
from warmpod.shim.sleep.extents import Extent, Extents
from warmpod.snapshot.memory_map import MAX_STEP, Block

PAGE = mmap.PAGESIZE


def by_address(extents):
    return {at: (e.block, e.offset + at - e.start) for e in extents for at in range(e.start, e.end)}


@pytest.mark.parametrize("seed", range(20))
def test_table_follows_unmaps_and_moves_as_a_page_table_would(seed):
    seeded, table, model = random.Random(seed), Extents(), {}

    for number in range(150):
        start, size = seeded.randrange(100), seeded.randrange(1, 20)
        action, new = seeded.choice(["add", "add", "remove", "move"]), seeded.randrange(100)
        taken = {at: model.pop(at) for at in range(start, start + size) if at in model}
        assert by_address(table.within(start, start + size)) == taken
        if action == "add":
            table.add(extent := Extent(start, start + size, number, 7))
            model |= by_address([extent])
        elif action == "remove":
            table.remove(start, start + size)
        else:
            table.remove(new, min(start, new + size))
            table.remove(max(new, start + size), new + size)
            table.move(start, new, size)
            model = {at: place for at, place in model.items() if not new <= at < new + size}
            model |= {at + new - start: place for at, place in taken.items()}
        assert by_address(table) == model


def test_late_report_of_a_moves_old_range_spares_what_has_moved_there_since():
    table = Extents([Extent(0, 10, "first", 0), Extent(20, 30, "second", 0)])

    table.move(0, 40, 10)
    table.move(20, 0, 10)
    table.unmap(20, 30)
    table.unmap(0, 10)

    assert list(table) == [Extent(0, 10, "second", 0), Extent(40, 50, "first", 0)]
    with pytest.raises(OSError, match="their order is not known"):
        table.move(0, 40, 10)


def test_only_whole_unchanged_pages_of_a_snapshots_step_are_reused():
    block = Block(0, 0, 0, 0, 0, [(10 * PAGE + 100, 4 * PAGE), (20 * PAGE, PAGE)])
    stored = random.Random(1).randbytes(5 * PAGE)
    live = bytearray(stored)
    live[2 * PAGE] ^= 1

    found = pages._unchanged(block, bytes(live), memoryview(stored))

    assert [(e.start // PAGE, e.end // PAGE, e.offset) for e in found] == [
        (11, 12, PAGE - 100),
        (13, 14, 3 * PAGE - 100),
        (20, 21, 4 * PAGE),
    ]


def test_groups_cover_every_byte_once_and_fit_a_block():
    spans = [(PAGE, 3 * PAGE), (MAX_STEP - PAGE, 3 * MAX_STEP + PAGE)]

    groups = list(pages._groups(spans))

    assert pages.areas.joined([span for group in groups for span in group]) == spans
    assert [sum(b - a for a, b in group) for group in groups] == [
        3 * PAGE,
        MAX_STEP,
        MAX_STEP,
        PAGE,
    ]


def test_call_that_fails_inside_a_held_process_is_an_error():
    madvise, unaligned = 28, 1
    with subprocess.Popen(["sleep", "600"]) as child:
        try:
            with ptrace.Hold(child.pid) as hold, hold.calling(child.pid) as call:
                with pytest.raises(OSError, match="Invalid argument"):
                    call(madvise, unaligned, 4096, 4)
                assert call(39) == child.pid
        finally:
            child.kill()
