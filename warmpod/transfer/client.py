"""Runs store operations in a worker process, so that no store can block or bloat the proxy."""

import asyncio
import time
from collections.abc import Callable
from enum import Enum

import msgspec

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.api.settings import Settings, allowing_for
from warmpod.api.units import format_duration
from warmpod.lifecycle import child
from warmpod.lifecycle.succession import LedgerEntry
from warmpod.snapshot.manifest import Manifest
from warmpod.transfer.refs import Ref

# Python's own start on a busy node is not the store's fault, and has a limit of its own.
_START_WAIT = 5.0
# Seconds without a heartbeat, after which a worker counts as stopped.
_SILENCE = 30.0
# Seconds without progress. This outlasts every retry of a request to a store.
_STALL = 600.0
# Bytes a second. A transfer that is stopped for being slower resumes at its next attempt.
_SLOWEST_RATE = 1 << 20


class Operation(Enum):
    FIND = "lookup"
    # Fetches what the last FIND found.
    FETCH = "fetch"
    # The lease is renewed for as long as the worker lives.
    CLAIM = "lease claim"
    RELEASE = "lease release"
    SEND = "upload"
    SAVE = "upload of a save"
    DISCARD = "removal of a save"
    READ_LEDGER = "read of a ledger"
    # Write that very number, the holder's next, or the next whoever holds it.
    APPEND = "claim of a save"
    RENEW = "write to a ledger"
    TAKE_OVER = "first write to a ledger"
    TIDY = "garbage collection"
    RETAIN = "search for deleted namespaces"


class TransferRequest(msgspec.Struct, frozen=True, tag=True):
    operation: Operation
    ref: Ref | None = None
    # An id, a name or an image reference.
    source: str = ""
    namespace: str = ""
    container: str = ""
    path: str = ""
    # For a lookup: what to ask for if `ref` points nowhere.
    second_ref: Ref | None = None
    # For a search: even if another node has just made one.
    is_urgent: bool = False
    lineage: str = ""
    entry: LedgerEntry | None = None


class TransferStart(msgspec.Struct, frozen=True, tag=True):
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
    # For a claim that failed: the node that has the lease, and since when. 0 if that is not known.
    holder: str | None = None
    since: float = 0
    # For a ledger: its latest entry, or whether ours is that now.
    entry: LedgerEntry | None = None
    is_written: bool = False
    # For a save: the bytes that were uploaded.
    sent: int = 0


class Failed(msgspec.Struct, frozen=True, tag=True):
    reason: Reason
    detail: str


class Moved(msgspec.Struct, frozen=True, tag=True):
    done: int
    total: int


class Usable(msgspec.Struct, frozen=True, tag=True):
    """A fetch has all but the packs, so a restore can begin."""

    # Where the snapshot will be, and where it is meanwhile.
    path: str
    staged: str


class Heartbeat(msgspec.Struct, frozen=True, tag=True):
    """Sent every second while a request runs."""


_Message = TransferReply | Failed | Moved | Usable | Heartbeat
_Watch = Callable[[Moved | Usable], None]


class Deadline:
    """The time limits of one request whose worker is alive, but may be stuck on a store."""

    def __init__(self, now: float) -> None:
        self._began = self._advanced = now
        self._done = self._total = 0

    def problem(self, message: Moved | Usable | Heartbeat, now: float) -> str:
        """Record a message. Returns why the request is overdue, or nothing."""
        if isinstance(message, Moved):
            self._total = message.total
            if message.done > self._done:
                self._done, self._advanced = message.done, now
        # An upload reads the whole snapshot to verify it before it moves a byte.
        if now - self._advanced > (limit := allowing_for(self._total, _STALL)):
            return f"it made no progress for {format_duration(limit)}"
        if now - self._began > (limit := _STALL + self._total / _SLOWEST_RATE):
            return f"it did not finish within {format_duration(limit)}"
        return ""


class TransferClient:
    """Owns one worker, which takes one request at a time and is killed if it is overdue."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._worker: child.Child[_Message] | None = None

    def __enter__(self) -> "TransferClient":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """The next request gets a new worker."""
        if self._worker:
            self._worker.kill()
            self._worker = None

    async def ask(self, order: TransferRequest, seconds: float = 0) -> TransferReply:
        """Run a request within `seconds`, or else store.timeout. Raises SnapshotError."""
        limit, slow = max(seconds, _START_WAIT), "the transfer worker did not start"
        try:
            await asyncio.wait_for(self._start(), limit)
            limit, slow = seconds or self._settings.store.timeout, "the store did not answer"
            return await asyncio.wait_for(self.run(order), limit)
        except asyncio.TimeoutError:
            self.close()
            detail = f"{slow} within {format_duration(limit)}"
            raise SnapshotError(Reason.STORE_UNAVAILABLE, detail) from None

    async def run(self, order: TransferRequest, watch: _Watch | None = None) -> TransferReply:
        """`watch` is told of its progress. Raises SnapshotError."""
        await self._start()
        return await self._call(order, order.operation.value, watch)

    async def _start(self) -> None:
        if self._worker is None:
            self._worker = await child.spawn(_Message, "warmpod.transfer.worker")
            await self._call(TransferStart(self._settings), "transfer")

    async def _call(
        self, request: TransferRequest | TransferStart, name: str, watch: _Watch | None = None
    ) -> TransferReply:
        worker = self._worker
        assert worker
        worker.send(request)
        deadline, reason, problem = Deadline(time.monotonic()), Reason.INTERRUPTED, ""
        try:
            try:
                while not problem:
                    message = await worker.receive(_SILENCE)
                    if isinstance(message, TransferReply):
                        return message
                    if isinstance(message, Failed):
                        raise SnapshotError(message.reason, message.detail)
                    if watch and isinstance(message, Moved | Usable):
                        watch(message)
                    problem = deadline.problem(message, time.monotonic())
                reason = Reason.STORE_UNAVAILABLE
            except ConnectionError:
                status = await asyncio.wait_for(worker.wait(), _SILENCE)
                problem = f"its worker ended with status {status}"
        except asyncio.TimeoutError:
            problem = f"its worker sent nothing for {format_duration(_SILENCE)}"
        self.close()
        raise SnapshotError(reason, f"the {name} was stopped: {problem}")
