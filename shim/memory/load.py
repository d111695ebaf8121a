"""Load a snapshot's packs into restored processes, which are stopped until it is done.

Each step is verified in the pages that it is written from, so no damaged byte reaches a process.
"""

import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from warmpod.api.errors import SnapshotError, printable
from warmpod.api.events import Reason
from warmpod.api.settings import MemorySettings
from warmpod.linux import parallel
from warmpod.shim.fs.journal import Unfilled
from warmpod.shim.memory import process_memory
from warmpod.shim.memory.cgroup_child import CgroupChild
from warmpod.shim.memory.huge_pages import SpareMapping
from warmpod.shim.memory.reader import Reader
from warmpod.snapshot import memory_map
from warmpod.snapshot.manifest import Memory
from warmpod.snapshot.memory_map import Batch, Head, Range
from warmpod.snapshot.ondisk import Layout
from warmpod.store import local

# One thread for each core copies. These join them to keep a disk's queue full, and only then:
# more threads than cores would wait for each other's locks. Each holds up to 8 MiB of a pack.
_DISK_THREADS = 4
_MOST_COPYING = 20
_BYTES_PER_THREAD = 16 << 20
_HUGE_AT_ONCE = 4


@contextmanager
def started(
    layout: Layout,
    memory: Memory,
    files: Sequence[Unfilled],
    pids: dict[int, int],
    settings: MemorySettings,
    await_pack: Callable[[int], None],
    reversed_stages: int = 0,
) -> Iterator[Callable[[float], None]]:
    """`pids` maps the container's numbers to the node's. This process must have no other thread.

    Yields a function that waits until all stages up to a given one are in memory. With
    `reversed_stages`, that many stages after 0 are loaded, and numbered, in the opposite order.
    """
    shared = _Load(layout, memory.shared, pids, settings, await_pack, _shared(layout))
    # Zeros count, because those of a CUDA process are faulted in.
    private_size = memory.loaded - memory.shared + memory.zero
    private = _Load(
        layout, private_size, pids, settings, await_pack, _private(layout, reversed_stages)
    )

    def load_shared() -> None:
        shared.start()
        parallel.each(Unfilled.fill, files, parallel.cores())
        shared.wait(math.inf)

    with ExitStack() as stack:
        child = None
        if memory.shared or files:
            init = next(iter(pids.values()))
            child = stack.enter_context(CgroupChild(init, shared.touch_buffers, load_shared))
        if memory.loaded:
            stack.enter_context(local.loading(layout))
            if private.has_huge_pages:
                private.spares = dict(_spare_mappings(layout, pids))
        stack.callback(private.stop)
        private.start()

        def wait(stage: float) -> None:
            private.wait(stage)
            if child:
                child.wait()

        yield wait


def _spare_mappings(layout: Layout, pids: dict[int, int]) -> Iterator[tuple[int, SpareMapping]]:
    blocks: defaultdict[int, list[Range]] = defaultdict(list)
    for head in memory_map.heads(layout.memory_map):
        blocks[head.pid] += [] if head.shared else head.huge
    for inner in blocks:
        # Where the kernel cannot move pages, each block is collapsed in its place.
        with suppress(OSError):
            if SpareMapping.is_worth_it(blocks[inner]):
                yield inner, SpareMapping(pids[inner], blocks[inner])


def _shared(layout: Layout) -> Iterator[Batch]:
    return memory_map.batches(layout.memory_map, lambda head: bool(head.shared))


def _private(layout: Layout, reversed_stages: int) -> Iterator[Batch]:
    if not reversed_stages:
        yield from memory_map.batches(layout.memory_map, lambda head: not head.shared)
        return

    def is_due(turn: int, head: Head) -> bool:
        return not head.shared and turn == (head.stage and max(0, reversed_stages + 1 - head.stage))

    for turn in range(reversed_stages + 1):
        for batch in memory_map.batches(layout.memory_map, partial(is_due, turn)):
            batch.stage = turn
            yield batch


class _Load:
    def __init__(
        self,
        layout: Layout,
        size: int,
        pids: dict[int, int],
        settings: MemorySettings,
        await_pack: Callable[[int], None],
        batches: Iterator[Batch],
    ) -> None:
        self._pids = pids
        self.has_huge_pages = settings.huge_pages and process_memory.huge_page_size() > 0
        # By the container's own pid, and the stage in which each of those is loaded.
        self.spares: dict[int, SpareMapping] = {}
        self._stages: dict[int, int] = {}
        self._cores = settings.threads or min(parallel.cores(), _MOST_COPYING)
        most = settings.threads or self._cores + _DISK_THREADS
        threads = min(most, -(-size // _BYTES_PER_THREAD))
        self._readers = [
            Reader(layout, await_pack, lambda: self.start(_DISK_THREADS)) for _ in range(threads)
        ]
        self._batches = batches
        self._changed = threading.Condition()
        self._in_flight: Counter[int] = Counter()
        # No batch of an earlier stage is still to be taken.
        self._front = 0 if size else math.inf
        self._error: Exception | None = None

    def touch_buffers(self) -> None:
        for reader in self._readers:
            reader.buffer[:] = bytes(len(reader.buffer))

    def start(self, count: int = 0) -> None:
        with self._changed:
            for _ in range(min(count or self._cores, len(self._readers))):
                threading.Thread(
                    target=self._work, args=(self._readers.pop(),), daemon=True
                ).start()

    def stop(self) -> None:
        """Stop without waiting, because a thread may be stuck on the disk."""
        self._fail(SnapshotError(Reason.INTERRUPTED, "the restore has ended"))

    def wait(self, stage: float) -> None:
        def is_done() -> bool:
            is_taken = self._front > stage or self._front == math.inf
            return bool(self._error) or (is_taken and not any(s <= stage for s in +self._in_flight))

        with self._changed:
            self._changed.wait_for(is_done)
        try:
            if self._error:
                raise self._error
            for inner in [pid for pid in self.spares if self._stages.get(pid, math.inf) <= stage]:
                self.spares.pop(inner).move_into_place()
        except SnapshotError:
            raise
        except Exception as error:  # noqa: BLE001 - the next snapshot does without the loader
            detail = f"memory could not be loaded: {printable(str(error))}"
            raise SnapshotError(Reason.LOAD_FAILED, detail) from None

    def _fail(self, error: Exception) -> None:
        with self._changed:
            self._error = self._error or error
            self._changed.notify_all()

    def _work(self, reader: Reader) -> None:
        try:
            while batch := self._take():
                self._load(batch, reader)
                with self._changed:
                    self._in_flight[batch.stage] -= 1
        except Exception as error:  # noqa: BLE001 - raised again by wait()
            self._fail(error)

    def _take(self) -> Batch | None:
        with self._changed:
            batch = None if self._error else next(self._batches, None)
            self._front = batch.stage if batch else math.inf
            if batch:
                self._in_flight[batch.stage] += 1
                self._stages[batch.pid] = batch.stage
            self._changed.notify_all()
            return batch

    def _load(self, batch: Batch, reader: Reader) -> None:
        with process_memory.opened(self._pids[batch.pid], batch.shared) as target:
            if spare := self.spares.get(batch.pid):
                # The driver would fault in a block of zeros, which has no step.
                target.touch(
                    [start for start, _ in spare.redirected(batch.huge)] * bool(batch.stage)
                )
                for source, ranges in reader.verified(batch.steps):
                    target.write(source, spare.redirected(ranges))
            else:
                self._load_in_place(batch, reader, target)

    def _load_in_place(self, batch: Batch, reader: Reader, target: process_memory.Target) -> None:
        blocks = list(batch.huge)

        def allocate_up_to(address: float) -> None:
            while blocks and blocks[0][0] < address:
                if self.has_huge_pages and not target.make_huge(blocks[:_HUGE_AT_ONCE]):
                    self.has_huge_pages = False
                if batch.stage and not self.has_huge_pages:
                    target.fault_in(blocks[:_HUGE_AT_ONCE])
                del blocks[:_HUGE_AT_ONCE]

        for source, ranges in reader.verified(batch.steps):
            # Just ahead of the writes, which then find the zeroed pages in the CPU's cache.
            allocate_up_to(sum(ranges[-1]))
            target.write(source, ranges)
        allocate_up_to(math.inf)
