"""Watches each restored container for a while, and sets aside a snapshot whose replicas fail."""

import asyncio
import math
import os
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from warmpod.api.events import Event, Outcome, Reason
from warmpod.cri_proxy import tasks
from warmpod.cri_proxy.containerd import Containerd
from warmpod.cri_proxy.planning.catalog import Catalog
from warmpod.cri_proxy.status.reporter import Reporter
from warmpod.lifecycle.plan import Plan, StateDir
from warmpod.linux.syscalls import closing
from warmpod.snapshot import ondisk

# A replica has as long as the cold start took, and this much more, to get ready.
GRACE = 20
# One that exits within this time of its restore counts against the snapshot.
PERIOD = 30
# A replica that was ready may have crashed for reasons of its own. Twice in a row is a pattern.
STRIKES = 2
_NICENESS = 15


@dataclass
class _Replica:
    plan: Plan
    is_stopped: bool = False
    failure: str = ""
    was_ready: bool = False
    done: asyncio.Event = field(default_factory=asyncio.Event)


class Probation:
    def __init__(self, containerd: Containerd, catalog: Catalog, reporter: Reporter) -> None:
        self._containerd, self._catalog, self._reporter = containerd, catalog, reporter
        self._replicas: dict[str, _Replica] = {}
        self._strikes: Counter[str] = Counter()

    def begin(self, folder: StateDir, plan: Plan, cold_start: float) -> None:
        replica = self._replicas[plan.container.id] = _Replica(plan)
        tasks.spawn("watching a replica", self._watch(folder, replica, cold_start + GRACE))

    async def resume(self, folder: StateDir) -> None:
        """For one that the last proxy was still watching. Its time starts again."""
        if not os.path.exists(folder.restored):
            return
        plan, age = folder.read_plan(), time.time() - os.path.getmtime(folder.restored)
        found = await asyncio.to_thread(ondisk.load, plan.restore or "", "", "")
        cold_start = found.manifest.cold_start_seconds if found.manifest else -math.inf
        is_young = age < cold_start + GRACE + PERIOD and plan.container.id not in self._replicas
        if is_young and await self._containerd.is_running(plan.container.id):
            self.begin(folder, plan, cold_start)

    def stopping(self, container_id: str) -> None:
        if replica := self._replicas.get(container_id):
            replica.is_stopped = True

    def forget(self, container_id: str) -> None:
        self._replicas.pop(container_id, None)

    async def restarting(self, uid: str, name: str) -> None:
        """Only now is it plain that the kubelet stopped the last run for a failed probe."""
        for replica in list(self._replicas.values()):
            container = replica.plan.container
            if (container.pod.uid, container.name) == (uid, name):
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(replica.done.wait(), 5)
                await self._judge(replica)

    async def _watch(self, folder: StateDir, replica: _Replica, limit: float) -> None:
        started = time.monotonic()
        try:
            try:
                pid = (await self._containerd.container(replica.plan.container.id)).pid
                exited = os.pidfd_open(pid)
            except OSError:
                replica.failure = "the container exited at once"
            else:
                with closing(exited):
                    replica.failure = await _unready(folder, replica.plan, pid, limit)
                    replica.was_ready = not replica.failure
                    if replica.was_ready and await _readable(exited, PERIOD):
                        after = time.monotonic() - started
                        replica.failure = f"the container exited {after:.0f} s after its restore"
            if not replica.is_stopped:
                await self._judge(replica)
        finally:
            replica.done.set()

    async def _judge(self, replica: _Replica) -> None:
        plan, container = replica.plan, replica.plan.container
        if self._replicas.pop(container.id, None) is None or not plan.restore:
            return
        if not replica.failure:
            self._strikes.pop(plan.restore, None)
            await asyncio.to_thread(self._catalog.record_success, plan)
            return
        self._strikes[plan.restore] += 1
        if replica.was_ready and self._strikes[plan.restore] < STRIKES:
            return
        del self._strikes[plan.restore]
        why = f"a replica failed: {replica.failure}"
        await asyncio.to_thread(self._catalog.set_aside, plan, why)
        name = os.path.basename(plan.restore)
        detail = f"a replica of snapshot {name} failed: {replica.failure}"
        outcome = Outcome(Event.SET_ASIDE, detail, Reason.REPLICA_FAILED, name)
        self._reporter.report(container.pod, container.name, outcome)


async def _unready(folder: StateDir, plan: Plan, pid: int, limit: float) -> str:
    if not plan.container.probation:
        return ""
    process = await tasks.shim("health", folder, str(pid), str(limit))
    # It starts just as the replica takes its first requests, and is in no hurry.
    with suppress(ProcessLookupError):
        os.setpriority(os.PRIO_PROCESS, process.pid, _NICENESS)
    assert process.stdout
    report = await process.stdout.read()
    await process.wait()
    return msgspec.json.decode(report, type=Outcome).detail if report else ""


async def _readable(fd: int, seconds: float) -> bool:
    loop, event = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(fd, event.set)
    try:
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(event.wait(), seconds)
    finally:
        loop.remove_reader(fd)
    return event.is_set()
