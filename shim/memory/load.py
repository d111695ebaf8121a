"""Load a snapshot's packs into restored processes, which are stopped until it is done.

Each step is verified in the buffer that it is written from, so no damaged byte reaches a process.
"""

import os
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack

from shim.memory import remote
from warmpod import memory_map, page_cache, snapshot, store
from warmpod.errors import Refusal, printable
from warmpod.memory_map import Batch, Step
from warmpod.reasons import Reason
from warmpod.snapshot import Layout

# At least enough to keep a disk's queue full while some of them copy. Each has a 2 MiB buffer.
_THREADS = range(6, 33)
_BYTES_PER_THREAD = 16 << 20


class Load:
    """Starts on entry. `pids` maps the container's numbers to the node's."""

    def __init__(self, layout: Layout, size: int, pids: dict[int, int], huge_pages: bool) -> None:
        self._layout, self._pids = layout, pids
        self._huge = remote.huge_page_size() if huge_pages else 0
        wanted = min(max(len(os.sched_getaffinity(0)), _THREADS.start), _THREADS.stop - 1)
        self._threads = min(wanted, -(-size // _BYTES_PER_THREAD))
        self._batches = memory_map.batches(layout.memory_map)
        self._changed = threading.Condition()
        self._in_flight: Counter[int] = Counter()
        # No batch of an earlier stage is still to be taken.
        self._front = 0 if size else float("inf")
        self._error: Exception | None = None
        self._held = ExitStack()

    def __enter__(self) -> "Load":
        if self._threads:
            self._held.enter_context(store.loading(self._layout))
        for _ in range(self._threads):
            threading.Thread(target=self._work, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        """It does not wait: a thread may be stuck on the disk."""
        self._fail(Refusal(Reason.INTERRUPTED, "the restore has ended"))
        self._held.close()

    def wait(self, stage: float = float("inf")) -> None:
        """Until all of the stages up to this one are in memory."""

        def is_settled() -> bool:
            is_taken = self._front > stage or self._front == float("inf")
            return bool(self._error) or (is_taken and not any(s <= stage for s in +self._in_flight))

        with self._changed:
            self._changed.wait_for(is_settled)
            if isinstance(self._error, Refusal):
                raise self._error
            if self._error:
                detail = f"memory could not be loaded: {printable(str(self._error))}"
                raise Refusal(Reason.LOAD_FAILED, detail)

    def _fail(self, error: Exception) -> None:
        with self._changed:
            self._error = self._error or error
            self._changed.notify_all()

    def _work(self) -> None:
        try:
            reader = Reader(self._layout)
            while batch := self._take():
                self._load(batch, reader)
                with self._changed:
                    self._in_flight[batch.stage] -= 1
        except Exception as error:  # noqa: BLE001 - raised again by wait()
            self._fail(error)

    def _take(self) -> Batch | None:
        with self._changed:
            batch = None if self._error else next(self._batches, None)
            self._front = batch.stage if batch else float("inf")
            if batch:
                self._in_flight[batch.stage] += 1
            self._changed.notify_all()
            return batch

    def _load(self, batch: Batch, reader: "Reader") -> None:
        process = remote.Process(self._pids[batch.pid])
        try:
            if (size := self._huge) and batch.huge and not process.make_huge(batch.huge, size):
                self._huge = 0
            for step in batch.steps:
                process.write(page_cache.address_of(reader.read(step)), step.ranges)
        finally:
            process.close()
            reader.close()


class Reader:
    """One thread's buffer and open packs. What it returns is valid until its next read."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._buffer = page_cache.aligned_buffer(memory_map.MAX_STEP)
        self._packs: dict[int, tuple[int, int]] = {}
        self._expand: Callable[[memoryview, int], memoryview] | None = None

    def close(self) -> None:
        while self._packs:
            os.close(self._packs.popitem()[1][0])

    def read(self, step: Step) -> memoryview:
        try:
            stored = self._stored(step)
        except OSError as error:
            raise snapshot.damaged(self._layout, f"it cannot be read: {error}") from None
        if memory_map.checksum(stored) != step.checksum:
            name = os.path.relpath(self._layout.pack(step.pack), self._layout.path)
            raise snapshot.damaged(self._layout, f"{name} does not match its checksum")
        if step.stored == step.size:
            return stored
        if self._expand is None:
            # Most snapshots do without, and the import takes time.
            from shim.memory import compression

            self._expand = compression.Expander()
        return self._expand(stored, step.size)

    def _stored(self, step: Step) -> memoryview:
        if step.pack not in self._packs:
            fd = os.open(self._layout.pack(step.pack), os.O_RDONLY)
            is_direct = not page_cache.is_mostly_cached(fd) and page_cache.bypass(fd)
            self._packs[step.pack] = fd, page_cache.ALIGNMENT if is_direct else 1
        fd, unit = self._packs[step.pack]
        lead = step.offset % unit
        length = -(-(lead + step.stored) // unit) * unit
        count = os.preadv(fd, [self._buffer[:length]], step.offset - lead)
        return self._buffer[lead : min(count, lead + step.stored)]
