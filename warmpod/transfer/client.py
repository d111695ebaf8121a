"""Work on stores, done by a courier process so that no store can hold up or bloat the proxy."""

import asyncio
import sys
from collections.abc import Callable
from contextlib import suppress
from enum import Enum

import msgspec

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.api.settings import Settings
from warmpod.api.units import format_duration
from warmpod.snapshot.manifest import Manifest
from warmpod.transfer.refs import Ref

# Python's own start on a busy node is not the store's fault, and has a limit of its own.
_START_WAIT = 5.0
_MAX_LINE = 1 << 24


class Operation(Enum):
    HELLO = "hello"
    FIND = "find"
    # What the last FIND found.
    FETCH = "fetch"
    # The lease is renewed for as long as the courier lives.
    CLAIM = "claim"
    RELEASE = "release"
    SEND = "send"
    TIDY = "tidy"


class TransferRequest(msgspec.Struct, frozen=True):
    verb: Operation
    ref: Ref | None = None
    # An id, a name or an image reference.
    source: str = ""
    namespace: str = ""
    container: str = ""
    path: str = ""


class RemoteSnapshot(msgspec.Struct, frozen=True):
    id: str
    size: int
    # Without its list of files.
    manifest: Manifest


class TransferReply(msgspec.Struct, frozen=True):
    # Bytes done and in all, in a report that is not an order's last.
    progress: tuple[int, int] | None = None
    reason: Reason | None = None
    detail: str = ""
    offer: RemoteSnapshot | None = None
    lines: tuple[str, ...] = ()


class TransferClient:
    """One courier, which takes its orders one after another and ends when its stdin does."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._process: asyncio.subprocess.Process | None = None

    def __enter__(self) -> "TransferClient":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._process and self._process.stdin:
            self._process.stdin.close()
            with suppress(ProcessLookupError):
                self._process.kill()

    async def ask(self, order: TransferRequest) -> TransferReply:
        """For what a pod waits on. Raises SnapshotError."""
        limit, slow = _START_WAIT, "the process that asks the store did not start"
        try:
            await asyncio.wait_for(self._start(), limit)
            limit, slow = self._settings.store.timeout, "the store did not answer"
            return await asyncio.wait_for(self.run(order), limit)
        except asyncio.TimeoutError:
            self.close()
            raise SnapshotError(
                Reason.STORE_UNAVAILABLE, f"{slow} within {format_duration(limit)}"
            ) from None

    async def run(
        self, order: TransferRequest, watch: Callable[[int, int], None] | None = None
    ) -> TransferReply:
        """However long it takes. Raises SnapshotError."""
        await self._start()
        assert self._process and self._process.stdout
        self._write(order)
        while (line := await self._process.stdout.readline()).endswith(b"\n"):
            report = msgspec.json.decode(line, type=TransferReply)
            if report.reason:
                raise SnapshotError(report.reason, report.detail)
            if report.progress is None:
                return report
            if watch:
                watch(*report.progress)
        detail = f"the transfer ended with status {await self._process.wait()}"
        raise SnapshotError(Reason.INTERRUPTED, detail)

    async def _start(self) -> None:
        if self._process is None:
            pipe = asyncio.subprocess.PIPE
            self._process = await asyncio.create_subprocess_exec(
                sys.executable,
                "-I",
                "-m",
                "warmpod.transfer.worker",
                stdin=pipe,
                stdout=pipe,
                limit=_MAX_LINE,
            )
            self._write(self._settings)
            await self.run(TransferRequest(Operation.HELLO))

    def _write(self, record: object) -> None:
        assert self._process and self._process.stdin
        if not self._process.stdin.is_closing():
            self._process.stdin.write(msgspec.json.encode(record) + b"\n")
