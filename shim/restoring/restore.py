"""Turn a container's `create` into a restore.

The processes come back stopped. None of them runs until its every page is in and verified, and the
pod has its own name again. No request reaches them until they have their own variables and
seeds.
"""

import math
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from warmpod.api import probes
from warmpod.api.errors import SnapshotError, printable
from warmpod.api.events import Event, Outcome, Reason, how_to_inspect
from warmpod.api.units import format_duration
from warmpod.gpu import device_files, loan
from warmpod.gpu.gpu_restore import GpuRestore
from warmpod.lifecycle import steps
from warmpod.lifecycle.plan import RestorePlan
from warmpod.lifecycle.state import PostStart
from warmpod.lifecycle.state_dir import StateDir
from warmpod.lifecycle.steps import Step
from warmpod.lifecycle.timings import Clock, Phases, described
from warmpod.linux import atomicfile, binds, cgroups, oci, oom_score, processes, procfs
from warmpod.linux.oci import Spec
from warmpod.linux.parallel import Background
from warmpod.shim.fs import journal, submounts
from warmpod.shim.memory import load
from warmpod.shim.net import nft
from warmpod.shim.oci import criu, spec
from warmpod.shim.oci.runc import Runc, RuncError
from warmpod.shim.restoring import repairs
from warmpod.shim.restoring.detachment import Detachment
from warmpod.shim.workload import agents, verify
from warmpod.shim.workload.hooks import Hooks
from warmpod.snapshot import hazards, inputs, ondisk, tolerances
from warmpod.snapshot.manifest import Manifest, Network
from warmpod.snapshot.ondisk import Layout, SnapshotState
from warmpod.store import incoming, local

# Seconds for which a restored container is probed, and that must be left of the deadline then.
_PROBING, _SPARE = 3, 2
_OUT_OF_MEMORY = "the kernel's OOM killer ended a process during the restore"
_MAY_FOLLOW_A_KILL = (Reason.RESTORE_FAILED, Reason.LOAD_FAILED, Reason.INTERRUPTED)


class Restored(NamedTuple):
    outcomes: list[Outcome]
    head_start: float
    post_start: PostStart


def run(
    folder: StateDir, plan: RestorePlan, runc: Runc, original: Spec, detachment: Detachment
) -> Restored:
    clock = Clock(plan.asked)
    clock("plan", plan.planned)
    clock("launch")
    with incoming.reading(plan.snapshot, plan.incoming) as (layout, log), ExitStack() as stack:
        manifest = _manifest(layout, plan)
        ondisk.verify_metadata(layout, manifest)
        pages = Background(lambda: ondisk.verify_pages(layout, manifest))
        gpus = stack.enter_context(GpuRestore(plan, manifest.gpu))
        gpus.begin()
        loan.require_on_node(manifest.gpu.memory)
        network = oci.namespace(original, "network") or ""
        stack.enter_context(nft.refusing(network, manifest.network))
        stack.enter_context(_killed_on_failure(runc))
        stack.enter_context(_blaming_the_oom_killer())
        bundle = runc.launch.bundle
        known = inputs.load(layout.inputs)
        before, unfilled = journal.change_files(
            folder, plan, layout, known, manifest, original, bundle
        )
        clock("files")
        steps.begin(Step.RESTORE_PROCESSES)
        try:
            with (
                _images(plan, layout, manifest.network) as images,
                nft.holding_closing_connections(network, manifest.network),
                binds.isolated(),
            ):
                below = submounts.for_restore(folder, plan.container.volumes, known)
                init = _restore_stopped(folder, runc, original, images, *below)
        finally:
            # Damage is the better explanation of a failure, too.
            if time.monotonic() < plan.deadline:
                pages.result()
        pages.result()
        submounts.add_new(init, plan.container.volumes, original)
        gpus.join_job(init)
        clock("criu")
        steps.begin(Step.RESTORE_MEMORY)
        pids = processes.by_inner_pid(init)
        # A zombie has no memory. CRIU makes it one again with the signal that had killed it.
        living = {p for n, p in pids.items() if os.path.exists(f"{layout.images}/mm-{n}.img")}
        _require_none_killed(init, living)
        # CRIU has put back the source pod's score. The kubelet works one out for each pod and node.
        score = original["process"].get("oomScoreAdj")
        oom_score.change(pids.values(), tolerances.oom_score(manifest), score)
        own = max(0, manifest.memory.loaded - manifest.gpu.memory)
        loan.take(folder, plan, init, manifest.gpu.memory, own)
        stall, until = plan.settings.store.timeout, plan.fetch_until or math.inf
        await_pack = incoming.pack_waiter(log, manifest, stall, until)
        cuda = manifest.gpu.pids if gpus.takes_parents_first else manifest.gpu.pids[::-1]
        reverse = len(cuda) if gpus.takes_parents_first else 0
        wait = stack.enter_context(
            load.started(
                layout,
                manifest.memory,
                unfilled,
                pids,
                plan.settings.memory,
                await_pack,
                reverse,
            )
        )
        before.pod.put_back_names()
        repairs.apply(manifest.repairs, pids)
        owners = repairs.socket_owners(manifest.repairs, pids)
        agents.tell_of_source(folder, manifest.source_env, owners)
        runc.give_stdio_to(original["process"]["user"]["uid"])
        detachment.allow()
        hooks = Hooks(folder, plan, runc, init)
        stack.enter_context(gpus.blaming_a_full_gpu(init))
        with hooks.agents.told([pids[inner] for inner in manifest.agents]):
            if plan.is_resume:
                wait = _noting_the_end(folder, wait)
            continued = _continued(wait, pids, living, cuda, manifest.gpu.has_map, clock)
            if manifest.gpu.gpus:
                files = device_files.Change(manifest.gpu, original, before.overlay.rootfs, init)
                gpus.finish(files, continued)
                clock("gpu")
            else:
                list(continued)
        loan.repay(folder, plan.settings)
        steps.begin(Step.RESTORE_HOOKS)
        hooks.resume_restored(manifest.engine, pids)
        if layout.has_answers(manifest):
            clock("hooks")
            checked = verify.require_same(hooks, plan.container, layout, manifest)
            clock("verify")
        else:
            checked = manifest.answer_check or ""
        _require_none_killed(init)
        head_start, notes = _head_start(plan, hooks, detachment)
        clock("hooks")
        # For `warmpod inspect`. The disk may be full.
        with suppress(OSError):
            atomicfile.write(layout.last_restore, clock.phases)
    restored = _restored(layout, manifest, clock.phases, plan.fetched, [checked, *notes])
    post_start = PostStart.RESTORED if manifest.has_post_start else PostStart.DUE
    return Restored([restored, *_caveats(layout, manifest, plan.accept)], head_start, post_start)


def _head_start(plan: RestorePlan, hooks: Hooks, detachment: Detachment) -> tuple[float, list[str]]:
    """It brings the liveness probe forward too, so every probe must pass already."""
    notes = [*plan.notes, *probes.period_costs(plan.container.schedules).values()]
    if not plan.head_start:
        return 0, notes
    until = min(time.monotonic() + _PROBING, plan.deadline - _SPARE)
    failing = "" if detachment.is_released else hooks.failing_probe(until)
    detachment.end()
    if detachment.is_released:
        return 0, ["It was reported as started earlier, so initialDelaySeconds applies.", *notes]
    if failing:
        return 0, [f"{failing} does not pass yet, so initialDelaySeconds applies.", *notes]
    moved = f"startedAt is {format_duration(plan.head_start)} early, to skip initialDelaySeconds."
    return plan.head_start, [moved, *notes]


def _noting_the_end(folder: StateDir, wait: Callable[[float], None]) -> Callable[[float], None]:
    """Until a process has run, a save is as good as new, and can be left to the next pod."""

    def noting(stage: float) -> None:
        wait(stage)
        folder.set(has_continued=True)

    return noting


def _continued(
    wait: Callable[[float], None],
    pids: dict[int, int],
    living: set[int],
    cuda: tuple[int, ...],
    all_at_once: bool,
    clock: Clock,
) -> Iterator[int]:
    """Let the processes run. Yields each one that uses CUDA as soon as its own memory is in."""
    stopped = list(pids.values())

    def go_on(some: list[int]) -> None:
        # Children first, so that no parent sees one of them stopped.
        due = [pid for pid in stopped if pid in some]
        _require_none_killed(next(iter(pids.values())), living.intersection(due))
        for pid in reversed(due):
            os.kill(pid, signal.SIGCONT)
            stopped.remove(pid)

    for stage, inner in enumerate(cuda, start=1):
        loaded = len(cuda) if all_at_once else stage
        wait(loaded)
        # In a job, a parent comes before its children. It runs while they are still stopped.
        own = processes.tree(pids[inner])
        children = (pids[other] for other in cuda[loaded:] if pids[other] in own)
        later = {pid for child in children for pid in processes.tree(child)}
        go_on([pid for pid in own if pid not in later])
        yield pids[inner]
    wait(math.inf)
    go_on(stopped.copy())
    clock("memory")


def _restored(
    layout: Layout, manifest: Manifest, phases: Phases, fetched: int, notes: list[str]
) -> Outcome:
    name = os.path.basename(layout.path)
    detail = f"Restored from snapshot {name} in {format_duration(sum(phases.values()))}"
    if manifest.save:
        age = format_duration(max(0, time.time() - manifest.created))
        took = format_duration(sum(phases.values()))
        detail = (
            f"Resumed from save {name} in {took}, as pod {printable(manifest.donor)} was {age} ago"
        )
    if manifest.cold_start_seconds:
        detail += f"; its cold start took {format_duration(manifest.cold_start_seconds)}"
    sequel = " ".join((*notes, f"Phases: {described(phases)}. {manifest.engine or ''}")).strip()
    return Outcome(
        Event.RESTORED,
        detail,
        snapshot=name,
        sequel=sequel,
        phases=phases,
        size=manifest.size,
        fetched=fetched,
        is_resume=manifest.save is not None,
        cold_start_seconds=manifest.cold_start_seconds,
    )


def _caveats(layout: Layout, manifest: Manifest, accepted: tuple[str, ...]) -> Iterator[Outcome]:
    """Only a save, or a snapshot of an earlier release, has any."""
    if found := hazards.unchecked(manifest.audit, accepted):
        name = os.path.basename(layout.path)
        detail = " ".join(f"({finding.kind}) {finding.what}" for finding in found).rstrip(".")
        yield Outcome(
            Event.CAVEAT,
            detail,
            snapshot=name,
            sequel=f"See: {how_to_inspect(manifest.namespace, name)}",
        )


def _require_none_killed(init: int, stopped: Iterable[int] = ()) -> None:
    for pid in stopped:
        if procfs.was_killed(pid):
            raise SnapshotError(
                Reason.INTERRUPTED, f"{procfs.named(pid)} was killed during the restore"
            )
    try:
        oom_kills = cgroups.oom_kills(init)
    except (FileNotFoundError, ProcessLookupError):
        raise SnapshotError(Reason.RESTORE_FAILED, "it exited as soon as it ran") from None
    if oom_kills:
        raise SnapshotError(Reason.MEMORY_LIMIT, _OUT_OF_MEMORY)


@contextmanager
def _blaming_the_oom_killer() -> Iterator[None]:
    """A failed restore's cgroup is gone, so this goes by the count of the whole node."""
    before = cgroups.oom_kills_on_node()
    try:
        yield
    except (SnapshotError, OSError) as error:
        is_vague = not isinstance(error, SnapshotError) or error.reason in _MAY_FOLLOW_A_KILL
        if is_vague and cgroups.oom_kills_on_node() > before:
            raise SnapshotError(Reason.MEMORY_LIMIT, _OUT_OF_MEMORY) from None
        raise


@contextmanager
def _killed_on_failure(runc: Runc) -> Iterator[None]:
    """Before the ports open, so that a half-restored container serves nobody."""
    try:
        yield
    except Exception:
        runc.kill()
        raise


def _manifest(layout: Layout, plan: RestorePlan) -> Manifest:
    found = ondisk.load(layout.path, plan.container.pod.namespace, plan.container.name)
    if found.state is SnapshotState.DAMAGED:
        raise ondisk.damaged(layout, found.problem)
    if found.state is not SnapshotState.READY or found.manifest is None:
        raise SnapshotError(Reason.SNAPSHOT_UNUSABLE, f"snapshot {found.id}: {found.problem}")
    return found.manifest


@contextmanager
def _images(plan: RestorePlan, layout: Layout, network: Network) -> Iterator[str]:
    if not network.uses_addresses:
        yield layout.images
        return
    # pycriu is slow to import, and most snapshots do not need it.
    from warmpod.shim.oci import images

    with local.Store(plan.settings.store_dir).staging() as fitted:
        images.readdress(layout.images, fitted.images, network.addresses, plan.container.addresses)
        yield fitted.images


def _restore_stopped(folder: StateDir, runc: Runc, original: Spec, images: str, *more: str) -> int:
    criu.configure_restore(folder, *more)
    try:
        return runc.restore(images, spec.cgroups_mode(original))
    except RuncError as error:
        raise SnapshotError(Reason.RESTORE_FAILED, criu.explain(folder, "restore", error)) from None
    finally:
        criu.configure_dump(folder)
