"""Capture a donor, from before its first instruction until the snapshot is published.

The proxy starts this before it starts the container, and `create` hands over the container's pid.
With a demand, the container is running already, and is captured as it is.
"""

import os
import socket
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

import msgspec

from warmpod.api.admin import Demand
from warmpod.api.errors import SnapshotError, as_snapshot_error, printable
from warmpod.api.events import Event, Outcome, Reason
from warmpod.api.units import format_duration, format_size
from warmpod.lifecycle.plan import Plan, StateDir, Step
from warmpod.lifecycle.timings import described
from warmpod.linux import atomicfile, procfs, syscalls
from warmpod.shim.line import Line
from warmpod.shim.memory import areas, pack, segments
from warmpod.shim.memory.dedup import Dedup
from warmpod.shim.memory.page_sink import PageSink
from warmpod.shim.oci.runc import Runc
from warmpod.shim.source import SourceContainer
from warmpod.snapshot.manifest import GpuState, Manifest, Memory
from warmpod.snapshot.ondisk import Layout, Snapshot
from warmpod.store import outbox
from warmpod.store.local import Store


def main(folder: StateDir, demand: str = "") -> int:
    line = Line()
    # What the event says however the capture ends.
    notes: list[str] = []
    # The gate outlives the report, for the sake of the connections that it held.
    with ExitStack() as until_exit:
        try:
            order = atomicfile.read(demand, Demand) if demand else None
            outcome = _captured(_capture(folder, order, line, until_exit, notes))
        except Exception as error:  # noqa: BLE001 - the container runs on, and the cause is reported
            if not isinstance(error, SnapshotError):
                traceback.print_exc()
            outcome = as_snapshot_error(error).outcome(Event.NOT_CAPTURED)
        sequel = " ".join(filter(None, (*notes, outcome.sequel)))
        line.report(msgspec.structs.replace(outcome, sequel=sequel))
    return 0


def _capture(
    folder: StateDir, demand: Demand | None, line: Line, until_exit: ExitStack, notes: list[str]
) -> Snapshot:
    plan = folder.read_plan()
    plan = msgspec.structs.replace(plan, capture=demand.capture) if demand else plan
    store = Store(plan.settings.store_dir)
    assert plan.capture
    with store.staging() as staged, store.staging() as scratch:
        sink = PageSink(staged.images, scratch.path) if plan.capture.packs_memory else None
        with ExitStack() as gated:
            with (_running if demand else _container_held_back)(folder, line) as init:
                donor = SourceContainer(folder, plan, demand, line, init, until_exit)
                gated.enter_context(donor.files.watcher)
                gated.enter_context(donor.gate.closed())
            try:
                manifest = donor.take(staged, sink)
            finally:
                notes.append(str(donor.hooks.engine or ""))
        if not procfs.is_alive(init):
            raise SnapshotError(Reason.INTERRUPTED, "the container has exited")
        donor.files.write_inputs(staged)
        donor.clock("inputs")
        if sink:
            found = store.find(plan.container.pod.namespace)
            others = [other.layout for other in found if _may_lend(other, manifest)]
            with closing(Dedup(staged, others, scratch.path)) as dedup:
                memory = _packed(staged, sink, dedup, plan, manifest.gpu, line)
            donor.clock("pack")
            manifest = msgspec.structs.replace(manifest, memory=memory)
        store.require_room(0, plan.settings.store.min_free)
        line.ask(Step.MAY_I_PUBLISH, Step.PUBLISH)
        published = store.publish(staged, manifest, plan.workload)
    if plan.settings.store.shared:
        container = plan.container
        outbox.add(
            plan.settings, outbox.OutboxEntry(published.layout.path, container.pod, container.name)
        )
    if not demand:
        # The container may have been removed by now, and its folder with it.
        with suppress(FileNotFoundError):
            atomicfile.write_bytes(folder.captured, os.fsencode(published.layout.path))
    return published


def _may_lend(other: Snapshot, borrower: Manifest) -> bool:
    """A pack is borrowed whole, and travels with the borrower. So it must hold nothing foreign."""
    lender = other.manifest
    return bool(lender and lender.owner == borrower.owner and not lender.is_on_demand)


def _packed(
    staged: Layout, sink: PageSink, dedup: Dedup, plan: Plan, gpu: GpuState, line: Line
) -> Memory:
    try:
        pieces = (
            segment
            for source in areas.sources(staged.images, gpu.pids)
            for segment in segments.of(source, areas.take(source, sink))
        )
        return pack.write(staged, pieces, dedup, plan.settings.memory.compress, line.check)
    except (ValueError, KeyError, EOFError) as error:
        detail = f"CRIU's images are not as the loader expects: {printable(repr(error))}"
        raise SnapshotError(Reason.LOAD_FAILED, detail) from None


@contextmanager
def _container_held_back(folder: StateDir, line: Line) -> Iterator[int]:
    """`create` does not return, and so the container does not start, until this block ends."""
    with socket.socket(socket.AF_UNIX) as listener:
        with syscalls.short_path(folder.donor_socket) as path:
            listener.bind(path)
        listener.listen()
        line.say(Step.LISTENING)
        line.wait(listener.fileno(), None)
        with listener.accept()[0] as create:
            yield int(create.recv(100))


@contextmanager
def _running(folder: StateDir, line: Line) -> Iterator[int]:
    line.say(Step.LISTENING)
    if not (init := Runc(folder).pid()):
        raise SnapshotError(Reason.INTERRUPTED, "the container has exited")
    # A container that started cold has none, and no agent.
    os.makedirs(folder.guest, exist_ok=True)
    yield init


def _captured(published: Snapshot) -> Outcome:
    manifest = published.manifest
    assert manifest
    detail = (
        f"Captured snapshot {published.id} ({format_size(manifest.size)});"
        f" the container was paused for {format_duration(manifest.pause_seconds)}"
    )
    kinds = ", ".join(finding.kind for finding in manifest.audit)
    pointer = f" For what its replicas share ({kinds}), see: warmpod inspect {published.id}"
    sequel = f"Phases: {described(manifest.phases)}.{pointer if kinds else ''}"
    return Outcome(
        Event.CAPTURED,
        detail,
        snapshot=published.id,
        sequel=sequel,
        phases=manifest.phases,
        size=manifest.size,
        cold_start_seconds=manifest.cold_start_seconds,
    )
