"""The process that runs a TransferClient's requests."""

import os
import signal
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial

import msgspec

from warmpod.api import address
from warmpod.api.errors import SnapshotError, as_snapshot_error, printable
from warmpod.api.settings import Settings
from warmpod.api.units import format_size
from warmpod.kube.api import Api, ApiError
from warmpod.lifecycle.channel import Channel, to_parent
from warmpod.linux import syscalls
from warmpod.snapshot import checksums, ondisk
from warmpod.store import gc, retention, secret
from warmpod.transfer import images, ledger, pull, resumable, saves, shared_retention
from warmpod.transfer.artifact import Artifact
from warmpod.transfer.backends import connect
from warmpod.transfer.client import (
    Failed,
    Heartbeat,
    Moved,
    Operation,
    RemoteSnapshot,
    TransferReply,
    TransferRequest,
    TransferStart,
    Usable,
)
from warmpod.transfer.lease import Lease, LeaseHolder
from warmpod.transfer.shared import SharedStore

_PROGRESS_PERIOD = 0.1
_HEARTBEAT_PERIOD = 1
# For work that no pod waits on. It applies to the calling thread and those that it starts.
_NICENESS = 10
_DAY = 86400


class TransferWorker:
    _settings: Settings
    _fetch: Callable[[], object]

    def __init__(self, channel: Channel[TransferStart | TransferRequest]) -> None:
        self._channel = channel
        self._lease: Lease | None = None
        self._leasing = threading.Lock()
        self._last_progress = 0.0
        self._ledgers: SharedStore | None = None

    def serve(self, request: TransferStart | TransferRequest) -> None:
        try:
            with ThreadPoolExecutor(1) as thread:
                work = thread.submit(self._run, request)
                while wait([work], _HEARTBEAT_PERIOD).not_done:
                    self._send(Heartbeat())
            self._send(work.result() or TransferReply())
        except Exception as error:  # noqa: BLE001 - the pod starts cold, and the cause is reported
            if not isinstance(error, SnapshotError):
                traceback.print_exc()
            failure = as_snapshot_error(error)
            self._send(Failed(failure.reason, failure.detail))

    def _run(self, request: TransferStart | TransferRequest) -> TransferReply | None:
        match request:
            case TransferStart(settings):
                self._settings = settings
                if settings.store.shared:
                    connect.load_library(address.store(settings.store.shared))
            case TransferRequest(Operation.FIND):
                return self._find(request)
            case TransferRequest(Operation.FETCH):
                self._fetch()
            case TransferRequest(Operation.CLAIM):
                return self._claim(request)
            case TransferRequest(Operation.RELEASE):
                self._release()
            case TransferRequest(Operation.SEND):
                self._upload(request)
            case TransferRequest(Operation.SAVE):
                sent = saves.send(
                    self._settings, request.namespace, request.path, request.source, self._progress
                )
                return TransferReply(sent=sent)
            case TransferRequest(Operation.DISCARD):
                saves.discard(self._settings, request.namespace, request.source)
            case TransferRequest(lineage=lineage) if lineage:
                return self._on_ledger(request)
            case TransferRequest(Operation.TIDY):
                return self._collect()
            case TransferRequest(Operation.RETAIN):
                return self._retain(request.is_urgent)
        return None

    def _send(self, message: object) -> None:
        with suppress(ConnectionError):
            self._channel.send(message)

    def _progress(self, done: int, total: int) -> None:
        if time.monotonic() > self._last_progress + _PROGRESS_PERIOD or done == total:
            self._last_progress = time.monotonic()
            self._send(Moved(done, total))

    def _usable(self, path: str, staged: str) -> None:
        self._send(Usable(path, staged))

    def _find(self, request: TransferRequest) -> TransferReply | None:
        found: Artifact | None
        if address.is_image(request.source):
            image = address.image(request.source)
            source, found = images.look_up(self._settings, image)
            self._fetch = partial(
                pull.run,
                self._settings,
                source,
                found,
                self._progress,
                str(image),
                usable=self._usable,
            )
        else:
            shared, ref = SharedStore(self._settings), request.ref
            found = shared.find(ref) if ref else shared.resolve(request.source, request.namespace)
            if found is None and request.second_ref:
                found = shared.find(request.second_ref)
            if found is None:
                return None
            self._fetch = partial(shared.fetch, found, self._progress, usable=self._usable)
        brief = msgspec.structs.replace(found.manifest, files={}, audit=())
        return TransferReply(RemoteSnapshot(found.descriptor.id, found.size, brief))

    def _claim(self, request: TransferRequest) -> TransferReply | None:
        assert request.ref
        settings, shared = self._settings, SharedStore(self._settings)
        # The token survives a restart, so that a node is not blocked by its own last lease.
        token = shared.keys[0].keyed_hash(checksums.of_bytes(secret.of_node(settings)))
        ours = LeaseHolder(os.uname().nodename, token, time.time())
        lease = Lease(shared, request.ref, ours, settings.store.lease)
        if holder := lease.claim():
            lease.release()
            return TransferReply(holder=printable(holder.node, 253), since=holder.since)
        self._lease = lease
        threading.Thread(target=self._renew, args=(lease,), daemon=True).start()
        return None

    def _renew(self, lease: Lease) -> None:
        """A lost lease costs the cluster only a second capture, so failures are ignored."""
        while self._lease:
            time.sleep(lease.renewal_period)
            with self._leasing, suppress(SnapshotError):
                if self._lease:
                    lease.claim()

    def _release(self) -> None:
        with self._leasing:
            lease, self._lease = self._lease, None
            if lease:
                lease.release()

    def _upload(self, request: TransferRequest) -> None:
        os.nice(_NICENESS)
        found = ondisk.load(request.path, request.namespace, request.container)
        # The client's deadline depends on the size.
        self._send(Moved(0, found.manifest.size if found.manifest else 0))
        SharedStore(self._settings).publish(found, self._progress)

    def _on_ledger(self, request: TransferRequest) -> TransferReply:
        self._ledgers = self._ledgers or saves.ledgers(self._settings)
        place, entry = (self._ledgers, request.lineage), request.entry
        if entry is None:
            return TransferReply(entry=ledger.latest(*place))
        if request.operation is Operation.APPEND:
            return TransferReply(is_written=ledger.append(*place, entry))
        takes_over = request.operation is Operation.TAKE_OVER
        return TransferReply(is_written=ledger.renew(*place, entry, takes_over))

    def _collect(self) -> TransferReply:
        os.nice(_NICENESS)
        resumable.sweep(self._settings)
        if not self._settings.store.shared:
            ledger.sweep(saves.ledgers(self._settings), self._settings.resume.keep)
        lines = (
            f"removed snapshot {gone.snapshot.id} of namespace {printable(gone.snapshot.namespace)}"
            f" ({gone.why.value}), which freed {format_size(gone.freed)}"
            for gone in gc.collect(self._settings)
        )
        return TransferReply(lines=tuple(lines))

    def _retain(self, is_urgent: bool) -> TransferReply | None:
        os.nice(_NICENESS)
        settings, shared = self._settings, SharedStore(self._settings)
        saves.discard_copies(settings, shared)
        with suppress(ApiError):
            judge = retention.Judge(Api(settings), reads_secrets=True)
            if shared_retention.is_due(shared, f"ledgers of {judge.cluster}", _DAY):
                ledger.sweep(shared, settings.resume.keep, shared.ids())
            period = settings.store.retention_check
            if is_urgent or shared_retention.is_due(shared, judge.cluster, period):
                lines = (
                    f"removed snapshot {gone.id} of namespace {gone.namespace} from the shared"
                    f" store ({why.value})"
                    for gone, why in shared_retention.enforce(settings, shared, judge)
                )
                return TransferReply(lines=tuple(lines))
        return None


def main() -> None:
    # A stopped process cannot notice that its channel has closed.
    syscalls.signal_when_parent_dies(signal.SIGKILL)
    channel = to_parent(TransferStart | TransferRequest)
    worker = TransferWorker(channel)
    for request in channel:
        threading.Thread(target=worker.serve, args=(request,), daemon=True).start()
    # Unfinished work can be resumed, and a thread may be stuck on a mount.
    os._exit(0)


if __name__ == "__main__":
    main()
