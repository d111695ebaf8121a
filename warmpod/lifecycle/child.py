"""A child process of the proxy, and the proxy's end of the channel to it."""

import asyncio
import socket
import sys
from contextlib import suppress
from typing import Any, Generic, Protocol, TypeVar

from warmpod.lifecycle import channel

T = TypeVar("T")


class Process(Protocol):
    @property
    def pid(self) -> int: ...

    async def wait(self) -> int | None:
        """Its exit status, if that is known."""

    def kill(self) -> None: ...


class Child(Generic[T]):
    def __init__(
        self,
        process: Process,
        streams: tuple[asyncio.StreamReader, asyncio.StreamWriter],
        incoming: Any,
    ) -> None:
        self._process, self._incoming = process, incoming
        self._reader, self._writer = streams
        self.pid, self._has_hung_up = process.pid, False

    def send(self, message: object) -> None:
        if not self._has_hung_up and not self._writer.is_closing():
            self._writer.write(channel.encode(message))

    def hang_up(self) -> None:
        """The child sees the end of the channel, and can still answer."""
        if not self._has_hung_up and not self._writer.is_closing():
            self._has_hung_up = True
            with suppress(OSError):
                self._writer.write_eof()

    async def receive(self, seconds: float) -> T:
        """Raises asyncio.TimeoutError, or ConnectionError once the child has closed its end."""
        line = await asyncio.wait_for(self._reader.readline(), seconds)
        message: T = channel.decode(line, self._incoming)
        return message

    async def wait(self) -> int | None:
        return await self._process.wait()

    def close(self) -> None:
        self._writer.close()

    def kill(self) -> None:
        self.close()
        with suppress(ProcessLookupError):
            self._process.kill()


async def spawn(incoming: Any, module: str, *arguments: str) -> Child[Any]:
    """The child has its own session, so that a signal for the proxy does not stop a dump."""
    ours, theirs = socket.socketpair()
    with theirs:
        streams = await asyncio.open_unix_connection(sock=ours, limit=channel.MAX_MESSAGE)
        command = [sys.executable, "-I", "-m", module, *arguments]
        try:
            # What a library or a credential helper prints goes to the proxy's log.
            process = await asyncio.create_subprocess_exec(
                *command, stdin=theirs.fileno(), stdout=sys.stderr, start_new_session=True
            )
        except BaseException:
            streams[1].close()
            raise
    return Child(process, streams, incoming)
