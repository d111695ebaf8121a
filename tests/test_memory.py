"""From a dump's pages to packs, and from those into this process."""

import math
import mmap
import os
import random
import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmpod.api.errors import SnapshotError
from warmpod.api.settings import Compress, MemorySettings
from warmpod.linux import cgroups, page_cache
from warmpod.shim.memory import compression, load, pack, segments, spans
from warmpod.shim.memory.dedup import Dedup
from warmpod.shim.memory.reader import Reader
from warmpod.shim.memory.spans import Area, ImageSpan, PageImage, Pages
from warmpod.snapshot import memory_map, ondisk
from warmpod.snapshot.ondisk import Layout
from warmpod.store.local import Store

PAGE = mmap.PAGESIZE
UNTOUCHED = b"\x07"
KINDS = {
    "random": lambda size: random.Random(size).randbytes(size),
    "zero": bytes,
    "almost zero": lambda size: (bytes(PAGE - 1) + b"\1") * (size // PAGE),
    "absent": lambda size: UNTOUCHED * size,
}
runs = st.lists(
    st.tuples(st.sampled_from(list(KINDS)), st.integers(1, 700)), min_size=1, max_size=6
)


def packed(folder, parts, compress=Compress.NEVER, others=(), shared=""):
    """`parts` are a stage, an address and bytes."""
    layout, scratch = Layout(tempfile.mkdtemp(dir=folder)), tempfile.mkdtemp(dir=folder)
    dump = b"".join(data for *_, data in parts)
    pages, offset, pieces = Pages([f"{scratch}/{number}" for number in range(3)]), 0, []
    for number, start in enumerate(range(0, len(dump), spans.STRIPE)):
        with open(pages.paths[number % 3], "ab") as file:
            file.write(dump[start : start + spans.STRIPE])
    by_stage = {}
    for stage, address, data in parts:
        by_stage.setdefault(stage, []).append(
            (pages, ImageSpan(Area(0, 0), address, len(data), offset))
        )
        offset += len(data)
    for stage, found in by_stage.items():
        pieces += segments.of(PageImage(stage, 1, shared, "", []), found)
    with closing(Dedup(layout, others, scratch)) as lending:
        return layout, pack.write(layout, iter(pieces), lending, compress, lambda: None)


def loading(layout, memory, huge_pages=True, await_pack=lambda _: None, reverse=0, threads=0):
    settings = MemorySettings(huge_pages=huge_pages, threads=threads)
    return load.started(layout, memory, [], {1: os.getpid()}, settings, await_pack, reverse)


def room(size):
    view = memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
    return view, page_cache.address_of(view)


@given(runs, st.sampled_from([Compress.NEVER, Compress.ALWAYS]))
def test_any_memory_comes_back_and_no_zero_page_is_stored(runs, compress):
    contents = [(kind, KINDS[kind](count * PAGE)) for kind, count in runs]
    expected = b"".join(data for _, data in contents)
    (view, base), parts, offset = room(len(expected)), [], 0
    for kind, data in contents:
        if kind == "absent":
            view[offset : offset + len(data)] = data
        else:
            parts.append((0, base + offset, data))
        offset += len(data)

    with tempfile.TemporaryDirectory() as folder:
        layout, memory = packed(folder, parts, compress)
        with loading(layout, memory) as wait:
            wait(math.inf)
        stored = sum(file.stat().st_size for file in Path(layout.memory).iterdir())

    assert bytes(view) == expected
    assert memory.zero == sum(len(data) for kind, data in contents if kind == "zero")
    assert stored == memory.loaded - memory.reused - memory.compressed


@pytest.mark.parametrize("compress", [Compress.NEVER, Compress.ALWAYS])
@pytest.mark.parametrize("is_damaged", [False, True])
def test_shifted_bytes_are_borrowed_unless_the_lender_is_damaged(tmp_path, compress, is_damaged):
    weights = bytes(byte & 15 for byte in random.Random(0).randbytes(1 << 20))
    weights = b"".join(weights.translate(bytes(range(n, 256)) + bytes(n)) for n in range(8))
    lender, _ = packed(tmp_path, [(0, 0, weights)], compress)
    for file in Path(lender.memory).iterdir() if is_damaged else ():
        file.write_bytes(file.read_bytes().replace(b"\x08", b"\x09"))
    shifted = b"x" * 100 + weights[:-100]
    view, base = room(len(shifted))

    layout, memory = packed(tmp_path, [(0, base, shifted)], others=[lender])

    shutil.rmtree(lender.path)
    with loading(layout, memory) as wait:
        wait(math.inf)
    assert bytes(view) == shifted
    assert memory.reused == 0 if is_damaged else memory.reused > 0.8 * len(weights)


def test_a_stage_can_be_awaited_while_a_later_one_is_stuck_on_the_disk(tmp_path):
    view, base = room(2 * PAGE)
    layout, memory = packed(tmp_path, [(1, base, b"a" * PAGE), (2, base + PAGE, b"b" * PAGE)])
    (second,) = (file for file in Path(layout.memory).iterdir() if b"b" in file.read_bytes())
    second.unlink()
    os.mkfifo(second)

    with loading(layout, memory) as wait:
        wait(1)
        assert bytes(view) == b"a" * PAGE + bytes(PAGE)
        second.write_bytes(b"")
        with pytest.raises(SnapshotError, match="is damaged"):
            wait(2)


@pytest.mark.parametrize("reverse", [2, 3, 4])
def test_stages_can_be_loaded_last_first_and_none_is_left_out(tmp_path, reverse):
    view, base = room(4 * PAGE)
    parts = [(stage, base + stage * PAGE, bytes([stage + 1]) * PAGE) for stage in range(4)]
    layout, memory = packed(tmp_path, parts)
    order = []

    def note(number):
        order.append(Path(layout.pack(number)).read_bytes()[0] - 1)

    with loading(layout, memory, await_pack=note, reverse=reverse) as wait:
        wait(math.inf)

    assert bytes(view) == b"".join(data for *_, data in parts)
    assert (order[0], order[-2:]) == (0, [2, 1])


def test_cached_pack_cannot_change_between_its_check_and_its_use(tmp_path):
    layout, _ = packed(tmp_path, [(0, 0, b"a" * PAGE)])
    ((batch,), (file,)) = memory_map.batches(layout.memory_map), Path(layout.memory).iterdir()
    file.read_bytes()
    steps = Reader(layout, lambda _: None, lambda: None).verified(batch.steps)

    address, _ = next(steps)

    with pytest.raises(BlockingIOError):
        os.open(file, os.O_WRONLY | os.O_NONBLOCK)
    assert page_cache.view_at(address, PAGE) == b"a" * PAGE


def test_pack_that_a_writer_has_open_is_copied_before_its_check(tmp_path):
    layout, _ = packed(tmp_path, [(0, 0, b"a" * PAGE)])
    ((batch,), (file,)) = memory_map.batches(layout.memory_map), Path(layout.memory).iterdir()
    file.read_bytes()

    with file.open("r+b", buffering=0) as writer:
        address, _ = next(steps := Reader(layout, lambda _: None, print).verified(batch.steps))
        writer.write(b"b")

    assert page_cache.view_at(address, PAGE) == b"a" * PAGE
    steps.close()


@pytest.mark.parametrize("huge_pages", [True, False])
@pytest.mark.parametrize("is_cuda", [True, False])
def test_zeros_are_faulted_in_only_for_a_cuda_process(tmp_path, is_cuda, huge_pages):
    view, base = room(80 << 20)
    skip = -base % (2 << 20)
    expected = bytes(40 << 20) + b"a" * PAGE + bytes((36 << 20) - PAGE)
    layout, memory = packed(tmp_path, [(int(is_cuda), base + skip, expected)])

    with loading(layout, memory, huge_pages) as wait:
        wait(math.inf)

    with open("/proc/self/pagemap", "rb") as pagemap:
        entries = os.pread(pagemap.fileno(), len(expected) // PAGE * 8, (base + skip) // PAGE * 8)
    present = sum(entry >> 63 for entry in memoryview(entries).cast("Q")) * PAGE
    assert present == len(expected) if is_cuda else present <= 2 << 20
    assert (memory.loaded, view[skip : skip + len(expected)] == expected) == (PAGE, True)


@pytest.mark.parametrize("threads", [1, 3])
def test_loader_uses_as_many_threads_as_the_config_says(tmp_path, monkeypatch, threads):
    view, base = room(80 << 20)
    layout, memory = packed(tmp_path, [(0, base, data := os.urandom(len(view)))])
    started, work = [], load._Load._work
    monkeypatch.setattr(load._Load, "_work", lambda *given: started.append(1) or work(*given))

    with loading(layout, memory, threads=threads) as wait:
        wait(math.inf)

    assert (len(started), view[:] == data) == (threads, True)


ranges = st.lists(st.tuples(st.integers(0, 60), st.integers(1, 9)), max_size=5)


@given(st.sets(st.integers(0, 60), max_size=8), ranges)
def test_holes_are_cut_out_of_ranges(edges, holes):
    edges, holes = sorted(edges), [(start, start + size) for start, size in holes]
    whole = list(zip(edges[::2], edges[1::2], strict=False))

    def points(found):
        return [point for start, end in found for point in range(start, end)]

    assert points(spans.without(whole, holes)) == sorted({*points(whole)} - {*points(holes)})


def test_compression_is_for_storage_that_is_slower_than_the_cores():
    assert compression.worthwhile_ratio(250e6, cores=8) > 0.7
    assert compression.worthwhile_ratio(3e9, cores=2) < 0


def test_format_2_opens_and_loads(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parent / "samples/store-2", tmp_path / "store")
    (found,) = Store(str(tmp_path / "store")).find()
    ondisk.verify_metadata(found.layout, found.manifest)
    ondisk.verify_pages(found.layout, found.manifest)
    monkeypatch.setattr(cgroups, "share_memory_of", lambda _: None)

    with open(os.dup2(os.memfd_create("sample"), 777), "r+b") as file:
        file.truncate(3 * 4096)
        with loading(found.layout, found.manifest.memory) as wait:
            wait(math.inf)

        assert file.read() == b"text" * 1024 + bytes(4096) + random.Random(2).randbytes(4096)
