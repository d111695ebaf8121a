"""Answers the kubelet's calls for a container that a capture or a restore holds still."""

import asyncio
from collections.abc import Awaitable, Callable

from warmpod.cri_proxy import cri_pb2 as cri
from warmpod.cri_proxy import tasks
from warmpod.lifecycle.plan import LivenessProbes, Plan

_DRAIN = 10
# The kubelet allows a stop its grace period and two minutes more.
_STOP_WAIT = 90

Send = Callable[[], Awaitable[bytes]]


class PauseCover:
    def __init__(self, give_way: Callable[[], None]) -> None:
        """`give_way` cancels the capture or the restore, if there is one."""
        self._give_way = give_way
        self._resumed = asyncio.Event()
        self._resumed.set()
        self._commands: set[asyncio.Future[bytes]] = set()
        self._hook_since: float | None = None
        self._hook_waited = 0.0

    async def pause(self) -> None:
        """A command that is frozen half-way would time out, and count as a failed probe."""
        self._resumed.clear()
        if self._commands:
            await asyncio.wait(self._commands, timeout=_DRAIN)

    def resume(self) -> None:
        self._resumed.set()
        if self._hook_since is not None:
            self._hook_waited, self._hook_since = tasks.now() - self._hook_since, None

    def pre_stop_arrived(self) -> None:
        self._give_way()
        if not self._resumed.is_set() and self._hook_since is None:
            self._hook_since = tasks.now()

    async def exec_sync(
        self, send: Send, request: cri.ExecSyncRequest, liveness: LivenessProbes
    ) -> bytes:
        command = tuple(request.cmd)
        # The kubelet gives every probe a timeout, and no hook.
        if not request.timeout:
            if liveness.any_path or is_form_of(command, liveness.pre_stop_command):
                self.pre_stop_arrived()
            await self._resumed.wait()
        elif not self._resumed.is_set():
            return answer(_is_vital(command, liveness.commands, liveness))
        return await self._tracked(send)

    async def exec_sync_nearby(
        self, send: Send, request: cri.ExecSyncRequest, liveness: LivenessProbes
    ) -> bytes:
        """A command in another container of the pod, whose probe may ask the paused one."""
        if not request.timeout or not _is_vital(tuple(request.cmd), liveness.nearby, liveness):
            return await send()
        return await self._tracked(send) if self._resumed.is_set() else answer(True)

    async def _tracked(self, send: Send) -> bytes:
        running = asyncio.ensure_future(send())
        self._commands.add(running)
        running.add_done_callback(self._commands.discard)
        return await running

    async def before_stop(self) -> int:
        """A frozen process cannot act on SIGTERM. Returns the seconds of grace that it is owed."""
        self._give_way()
        await tasks.within(_STOP_WAIT, self._resumed)
        return round(self._hook_waited)


def restoring_probes(plan: Plan) -> LivenessProbes:
    """Only a liveness command passes during a restore, whose files may say "ready" too soon."""
    commands = {s.field: s.probe.command for s in plan.container.schedules if s.probe}
    alive = commands.pop("livenessProbe", ())
    passing = (alive,) if alive and alive not in commands.values() else ()
    return LivenessProbes(commands=passing, pre_stop_command=plan.liveness.pre_stop_command)


def answer(passes: bool) -> bytes:
    message = b"warmpod has paused a container of this pod"
    return cri.ExecSyncResponse(stdout=message, exit_code=int(not passes)).SerializeToString()


def _is_vital(
    command: tuple[str, ...], written: tuple[tuple[str, ...], ...], liveness: LivenessProbes
) -> bool:
    return liveness.any_path or any(is_form_of(command, form) for form in written)


def is_form_of(command: tuple[str, ...], written: tuple[str, ...]) -> bool:
    """The kubelet has filled in any $(VARIABLE), and made $$ into $."""
    return len(command) == len(written) and all(
        word == form or "$" in form for word, form in zip(command, written, strict=True)
    )
