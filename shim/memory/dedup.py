"""Finds chunks that are stored already: in this snapshot, or in another of its namespace.

A reused pack is a hard link, so each snapshot stays whole when the other is removed.
"""

import os
import sqlite3
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress

from warmpod.snapshot import memory_map
from warmpod.snapshot.memory_map import Chunk
from warmpod.snapshot.ondisk import Layout

_MAX_OTHERS = 8
# A link keeps all of a pack on the disk, so it is not made for a small part of one.
_LEAST_SHARE = 1 / 16


class Dedup:
    def __init__(self, own: Layout, others: Sequence[Layout], scratch: str) -> None:
        """`others` come newest first."""
        self._own, self._lock = own, threading.Lock()
        # On the disk: a terabyte has four million chunks.
        self._index = sqlite3.connect(os.path.join(scratch, "index"), check_same_thread=False)
        self._index.executescript("""PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
            CREATE TABLE chunks (digest INTEGER PRIMARY KEY, pack, offset, stored, size)""")
        self._others = others[:_MAX_OTHERS]
        for other in self._others:
            with suppress(OSError):
                self._insert("IGNORE", memory_map.chunks(other.memory_chunks))
        self.linked: set[int] = set()

    def close(self) -> None:
        self._index.close()

    def add(self, chunks: list[Chunk]) -> None:
        self._insert("REPLACE", chunks)

    def candidates(self, digests: list[int]) -> dict[int, Chunk]:
        """Find chunks by digest, and link their packs here. The caller must compare the bytes."""
        with self._lock:
            query = "SELECT * FROM chunks WHERE digest = ?"
            rows = (self._index.execute(query, (digest,)).fetchone() for digest in set(digests))
            found = [Chunk._make(row) for row in rows if row]
            wanted: Counter[int] = Counter()
            for chunk in found:
                wanted[chunk.pack] += chunk.stored
            usable = {pack for pack, size in wanted.items() if self._have(pack, size)}
        return {chunk.digest: chunk for chunk in found if chunk.pack in usable}

    def _have(self, pack: int, wanted: int) -> bool:
        if os.path.exists(self._own.pack(pack)):
            return True
        for other in self._others:
            with suppress(OSError):
                if wanted >= _LEAST_SHARE * os.path.getsize(other.pack(pack)):
                    os.link(other.pack(pack), self._own.pack(pack))
                    self.linked.add(pack)
                    return True
        return False

    def _insert(self, on_conflict: str, chunks: Iterable[Chunk]) -> None:
        with self._lock:
            self._index.executemany(
                f"INSERT OR {on_conflict} INTO chunks VALUES (?,?,?,?,?)", chunks
            )
