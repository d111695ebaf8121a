"""Runs store operations in a worker process, so that no store can block or bloat the proxy."""

import asyncio
from collections.abc import Callable
from enum import Enum

import msgspec

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.api.settings import Settings
from warmpod.api.units import format_duration
from warmpod.lifecycle import child
from warmpod.snapshot.manifest import Manifest
from warmpod.transfer.refs import Ref

# Python's own start on a busy node is not the store's fault, and has a limit of its own.
_START_WAIT = 5.0


class Operation(Enum):
    FIND = "lookup"
    # Fetches what the last FIND found.
    FETCH = "fetch"
    # The lease is renewed for as long as the worker lives.
    CLAIM = "lease claim"
    RELEASE = "lease release"
    SEND = "upload"
    TIDY = "garbage collection"


class TransferRequest(msgspec.Struct, frozen=True, tag=True):
    operation: Operation
    ref: Ref | None = None
    # An id, a name or an image reference.
    source: str = ""
    namespace: str = ""
    container: str = ""
    path: str = ""


class Start(msgspec.Struct, frozen=True, tag=True):
    """The first request to a worker."""

    settings: Settings


class RemoteSnapshot(msgspec.Struct, frozen=True):
    id: str
    size: int
    # Without its list of files.
    manifest: Manifest


class TransferReply(msgspec.Struct, frozen=True, tag=True):
    offer: RemoteSnapshot | None = None
    lines: tuple[str, ...] = ()


class Failed(msgspec.Struct, frozen=True, tag=True):
    reason: Reason
    detail: str


class Moved(msgspec.Struct, frozen=True, tag=True):
    done: int
    total: int


_Message = TransferReply | Failed | Moved
_Watch = Callable[[int, int], None]


class TransferClient:
    """Owns one worker, which takes one request at a time."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._worker: child.Child[_Message] | None = None

    def __enter__(self) -> "TransferClient":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._worker:
            self._worker.kill()

    async def ask(self, order: TransferRequest) -> TransferReply:
        """Run a request that a pod waits for, within store.timeout. Raises SnapshotError."""
        limit, slow = _START_WAIT, "the transfer worker did not start"
        try:
            await asyncio.wait_for(self._start(), limit)
            limit, slow = self._settings.store.timeout, "the store did not answer"
            return await asyncio.wait_for(self.run(order), limit)
        except asyncio.TimeoutError:
            self.close()
            detail = f"{slow} within {format_duration(limit)}"
            raise SnapshotError(Reason.STORE_UNAVAILABLE, detail) from None

    async def run(self, order: TransferRequest, watch: _Watch | None = None) -> TransferReply:
        """`watch` is told the bytes done and the total. Raises SnapshotError."""
        await self._start()
        return await self._call(order, watch)

    async def _start(self) -> None:
        if self._worker is None:
            self._worker = await child.spawn(_Message, "warmpod.transfer.worker")
            await self._call(Start(self._settings))

    async def _call(
        self, request: TransferRequest | Start, watch: _Watch | None = None
    ) -> TransferReply:
        assert self._worker
        self._worker.send(request)
        try:
            while isinstance(message := await self._worker.receive(float("inf")), Moved):
                if watch:
                    watch(message.done, message.total)
        except ConnectionError:
            detail = f"the transfer ended with status {await self._worker.wait()}"
            raise SnapshotError(Reason.INTERRUPTED, detail) from None
        if isinstance(message, Failed):
            raise SnapshotError(message.reason, message.detail)
        return message
