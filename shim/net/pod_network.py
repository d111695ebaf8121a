"""An event loop inside a pod's network namespace. It can reach only what the pod can."""

import asyncio
import threading
from collections.abc import Coroutine, Iterator
from typing import Any, TypeVar

from warmpod.linux import socket_tables, syscalls

T = TypeVar("T")


class PodNetwork:
    def __init__(self, namespace: str) -> None:
        self.namespace = namespace
        self._loop = asyncio.new_event_loop()
        # A thread starts in its creator's namespace, and so do all that this one starts.
        with syscalls.inside("net", namespace):
            self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
            self._thread.start()

    def __enter__(self) -> "PodNetwork":
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def tcp_listeners(self) -> set[int]:
        return self._ports("tcp", socket_tables.LISTEN)

    def udp_listeners(self) -> set[int]:
        return self._ports("udp", socket_tables.CLOSE)

    def ports_of(self, inodes: set[int]) -> set[int]:
        """The local ports of these sockets."""
        return {local for local, _ in self.ends_of(inodes)}

    def ends_of(self, inodes: set[int]) -> set[tuple[int, int]]:
        """The local and the remote port of each of these sockets."""
        rows = (*self._rows("tcp"), *self._rows("udp"))
        return {(row.near_port, row.far_port) for row in rows if row.inode in inodes}

    def _ports(self, protocol: str, state: int) -> set[int]:
        return {row.near_port for row in self._rows(protocol) if row.state == state}

    def _rows(self, protocol: str) -> Iterator[socket_tables.SocketRow]:
        assert self._thread.native_id
        return socket_tables.rows(self._thread.native_id, protocol)
