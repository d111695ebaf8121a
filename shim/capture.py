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

from warmpod import outbox, procfs, records, syscalls
from warmpod.demand import Demand
from warmpod.errors import Refusal, as_refusal, printable
from warmpod.manifest import GpuState, Manifest, Memory
from warmpod.phases import described
from warmpod.plan import Folder, Plan, Step
from warmpod.reasons import Event, Outcome, Reason
from warmpod.shim.donor import Donor
from warmpod.shim.line import Line
from warmpod.shim.memory import areas, pack, segments
from warmpod.shim.memory.drain import Drain
from warmpod.shim.memory.lending import Lending
from warmpod.shim.runtime.runc import Runc
from warmpod.snapshot import Layout, Snapshot
from warmpod.store import Store
from warmpod.units import format_duration, format_size


def main(folder: Folder, demand: str = "") -> int:
    line = Line()
    # What the event says however the capture ends.
    notes: list[str] = []
    # The gate outlives the report, for the sake of the connections that it held.
    with ExitStack() as until_exit:
        try:
            order = records.read(demand, Demand) if demand else None
            outcome = _captured(_capture(folder, order, line, until_exit, notes))
        except Exception as error:  # noqa: BLE001 - the container runs on, and the cause is reported
            if not isinstance(error, Refusal):
                traceback.print_exc()
            outcome = as_refusal(error).outcome(Event.NOT_CAPTURED)
        sequel = " ".join(filter(None, (*notes, outcome.sequel)))
        line.report(msgspec.structs.replace(outcome, sequel=sequel))
    return 0


def _capture(
    folder: Folder, demand: Demand | None, line: Line, until_exit: ExitStack, notes: list[str]
) -> Snapshot:
    plan = folder.read_plan()
    plan = msgspec.structs.replace(plan, capture=demand.capture) if demand else plan
    store = Store(plan.settings.store_dir)
    assert plan.capture
    with store.staging() as staged, store.staging() as scratch:
        drain = Drain(staged.images, scratch.path) if plan.capture.packs_memory else None
        with ExitStack() as gated:
            with (_running if demand else _container_held_back)(folder, line) as init:
                donor = Donor(folder, plan, demand, line, init, until_exit)
                gated.enter_context(donor.files.watcher)
                gated.enter_context(donor.gate.closed())
            try:
                manifest = donor.take(staged, drain)
            finally:
                notes.append(str(donor.hooks.engine or ""))
        if not procfs.is_alive(init):
            raise Refusal(Reason.INTERRUPTED, "the container has exited")
        donor.files.write_inputs(staged)
        donor.clock("inputs")
        if drain:
            found = store.find(plan.container.pod.namespace)
            others = [other.layout for other in found if _may_lend(other, manifest)]
            with closing(Lending(staged, others, scratch.path)) as lending:
                memory = _packed(staged, drain, lending, plan, manifest.gpu, line)
            donor.clock("pack")
            manifest = msgspec.structs.replace(manifest, memory=memory)
        store.require_room(0, plan.settings.store_min_free)
        line.ask(Step.MAY_I_PUBLISH, Step.PUBLISH)
        published = store.publish(staged, manifest, plan.workload)
    if plan.settings.store_shared:
        container = plan.container
        outbox.add(
            plan.settings, outbox.Entry(published.layout.path, container.pod, container.name)
        )
    if not demand:
        # The container may have been removed by now, and its folder with it.
        with suppress(FileNotFoundError):
            records.write_bytes(folder.captured, os.fsencode(published.layout.path))
    return published


def _may_lend(other: Snapshot, borrower: Manifest) -> bool:
    """A pack is borrowed whole, and travels with the borrower. So it must hold nothing foreign."""
    lender = other.manifest
    return bool(lender and lender.owner == borrower.owner and not lender.is_on_demand)


def _packed(
    staged: Layout, drain: Drain, lending: Lending, plan: Plan, gpu: GpuState, line: Line
) -> Memory:
    try:
        pieces = (
            segment
            for source in areas.sources(staged.images, gpu.pids)
            for segment in segments.of(source, areas.take(source, drain))
        )
        return pack.write(staged, pieces, lending, plan.settings.memory_compress, line.check)
    except (ValueError, KeyError, EOFError) as error:
        detail = f"CRIU's images are not as the loader expects: {printable(repr(error))}"
        raise Refusal(Reason.LOAD_FAILED, detail) from None


@contextmanager
def _container_held_back(folder: Folder, line: Line) -> Iterator[int]:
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
def _running(folder: Folder, line: Line) -> Iterator[int]:
    line.say(Step.LISTENING)
    if not (init := Runc(folder).pid()):
        raise Refusal(Reason.INTERRUPTED, "the container has exited")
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
