"""The process that does the proxy's errands. Each order and each report is a line of JSON."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

import msgspec

from warmpod.api import address
from warmpod.api.errors import SnapshotError, as_snapshot_error, printable
from warmpod.api.events import Reason
from warmpod.api.settings import Settings
from warmpod.api.units import format_size
from warmpod.snapshot import checksums, ondisk
from warmpod.store import gc, secret
from warmpod.transfer import images, pull, push
from warmpod.transfer.artifact import Artifact
from warmpod.transfer.backends import connect
from warmpod.transfer.backends.interface import BlobSource
from warmpod.transfer.client import Operation, RemoteSnapshot, TransferReply, TransferRequest
from warmpod.transfer.lease import Holder, Lease
from warmpod.transfer.shared import SharedStore

_PROGRESS_PERIOD = 0.1
# For work that no pod waits on. It holds for the calling thread, and those that it starts.
_NICENESS = 10


class TransferWorker:
    def __init__(self, settings: Settings, reports: BinaryIO) -> None:
        self._settings, self._reports = settings, reports
        self._found: tuple[BlobSource, Artifact, str] | None = None
        self._lease: Lease | None = None
        self._leasing = threading.Lock()
        self._last_progress = 0.0

    def serve(self, order: TransferRequest) -> None:
        try:
            report = _WORK[order.verb](self, order) or TransferReply()
        except Exception as error:  # noqa: BLE001 - the pod starts cold, and the cause is reported
            if not isinstance(error, SnapshotError):
                traceback.print_exc()
            failure = as_snapshot_error(error)
            report = TransferReply(reason=failure.reason, detail=failure.detail)
        self._say(report)

    def _say(self, report: TransferReply) -> None:
        with suppress(BrokenPipeError):
            self._reports.write(msgspec.json.encode(report) + b"\n")
            self._reports.flush()

    def _hello(self, _: TransferRequest) -> None:
        if self._settings.store.shared:
            connect.load_library(address.store(self._settings.store.shared))

    def _find(self, order: TransferRequest) -> TransferReply:
        found: Artifact | None
        if address.is_image(order.source):
            image = address.image(order.source)
            source, found = images.look_up(self._settings, image)
            self._found = source, found, str(image)
        else:
            shared = SharedStore(self._settings)
            ref = order.ref
            found = shared.find(ref) if ref else shared.called(order.source, order.namespace)
            if found is None:
                return TransferReply()
            self._found = shared.remote, found, ""
        brief = msgspec.structs.replace(found.manifest, files={}, audit=())
        return TransferReply(offer=RemoteSnapshot(found.descriptor.id, found.size, brief))

    def _fetch(self, _: TransferRequest) -> None:
        assert self._found
        source, artifact, image = self._found
        pull.run(self._settings, source, artifact, self._progress, image)

    def _progress(self, done: int, total: int) -> None:
        if done == total or time.monotonic() > self._last_progress + _PROGRESS_PERIOD:
            self._last_progress = time.monotonic()
            self._say(TransferReply(progress=(done, total)))

    def _claim(self, order: TransferRequest) -> None:
        assert order.ref
        settings, shared = self._settings, SharedStore(self._settings)
        # The same after a restart, so that a node is not held back by its own last lease.
        token = shared.keys[0].hide(checksums.of_bytes(secret.of_node(settings)))
        holder = Holder(os.uname().nodename, token)
        lease = Lease(shared, order.ref, holder, settings.store.lease)
        if other := lease.claim():
            lease.release()
            detail = f"node {printable(other.node, 253)} is capturing it for the cluster"
            raise SnapshotError(Reason.CAPTURE_IN_PROGRESS, detail)
        self._lease = lease
        threading.Thread(target=self._renew, args=(lease,), daemon=True).start()

    def _renew(self, lease: Lease) -> None:
        """A lease that is lost costs the cluster a second capture, so this one goes on."""
        while self._lease:
            time.sleep(lease.renewal_period)
            with self._leasing, suppress(SnapshotError):
                if self._lease:
                    lease.claim()

    def _release(self, _: TransferRequest) -> None:
        with self._leasing:
            lease, self._lease = self._lease, None
            if lease:
                lease.release()

    def _send(self, order: TransferRequest) -> None:
        os.nice(_NICENESS)
        found = ondisk.load(order.path, order.namespace, order.container)
        SharedStore(self._settings).publish(found, self._progress)

    def _tidy(self, _: TransferRequest) -> TransferReply:
        os.nice(_NICENESS)
        pull.sweep(self._settings)
        push.sweep(self._settings)
        lines = (
            f"removed snapshot {gone.snapshot.id} of namespace {printable(gone.snapshot.namespace)}"
            f" ({gone.why.value}), which freed {format_size(gone.freed)}"
            for gone in gc.collect(self._settings)
        )
        return TransferReply(lines=tuple(lines))


_WORK: dict[Operation, Callable[[TransferWorker, TransferRequest], TransferReply | None]] = {
    Operation.HELLO: TransferWorker._hello,
    Operation.FIND: TransferWorker._find,
    Operation.FETCH: TransferWorker._fetch,
    Operation.CLAIM: TransferWorker._claim,
    Operation.RELEASE: TransferWorker._release,
    Operation.SEND: TransferWorker._send,
    Operation.TIDY: TransferWorker._tidy,
}


def main() -> None:
    lines, reports = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    # What a library or a credential helper prints goes to the log.
    os.dup2(2, 1)
    if first := lines.readline():
        courier = TransferWorker(msgspec.json.decode(first, type=Settings), reports)
        for line in lines:
            order = msgspec.json.decode(line, type=TransferRequest)
            threading.Thread(target=courier.serve, args=(order,), daemon=True).start()
    # Whatever was under way can be resumed, and a thread may be stuck on a mount.
    os._exit(0)


if __name__ == "__main__":
    main()
