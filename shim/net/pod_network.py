"""An event loop inside a pod's network namespace. It can reach only what the pod can."""

import asyncio
import threading
from collections.abc import Coroutine, Iterator
from typing import Any, TypeVar

from warmpod.linux import atomicfile, syscalls

T = TypeVar("T")

_TCP_LISTEN = "0A"
_UDP_UNCONNECTED = "07"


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
        return self._ports("tcp", _TCP_LISTEN)

    def udp_listeners(self) -> set[int]:
        return self._ports("udp", _UDP_UNCONNECTED)

    def ports_of(self, inodes: set[int]) -> set[int]:
        """The local ports of these sockets."""
        return {local for local, _ in self.ends_of(inodes)}

    def ends_of(self, inodes: set[int]) -> set[tuple[int, int]]:
        """The local and the remote port of each of these sockets."""
        sockets = (*self._sockets("tcp"), *self._sockets("udp"))
        return {(local, remote) for local, remote, _, inode in sockets if inode in inodes}

    def _ports(self, protocol: str, state: str) -> set[int]:
        return {port for port, _, status, _ in self._sockets(protocol) if status == state}

    def _sockets(self, protocol: str) -> Iterator[tuple[int, int, str, int]]:
        for table in (protocol, f"{protocol}6"):
            try:
                rows = atomicfile.read_text(f"/proc/{self._thread.native_id}/net/{table}")
            except FileNotFoundError:
                continue
            for row in map(str.split, rows.splitlines()[1:]):
                local, remote = (int(end.rpartition(":")[2], 16) for end in row[1:3])
                yield local, remote, row[3], int(row[9])
