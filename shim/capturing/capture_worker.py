"""Capture a container, from before its first instruction until the snapshot is published.

The supervisor starts this worker before containerd starts the container, and `create` waits for it.
A capture on demand finds the container running, and takes it as it is.
"""

import os
import socket
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from warmpod.api.errors import SnapshotError, as_snapshot_error, printable
from warmpod.api.events import Event, Outcome, Reason, how_to_inspect
from warmpod.api.units import format_duration, format_size
from warmpod.lifecycle import messages
from warmpod.lifecycle.plan import CapturePlan
from warmpod.lifecycle.state import CAPTURING, Phase, replace
from warmpod.lifecycle.state_dir import StateDir
from warmpod.lifecycle.steps import Step
from warmpod.lifecycle.timings import described
from warmpod.linux import procfs, syscalls
from warmpod.shim.capturing import save, trial
from warmpod.shim.capturing.source import SourceContainer
from warmpod.shim.memory import areas, pack, segments
from warmpod.shim.memory.dedup import Dedup
from warmpod.shim.memory.page_sink import PageSink
from warmpod.shim.oci.runc import Runc
from warmpod.shim.supervision import Supervision
from warmpod.snapshot.manifest import GpuState, Manifest, Memory
from warmpod.snapshot.ondisk import Layout, Snapshot
from warmpod.store import outbox
from warmpod.store.local import Store


def main(folder: StateDir, supervision: Supervision) -> None:
    # What the event says however the capture ends.
    notes: list[str] = []
    # The gate outlives the outcome, for the sake of the connections that it held.
    with ExitStack() as until_exit:
        made, plan = {}, None
        try:
            plan = supervision.receive(CapturePlan)
            published = _capture(folder, plan, supervision, until_exit, notes)
            outcome = _captured(published)
            made = (
                {"snapshot": published.layout.path} if plan.on_demand is None or plan.save else {}
            )
        except Exception as error:  # noqa: BLE001 - the container runs on, and the cause is reported
            if not isinstance(error, SnapshotError):
                traceback.print_exc()
            outcome = as_snapshot_error(error).outcome(Event.NOT_CAPTURED)
        outcome = replace(outcome, sequel=" ".join(filter(None, (*notes, outcome.sequel))))
        phases = (Phase.PLANNED, *CAPTURING)
        # The supervisor reports on a save, once it has been handed over.
        is_save = plan is not None and plan.save is not None
        told = None if is_save else outcome
        # The container may have been removed by now, and its directory with it.
        with suppress(FileNotFoundError):
            folder.update(lambda now: replace(now, **made).ended(phases, told))
        supervision.say(messages.Done(outcome.reason, outcome.detail))


def _capture(
    folder: StateDir,
    plan: CapturePlan,
    supervision: Supervision,
    until_exit: ExitStack,
    notes: list[str],
) -> Snapshot:
    store, container = Store(plan.settings.store_dir), plan.container
    with store.staging() as staged, store.staging() as scratch, ExitStack() as gated:
        sink = None
        if plan.capture.packs_memory:
            sink = PageSink(staged.images, scratch.path, lambda: supervision.is_cancelled)
        found = _held_back if plan.on_demand is None else _running
        with found(folder, supervision) as init:
            source = SourceContainer(folder, plan, supervision, init, until_exit)
            if plan.save:
                save.require_time(plan, init, source.pause.rootfs)
            gated.enter_context(source.files)
            gated.enter_context(source.gate.closed())
        if container.ready_source and plan.on_demand is None:
            notes.append(f"The ready signal was {container.ready_source}.")
        try:
            manifest = source.take(staged, sink, gated.enter_context(ExitStack()))
        finally:
            notes.append(str(source.hooks.engine or ""))
        if not plan.is_final_save:
            gated.close()
        if plan.save:
            manifest = save.described(manifest, plan)
            supervision.say(messages.Staged(staged.path))
        if not procfs.is_alive(init):
            raise SnapshotError(Reason.INTERRUPTED, "the container has exited")
        folder.move(Phase.PACKING)
        source.pause.begin(Step.PACK, manifest.gpu.memory)
        source.files.write_inputs(staged)
        source.clock("inputs")
        if sink:
            with closing(Dedup(staged, _lenders(store, plan, manifest), scratch.path)) as dedup:
                memory = _packed(staged, sink, dedup, plan, manifest.gpu, supervision)
            source.clock("pack")
            manifest = replace(manifest, memory=memory)
        trial.require_restorable(
            folder, plan, staged, manifest, init, source.files.holds_shared_file, supervision
        )
        source.clock("trial")
        manifest = source.with_later_gpu_use(manifest)
        store.require_room(0, plan.settings.store.min_free)
        supervision.ask(messages.MayPublish())
        source.pause.begin(Step.PUBLISH, manifest.gpu.memory)
        published = store.publish(staged, manifest, plan.fingerprint.workload)
        if plan.is_final_save:
            supervision.ask(messages.MayEnd())
            source.pause.end_container(published.id)
    if plan.settings.store.shared and not plan.save:
        entry = outbox.OutboxEntry(published.layout.path, container.pod, container.name)
        outbox.add(plan.settings, entry)
    return published


def _lenders(store: Store, plan: CapturePlan, manifest: Manifest) -> list[Layout]:
    if plan.save:
        return [last.layout] if (last := save.earlier(plan)) else []
    others = store.find(plan.container.pod.namespace)
    return [other.layout for other in others if _may_share_packs(other, manifest)]


def _may_share_packs(other: Snapshot, ours: Manifest) -> bool:
    """A shared pack is uploaded whole with our snapshot, so it must hold nothing foreign."""
    theirs = other.manifest
    return bool(theirs and theirs.owner == ours.owner and not theirs.is_on_demand)


def _packed(
    staged: Layout,
    sink: PageSink,
    dedup: Dedup,
    plan: CapturePlan,
    gpu: GpuState,
    supervision: Supervision,
) -> Memory:
    try:
        pieces = (
            segment
            for source in areas.sources(staged.images, gpu.pids)
            for segment in segments.of(source, areas.take(source, sink))
        )
        return pack.write(staged, pieces, dedup, plan.settings.memory.compress, supervision.check)
    except (ValueError, KeyError, EOFError) as error:
        detail = f"CRIU's images are not as the loader expects: {printable(repr(error))}"
        raise SnapshotError(Reason.LOAD_FAILED, detail) from None


@contextmanager
def _held_back(folder: StateDir, supervision: Supervision) -> Iterator[int]:
    """`create` does not return, and so the container does not start, until this block ends."""
    with socket.socket(socket.AF_UNIX) as listener:
        with syscalls.short_path(folder.capture_socket) as path:
            listener.bind(path)
        listener.listen()
        supervision.say(messages.Listening())
        supervision.wait(listener.fileno(), None)
        with listener.accept()[0]:
            yield Runc(folder).written_pid()
            folder.move(Phase.GATED)


@contextmanager
def _running(folder: StateDir, supervision: Supervision) -> Iterator[int]:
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
    command = how_to_inspect(manifest.namespace, published.id)
    pointer = f" For what its restored pods share ({kinds}), see: {command}"
    phases = f"Phases: {described(manifest.phases)}.{pointer if kinds else ''}"
    sequel = " ".join(filter(None, (manifest.answer_check, phases)))
    return Outcome(
        Event.CAPTURED,
        detail,
        snapshot=published.id,
        sequel=sequel,
        phases=manifest.phases,
        size=manifest.size,
        cold_start_seconds=manifest.cold_start_seconds,
    )
