"""Runs the capture processes: one for each workload and each pod, and few paused at once."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress

import msgspec

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Event, Outcome, Reason
from warmpod.api.settings import Settings
from warmpod.cri_proxy import cri_pb2 as cri
from warmpod.cri_proxy import tasks
from warmpod.cri_proxy.forward import Call
from warmpod.cri_proxy.planning.catalog import Catalog
from warmpod.cri_proxy.status.reporter import Reporter
from warmpod.lifecycle.plan import Plan, StateDir, Step

# These say nothing about whether the workload can be captured.
_BLAMELESS = (Reason.INTERRUPTED, Reason.DISK_FULL)
_DRAIN = 10

Commands = tuple[tuple[str, ...], ...]
IsCurrent = Callable[[], Awaitable[bool]]


class Capture:
    def __init__(self, plan: Plan, vital: Commands | None, is_on_demand: bool = False) -> None:
        self.plan, self.is_on_demand = plan, is_on_demand
        # Set once the container may be started, whether or not the process came up.
        self.listening = asyncio.Event()
        # None if the proxy itself failed.
        self.ending: asyncio.Future[Outcome | None] = asyncio.Future()
        self._vital = vital
        self._is_paused = False
        self._commands: set[asyncio.Future[bytes]] = set()
        self.process: asyncio.subprocess.Process | None = None
        self.is_abandoned = False

    def abandon(self) -> None:
        self.is_abandoned = True
        if self.process and self.process.stdin:
            self.process.stdin.close()

    async def pause(self) -> None:
        """A command that is frozen half-way would time out, and count as a failed probe."""
        self._is_paused = True
        if self._commands:
            await asyncio.wait(self._commands, timeout=_DRAIN)

    def resume(self) -> None:
        self._is_paused = False

    async def exec_sync(self, call: Call, command: tuple[str, ...]) -> bytes:
        if self._is_paused:
            is_vital = self._vital is None or any(_is_form_of(command, v) for v in self._vital)
            message = b"warmpod is capturing this container"
            return cri.ExecSyncResponse(
                stdout=message, exit_code=int(not is_vital)
            ).SerializeToString()
        running = asyncio.ensure_future(call.send())
        self._commands.add(running)
        running.add_done_callback(self._commands.discard)
        return await running


def _is_form_of(command: tuple[str, ...], written: tuple[str, ...]) -> bool:
    """The kubelet has filled in any $(VARIABLE), and made $$ into $."""
    return len(command) == len(written) and all(
        word == form or "$" in form for word, form in zip(command, written, strict=True)
    )


class Captures:
    def __init__(self, settings: Settings, catalog: Catalog, reporter: Reporter) -> None:
        self._catalog, self._reporter = catalog, reporter
        self._slots = asyncio.Semaphore(settings.capture.concurrency)
        self.by_container: dict[str, Capture] = {}

    def rival(self, plan: Plan) -> SnapshotError | None:
        for other in (capture.plan for capture in self.by_container.values()):
            if other.workload == plan.workload:
                detail = f"pod {other.container.pod.name} is already being captured"
                return SnapshotError(Reason.CAPTURE_IN_PROGRESS, detail)
            if other.container.pod.sandbox == plan.container.pod.sandbox:
                detail = f"this pod's container {other.container.name} is being captured first"
                return SnapshotError(Reason.CAPTURE_IN_PROGRESS, detail)
        return None

    def begin(self, folder: StateDir, capture: Capture, is_current: IsCurrent) -> None:
        self.by_container[capture.plan.container.id] = capture
        tasks.spawn("a capture", self._see_through(folder, capture, is_current))

    async def _see_through(self, folder: StateDir, capture: Capture, is_current: IsCurrent) -> None:
        container, outcome = capture.plan.container, None
        arguments = [folder.demand] if capture.is_on_demand else []
        try:
            capture.process = await tasks.shim("capture", folder, *arguments)
            if capture.is_abandoned:
                capture.abandon()
            outcome = await self._converse(capture, is_current)
            if not capture.is_on_demand:
                # `create` leaves a reason here if it could not start the container as a donor.
                outcome = folder.read_outcome() or outcome
            is_excused = capture.is_abandoned or capture.is_on_demand
            if outcome.reason and outcome.reason not in _BLAMELESS and not is_excused:
                why = f"{outcome.reason.value}: {outcome.detail}"
                await asyncio.to_thread(
                    self._catalog.record_failure, capture.plan, why, outcome.reason
                )
        finally:
            capture.listening.set()
            del self.by_container[container.id]
            capture.ending.set_result(outcome)
        self._reporter.report(container.pod, container.name, outcome)
        await asyncio.to_thread(self._catalog.store.sweep)
        await tasks.settle(folder)
        await capture.process.wait()

    async def _converse(self, capture: Capture, is_current: IsCurrent) -> Outcome:
        process = capture.process
        assert process and process.stdin and process.stdout
        async with AsyncExitStack() as paused:
            async for line in process.stdout:
                if line.startswith(b"{"):
                    return msgspec.json.decode(line, type=Outcome)
                step, answer = Step(line), None
                if step is Step.LISTENING:
                    capture.listening.set()
                elif step is Step.MAY_I_PAUSE:
                    await paused.enter_async_context(self._slots)
                    paused.callback(capture.resume)
                    await capture.pause()
                    answer = Step.PAUSE
                elif step is Step.RESUMED:
                    await paused.aclose()
                elif await is_current():
                    answer = Step.PUBLISH
                else:
                    process.stdin.close()
                    return _not_captured(
                        "a ConfigMap or Secret changed after the container started"
                    )
                if answer and not process.stdin.is_closing():
                    with suppress(ConnectionError):
                        process.stdin.write(answer.value)
        detail = f"the capture process ended with status {await process.wait()}"
        return Outcome(Event.NOT_CAPTURED, detail, Reason.INTERNAL_ERROR)


def _not_captured(detail: str) -> Outcome:
    return Outcome(Event.NOT_CAPTURED, detail, Reason.INTERRUPTED)
