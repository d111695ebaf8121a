"""Survey one container before its pause, and once more when it is frozen."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

from warmpod.lifecycle.plan import Plan
from warmpod.linux import cgroups, processes, procfs, syscalls
from warmpod.shim.net.peers import Outbound
from warmpod.shim.survey import descriptors, mappings, pod, shared_pages, tasks
from warmpod.shim.survey.host_ipc import HostIpc
from warmpod.shim.survey.mappings import Inherited
from warmpod.shim.survey.pod import Surroundings
from warmpod.shim.survey.proc_reads import LimitReads, SysctlWrites
from warmpod.shim.survey.sockets import SocketSurvey
from warmpod.shim.survey.unseen import Unseen
from warmpod.snapshot import hazards
from warmpod.snapshot.manifest import Finding, Repairs, SocketOption, SocketOwner, ThreadSettings

T = TypeVar("T")
Surveyed = Finding | ThreadSettings | SocketOption | SocketOwner
# Gives the findings that are not the survey's own, and judges the connections to the outside.
Others = Callable[[list[Outbound]], Iterable[Finding]]

# A queue may be empty again in a moment, and a short-lived process gone.
_RETRY_AFTER = (0.05, 0.15, 0.3, 0.5)
# A checkpoint closes these. The GPU's own survey knows which it does not.
_GPU_DEVICES = ("/dev/nvidia",)


class Survey:
    """Made before the container starts, unless it is captured on demand."""

    def __init__(
        self, plan: Plan, init: int, others: Others = lambda _: (), is_running: bool = False
    ) -> None:
        self._plan, self._init, self._others = plan, init, others
        self._unseen = Unseen(init, is_running)
        self._devices = _GPU_DEVICES if plan.container.gpus else ()
        self._start, self._sysctls = Surroundings.of(init), SysctlWrites(init)
        self._limit_reads, self.may_know_limit = LimitReads(init), True
        has_host_ipc = syscalls.is_own_namespace("ipc", processes.namespace(init, "ipc"))
        self._host_ipc = HostIpc(plan.container) if has_host_ipc else None
        self._lasting: list[Finding] = []
        self.inherited: list[Inherited] = []

    def close(self) -> None:
        self._unseen.close()

    def before_pause(self) -> None:
        """Raises SnapshotError for what would make the dump useless."""
        changeable = _only(Finding, self._changeable())
        for seconds in _RETRY_AFTER:
            if hazards.refusal(changeable, self._plan.accept):
                time.sleep(seconds)
                changeable = _only(Finding, self._changeable())
        pids = processes.by_inner_pid(self._init)
        found = [item for pair in pids.items() for item in mappings.survey(*pair, self._devices)]
        self.inherited = _only(Inherited, found)
        copies = shared_pages.survey(pids, self.inherited)
        self._lasting = [*_only(Finding, found), *copies, *self._sysctls.finish()]
        hazards.require_safe([*changeable, *self._lasting], self._plan.accept)

    def when_frozen(self) -> tuple[list[Finding], Repairs]:
        """What the dump will really hold. Raises SnapshotError."""
        found, self.may_know_limit = list(self._changeable()), self._limit_reads.finish()
        findings = [*self._lasting, *_only(Finding, found)]
        hazards.require_safe(findings, self._plan.accept)
        threads, options = tuple(_only(ThreadSettings, found)), tuple(_only(SocketOption, found))
        cpus = cgroups.cpus(self._init) if any(thread.cpus for thread in threads) else ()
        return findings, Repairs(
            tuple(sorted(cpus)), threads, options, tuple(_only(SocketOwner, found))
        )

    def _changeable(self) -> Iterator[Surveyed]:
        container, init = self._plan.container, self._init
        pids, now = processes.by_inner_pid(init), Surroundings.of(init)
        yield from tasks.survey(pids)
        if self._host_ipc:
            yield from self._host_ipc.survey(list(pids.values()))
        else:
            yield from pod.semaphores(init)
        yield from self._unseen.survey(list(pids.values()))
        sockets, mount_ids = [], set(now.mounts)
        for held in descriptors.listed(pids):
            if held.path.startswith("socket:["):
                sockets.append(held)
            elif not held.path.startswith(self._devices):
                with suppress(*procfs.GONE):
                    yield from descriptors.survey(held, mount_ids)
        with syscalls.inside("net", processes.namespace(init, "net")):
            found = list(SocketSurvey(init, container, sockets).survey())
        yield from (item for item in found if not isinstance(item, Outbound))
        yield from now.since(
            self._start, init, [volume.destination for volume in container.volumes]
        )
        yield from self._others(_only(Outbound, found))


def _only(kind: type[T], items: Iterable[object]) -> list[T]:
    return [item for item in items if isinstance(item, kind)]
