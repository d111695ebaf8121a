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

from warmpod import checksums, housekeeping, secret, snapshot
from warmpod.cri_proxy.stores.errands import Offer, Order, Report, Verb
from warmpod.errors import Refusal, as_refusal, printable
from warmpod.reasons import Reason
from warmpod.remote import address, connect
from warmpod.remote.interface import Source
from warmpod.settings import Settings
from warmpod.travel import fetch, images, send
from warmpod.travel.lease import Holder, Lease
from warmpod.travel.parcel import Parcel
from warmpod.travel.shared import Shared
from warmpod.units import format_size

_PROGRESS_PERIOD = 0.1
# For work that no pod waits on. It holds for the calling thread, and those that it starts.
_NICENESS = 10


class Courier:
    def __init__(self, settings: Settings, reports: BinaryIO) -> None:
        self._settings, self._reports = settings, reports
        self._found: tuple[Source, Parcel, str] | None = None
        self._lease: Lease | None = None
        self._leasing = threading.Lock()
        self._last_progress = 0.0

    def serve(self, order: Order) -> None:
        try:
            report = _WORK[order.verb](self, order) or Report()
        except Exception as error:  # noqa: BLE001 - the pod starts cold, and the cause is reported
            if not isinstance(error, Refusal):
                traceback.print_exc()
            refusal = as_refusal(error)
            report = Report(reason=refusal.reason, detail=refusal.detail)
        self._say(report)

    def _say(self, report: Report) -> None:
        with suppress(BrokenPipeError):
            self._reports.write(msgspec.json.encode(report) + b"\n")
            self._reports.flush()

    def _hello(self, _: Order) -> None:
        if self._settings.store_shared:
            connect.load_library(address.store(self._settings.store_shared))

    def _find(self, order: Order) -> Report:
        found: Parcel | None
        if address.is_image(order.source):
            image = address.image(order.source)
            source, found = images.look_up(self._settings, image)
            self._found = source, found, str(image)
        else:
            shared = Shared(self._settings)
            subject = order.subject
            found = (
                shared.find(subject) if subject else shared.called(order.source, order.namespace)
            )
            if found is None:
                return Report()
            self._found = shared.remote, found, ""
        brief = msgspec.structs.replace(found.manifest, files={}, audit=())
        return Report(offer=Offer(found.label.id, found.size, brief))

    def _fetch(self, _: Order) -> None:
        assert self._found
        source, parcel, image = self._found
        fetch.run(self._settings, source, parcel, self._progress, image)

    def _progress(self, done: int, total: int) -> None:
        if done == total or time.monotonic() > self._last_progress + _PROGRESS_PERIOD:
            self._last_progress = time.monotonic()
            self._say(Report(progress=(done, total)))

    def _claim(self, order: Order) -> None:
        assert order.subject
        settings, shared = self._settings, Shared(self._settings)
        # The same after a restart, so that a node is not held back by its own last lease.
        token = shared.ring[0].hide(checksums.of_bytes(secret.of_node(settings)))
        holder = Holder(os.uname().nodename, token)
        lease = Lease(shared, order.subject, holder, settings.store_lease)
        if rival := lease.claim():
            lease.release()
            detail = f"node {printable(rival.node, 253)} is capturing it for the cluster"
            raise Refusal(Reason.CAPTURE_IN_PROGRESS, detail)
        self._lease = lease
        threading.Thread(target=self._renew, args=(lease,), daemon=True).start()

    def _renew(self, lease: Lease) -> None:
        """A lease that is lost costs the cluster a second capture, so this one goes on."""
        while self._lease:
            time.sleep(lease.renewal_period)
            with self._leasing, suppress(Refusal):
                if self._lease:
                    lease.claim()

    def _release(self, _: Order) -> None:
        with self._leasing:
            lease, self._lease = self._lease, None
            if lease:
                lease.release()

    def _send(self, order: Order) -> None:
        os.nice(_NICENESS)
        found = snapshot.load(order.path, order.namespace, order.container)
        Shared(self._settings).publish(found, self._progress)

    def _tidy(self, _: Order) -> Report:
        os.nice(_NICENESS)
        fetch.sweep(self._settings)
        send.sweep(self._settings)
        lines = (
            f"removed snapshot {gone.snapshot.id} of namespace {printable(gone.snapshot.namespace)}"
            f" ({gone.why.value}), which freed {format_size(gone.freed)}"
            for gone in housekeeping.collect(self._settings)
        )
        return Report(lines=tuple(lines))


_WORK: dict[Verb, Callable[[Courier, Order], Report | None]] = {
    Verb.HELLO: Courier._hello,
    Verb.FIND: Courier._find,
    Verb.FETCH: Courier._fetch,
    Verb.CLAIM: Courier._claim,
    Verb.RELEASE: Courier._release,
    Verb.SEND: Courier._send,
    Verb.TIDY: Courier._tidy,
}


def main() -> None:
    lines, reports = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    # What a library or a credential helper prints goes to the log.
    os.dup2(2, 1)
    if first := lines.readline():
        courier = Courier(msgspec.json.decode(first, type=Settings), reports)
        for line in lines:
            order = msgspec.json.decode(line, type=Order)
            threading.Thread(target=courier.serve, args=(order,), daemon=True).start()
    # Whatever was under way can be resumed, and a thread may be stuck on a mount.
    os._exit(0)


if __name__ == "__main__":
    main()
