"""Carry bytes between the socket that systemd holds and gRPC's own.

gRPC's Python server cannot take over a listening socket. With systemd's in front of it, a caller
that arrives during a restart waits in the queue, where it would otherwise be refused.
"""

import asyncio
import socket
from typing import cast

from warmpod.cri_proxy import tasks

_BACKLOG = 4096


class _End(asyncio.Protocol):
    def __init__(self, other: asyncio.Transport) -> None:
        self._other = other

    def data_received(self, data: bytes) -> None:
        if not self._other.is_closing():
            self._other.write(data)

    def pause_writing(self) -> None:
        self._other.pause_reading()

    def resume_writing(self) -> None:
        self._other.resume_reading()

    def connection_lost(self, _: Exception | None) -> None:
        self._other.close()


class _Connecting(asyncio.Protocol):
    """Holds a caller's first bytes until its connection to gRPC is made."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._early: list[bytes] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        tasks.spawn("relaying a connection", self._join(cast(asyncio.Transport, transport)))

    def data_received(self, data: bytes) -> None:
        self._early.append(data)

    async def _join(self, caller: asyncio.Transport) -> None:
        loop = asyncio.get_running_loop()
        try:
            server, _ = await loop.create_unix_connection(lambda: _End(caller), self._path)
        except OSError:
            caller.close()
            raise
        if caller.is_closing() or server.is_closing():
            server.close()
            return
        caller.set_protocol(_End(server))
        server.writelines(self._early)


async def start(listener: socket.socket, path: str) -> asyncio.AbstractServer:
    # Not create_unix_server, which removes the socket's file when it is closed.
    return await asyncio.get_running_loop().create_server(
        lambda: _Connecting(path), sock=listener, backlog=_BACKLOG
    )
