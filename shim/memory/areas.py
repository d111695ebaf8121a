"""Divide a dump's pages into those that the loader brings back and those that CRIU must."""

import bisect
import glob
import mmap
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from warmpod.shim.memory.page_sink import PageSink
from warmpod.shim.memory.spans import Area, ImageSpan, PageImage, Pages, without
from warmpod.shim.oci.images import FILES, HEADER_BYTES, Image, framed, frames, pages_path, pb

# From CRIU's image.h and pagemap.h.
_REGULAR, _ANON_SHARED, _ANON_PRIVATE = 1, 1 << 8, 1 << 9
_SYSV, _MEMFD = 1 << 10, 1 << 14
_AIO_RING, _SHADOW_STACK, _PLUGINS = 1 << 13, 1 << 15, 1 << 27
_PRESENT = 1 << 2
_MAP_GROWSDOWN, _MAP_HUGETLB = 0x100, 0x40000
_WRITE_SEALS = 0x8 | 0x10
# Room for a signal's frame below a stack pointer.
_NEAR_STACK = 64 << 10
_COPY_BLOCK = 1 << 20
_EVERYTHING = Area(0, 1 << 62)


def sources(folder: str, cuda_pids: Sequence[int]) -> list[PageImage]:
    """The dump's page images, in the order of loading."""
    tasks = Image(os.path.join(folder, "pstree.img"), pb.pstree_entry).entries
    # A zombie has no memory.
    tasks = [task for task in tasks if os.path.exists(f"{folder}/mm-{task.pid}.img")]
    maps = {t.pid: Image(f"{folder}/mm-{t.pid}.img", pb.mm_entry).entries[0].vmas for t in tasks}
    inherited = _inherited(tasks, maps)
    stages = {pid: stage for stage, pid in enumerate(reversed(cuda_pids), start=1)}
    found = []
    for task in tasks:
        own = [
            (vma.start, vma.end)
            for vma in maps[task.pid]
            if vma.status & _ANON_PRIVATE and _is_plain(vma)
            if (vma.start, vma.end) not in inherited[task.pid]
        ]
        areas = list(map(Area._make, without(own, _kernel_writes_to(folder, task.threads))))
        pagemap = f"{folder}/pagemap-{task.pid}.img"
        found.append(PageImage(stages.get(task.pid, 0), task.pid, "", pagemap, areas))
    holders = _holders(folder, maps)
    for path in glob.glob(f"{glob.escape(folder)}/pagemap-shmem-*.img"):
        holder = holders.get(int(path.removesuffix(".img").rpartition("-")[2]))
        found.append(PageImage(0, *(holder or (0, "")), path, [_EVERYTHING] if holder else []))
    return sorted(found)


def _is_plain(vma: Any) -> bool:
    is_special = vma.status & (_AIO_RING | _SHADOW_STACK | _PLUGINS)
    is_special = is_special or vma.flags & (_MAP_GROWSDOWN | _MAP_HUGETLB)
    return bool(vma.status & _REGULAR and vma.prot & mmap.PROT_WRITE and not is_special)


def _inherited(tasks: list[Any], maps: dict[int, Any]) -> dict[int, set[tuple[int, int]]]:
    """Where a parent and a child have the same mapping, CRIU shares the equal pages again."""
    bounds = {pid: {(vma.start, vma.end) for vma in vmas} for pid, vmas in maps.items()}
    found: dict[int, set[tuple[int, int]]] = defaultdict(set)
    for task in tasks:
        both = bounds[task.pid] & bounds.get(task.ppid, set())
        found[task.pid] |= both
        found[task.ppid] |= both
    return found


def _kernel_writes_to(folder: str, threads: Sequence[int]) -> list[tuple[int, int]]:
    """The pages that the kernel may write before a restored thread stops: rseq and signals."""
    places = []
    for thread in threads:
        (core,) = Image(f"{folder}/core-{thread}.img", pb.core_entry).entries
        registers = core.ti_aarch64 if core.HasField("ti_aarch64") else core.thread_info
        rseq, signal_stack = core.thread_core.rseq_entry, core.thread_core.sas
        places += [
            (registers.gpregs.sp - _NEAR_STACK, registers.gpregs.sp + 1),
            (rseq.rseq_abi_pointer, rseq.rseq_abi_pointer + rseq.rseq_abi_size),
            (signal_stack.ss_sp, signal_stack.ss_sp + signal_stack.ss_size),
        ]
    page = mmap.PAGESIZE
    return [(start // page * page, -(-end // page) * page) for start, end in places if start < end]


def _holders(folder: str, maps: dict[int, Any]) -> dict[int, tuple[int, str]]:
    """Map CRIU's id of each shared memory object to a process that holds it, and how it does."""
    memfds, holders = _open_memfds(folder), {}
    for pid, vmas in maps.items():
        for vma in vmas:
            if vma.status & _MEMFD and vma.shmid in memfds:
                holders[memfds[vma.shmid]] = pid, f"at/{vma.start}"
            elif vma.status & (_ANON_SHARED | _SYSV) and not vma.flags & _MAP_HUGETLB:
                holders[vma.shmid] = pid, f"at/{vma.start}"
        (ids,) = Image(f"{folder}/ids-{pid}.img", pb.task_kobj_ids_entry).entries
        if memfds and os.path.exists(table := f"{folder}/fdinfo-{ids.files_id}.img"):
            held = (item for item in Image(table, pb.fdinfo_entry).entries if item.id in memfds)
            holders |= {memfds[item.id]: (pid, f"fd/{item.fd}") for item in held}
    return holders


def _open_memfds(folder: str) -> dict[int, int]:
    """Map the id of each open memfd that can be written to the id of its shared memory object."""
    if not os.path.exists(path := os.path.join(folder, "memfd.img")):
        return {}
    inodes = Image(path, pb.memfd_inode_entry).entries
    plain = {i.inode_id: i.shmid for i in inodes if not (i.seals & _WRITE_SEALS or i.hugetlb_flag)}
    files = Image(os.path.join(folder, FILES), pb.file_entry).each("memfd")
    return {file.id: plain[file.inode_id] for file in files if file.inode_id in plain}


def take(source: PageImage, sink: PageSink) -> Iterator[tuple[Pages, ImageSpan]]:
    """Yields what is in the source's areas, and rewrites its images to hold only the rest."""
    folder, draft = os.path.dirname(source.pagemap), f"{source.pagemap}.draft"
    with open(source.pagemap, "rb") as old, open(draft, "wb") as new:
        new.write(old.read(HEADER_BYTES))
        messages = frames(old)
        head = pb.pagemap_head.FromString(next(messages))
        new.write(framed(head))
        pages, block = sink.pages(head.pages_id), memoryview(bytearray(_COPY_BLOCK))
        with open(pages_path(folder, head.pages_id), "xb") as rest:
            for entry, position, size, offset, area in _pieces(messages, source.areas):
                if area:
                    yield pages, ImageSpan(area, position, size, offset)
                    continue
                entry.vaddr, entry.nr_pages = position, size // mmap.PAGESIZE
                new.write(framed(entry))
                for at in range(offset, offset + size, _COPY_BLOCK):
                    pages.read(part := block[: offset + size - at], at)
                    rest.write(part)
                    pages.discard(at, len(part))
    os.replace(draft, source.pagemap)


def _pieces(
    messages: Iterator[bytes], areas: list[Area]
) -> Iterator[tuple[Any, int, int, int, Area | None]]:
    ends, offset = [area.end for area in areas], 0
    for entry in map(pb.pagemap_entry.FromString, messages):
        if not entry.flags & _PRESENT or not entry.HasField("nr_pages"):
            raise ValueError("a pagemap has an entry of an unknown kind")
        position, stop = entry.vaddr, entry.vaddr + entry.nr_pages * mmap.PAGESIZE
        while position < stop:
            index = bisect.bisect_right(ends, position)
            area = areas[index] if index < len(areas) else None
            is_inside = area is not None and area.start <= position
            edge = stop if area is None else area.end if is_inside else area.start
            size = min(stop, edge) - position
            yield entry, position, size, offset, area if is_inside else None
            position, offset = position + size, offset + size
