"""The calls in which warmpod takes part. For any other pod they are passed on as they came."""

import asyncio
import functools
import os
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

import grpc
from msgspec.structs import replace

from warmpod.api import annotations
from warmpod.api.errors import SnapshotError, as_snapshot_error, printable
from warmpod.api.events import Event, Reason
from warmpod.api.probes import Protocol
from warmpod.api.settings import Settings
from warmpod.cri_proxy import cri_pb2 as cri
from warmpod.cri_proxy import tasks
from warmpod.cri_proxy.clients import containerd
from warmpod.cri_proxy.forward import RUNTIME, Call, CallError, Hook, failing_open
from warmpod.cri_proxy.planning import blockers, create_record, lineage
from warmpod.cri_proxy.planning.blockers import Blocker
from warmpod.cri_proxy.planning.create_record import CreateRecord
from warmpod.cri_proxy.planning.podspec import PodSpec
from warmpod.cri_proxy.planning.read_ahead import ReadAhead
from warmpod.cri_proxy.serving import checkpoints, handlers
from warmpod.cri_proxy.sharing.lineages import NotYet, Successors
from warmpod.cri_proxy.supervision.context import POLL
from warmpod.cri_proxy.supervision.pause import Send
from warmpod.cri_proxy.supervision.registry import Supervisors
from warmpod.cri_proxy.supervision.saves import LEAST_GRACE
from warmpod.cri_proxy.supervision.services import Services
from warmpod.cri_proxy.supervision.supervisor import Supervisor
from warmpod.lifecycle.plan import Pod

# The kubelet's default for runtimeRequestTimeout, for callers that set no deadline.
_USUAL_DEADLINE = 120
_DISK_WAIT = 5
# Of a call's time: how long a pod that may have a save waits for the API server.
_API_SHARE = 0.2
_MAX_ANNOTATIONS = 4
_STREAMS = tuple(RUNTIME + name for name in ("Exec", "Attach", "PortForward"))


@dataclass
class Interceptor:
    settings: Settings
    services: Services
    supervisors: Supervisors
    read_ahead: ReadAhead
    successors: Successors

    def hooks(self) -> dict[str, Hook]:
        return {
            f"{RUNTIME}RunPodSandbox": self._run_sandbox,
            f"{RUNTIME}RemovePodSandbox": self._remove_sandbox,
            f"{RUNTIME}CreateContainer": self._create,
            f"{RUNTIME}StartContainer": self._start,
            f"{RUNTIME}StopContainer": self._stop,
            f"{RUNTIME}RemoveContainer": self._remove,
            f"{RUNTIME}ExecSync": self._exec_sync,
            f"{RUNTIME}UpdateContainerResources": self._update,
            f"{RUNTIME}CheckpointContainer": self._waking(self._checkpoint),
            **dict.fromkeys(_STREAMS, self._waking(Call.send)),
        }

    def _waking(self, hook: Hook) -> Hook:
        """For a call that begins with the id of a container, or of its sandbox."""

        async def run(call: Call) -> bytes:
            async with AsyncExitStack() as stack:
                with failing_open("waking a container"):
                    for supervisor in self.supervisors.sleeping_in(_container_id(call)):
                        await stack.enter_async_context(supervisor.awake())
                return await hook(call)

        return run

    async def _run_sandbox(self, call: Call) -> bytes:
        request, outage = call.request, None
        if _may_be_annotated(request):
            with failing_open("routing a pod"):
                try:
                    request = await self._routed(request)
                except grpc.aio.AioRpcError as error:
                    if not containerd.is_down(error):
                        raise
                    outage = error
        if outage:
            # The kubelet tries again. Sent on, the pod could just get through, without our handler.
            raise outage
        return await call.send(request)

    async def _routed(self, data: bytes) -> bytes:
        request = cri.RunPodSandboxRequest.FromString(data)
        pod, planner = create_record.pod_of(request.config), self.services.planner
        wanted, problems = annotations.read(request.config.annotations)
        if wanted is None:
            return data
        found = [Blocker(what, reason=Reason.BAD_ANNOTATION) for what in problems.values()]
        obstacle = create_record.obstacle(request.config)
        # A workload that waits on its control directory needs a plan even for a cold start.
        if found or (
            obstacle and (not wanted.ready or wanted.ready.protocol is not Protocol.CONTROL_DIR)
        ):
            tasks.spawn("reporting blockers", self._refuse(pod, wanted, found, obstacle))
            return data
        try:
            planner.inspector.pods.prefetch(pod)
            if self.settings.memory.read_ahead:
                tasks.spawn("reading ahead", self.read_ahead.for_pod(pod, wanted))
            if planner.pulls.can_serve(wanted):
                tasks.spawn("fetching ahead", planner.pulls.for_pod(pod, wanted))
            request.runtime_handler = await self._handler_for(request.runtime_handler)
        except SnapshotError as failure:
            self.services.reporter.report(pod, "", failure.outcome(Event.MISS))
            return data
        return request.SerializeToString()

    async def _handler_for(self, asked: str) -> str:
        """Raises SnapshotError, or containerd's own error if it is down."""
        try:
            status = await self.services.containerd.status()
            # It looks at the wrapper, whose disk may hang.
            routing = asyncio.to_thread(handlers.routed, asked, status, self.settings)
            return await asyncio.wait_for(routing, _DISK_WAIT)
        except grpc.aio.AioRpcError as error:
            if containerd.is_down(error):
                raise
            detail = f"containerd did not give its status: {printable(error.details() or '')}"
        except asyncio.TimeoutError:
            detail = f"the disk of {self.settings.state_dir} did not answer within {_DISK_WAIT} s"
        except OSError as error:
            detail = f"the runtime wrapper cannot be read: {printable(str(error))}"
        raise SnapshotError(Reason.NODE_NOT_SET_UP, detail)

    async def _refuse(
        self, pod: Pod, wanted: annotations.Annotations, found: list[Blocker], obstacle: str
    ) -> None:
        """With all else that the pod's spec shows, so that one edit can mend everything."""
        spec = await asyncio.shield(self.services.planner.inspector.pods.prefetch(pod))
        more = blockers.of_pod(spec, wanted) if isinstance(spec, PodSpec) else []
        # A wrong annotation may have been meant to give the ready signal.
        more = [b for b in more if not found or b.reason is not Reason.NO_READY_SIGNAL]
        if obstacle and not blockers.refusal(more):
            more.append(blockers.using(obstacle))
        if refusal := blockers.refusal([*found[:_MAX_ANNOTATIONS], *more]):
            self.services.reporter.report(pod, "", refusal.outcome(Event.MISS))

    async def _create(self, call: Call) -> bytes:
        """containerd only takes notes now. The runtime is not called until the start."""
        record, wanted = None, None
        if _may_be_annotated(call.request):
            with failing_open("reading a container's request"):
                request = cri.CreateContainerRequest.FromString(call.request)
                if annotations.are_present(request.sandbox_config.annotations):
                    record = create_record.of(request)
                    wanted, problems = annotations.read(request.sandbox_config.annotations)
                    wanted = None if problems else wanted
        if record is None:
            return await call.send()
        seconds, reply = call.seconds_left or _USUAL_DEADLINE, b""

        async def make() -> str:
            nonlocal reply
            reply = reply or await call.send()
            return cri.CreateContainerResponse.FromString(reply).container_id

        if wanted and wanted.resume:
            record = await self._as_successor(record, wanted, seconds, make)
        created = await make()
        # Whatever is wrong is reported when the container starts.
        with failing_open("noting a container"), suppress(SnapshotError):
            self.supervisors.note_created(created, record)
            if wanted:
                await self.services.planner.before_start(record, wanted, seconds)
        return reply

    async def _as_successor(
        self,
        record: CreateRecord,
        wanted: annotations.Annotations,
        seconds: float,
        make: Callable[[], Awaitable[str]],
    ) -> CreateRecord:
        began = tasks.now()
        try:
            pods, kube = self.services.planner.inspector.pods, self.services.kube
            # A pod that ran outside its lineage would leave the last save to a later pod.
            if not await pods.await_spec(record, seconds * _API_SHARE):
                self.successors.wait_for(record, "the API server does not answer")
            is_chosen, pod = await pods.is_chosen(record, wanted)
            if not (is_chosen and pod):
                return record
            found = lineage.of(self.settings, record, wanted, pod)
            if lineage.is_of_unindexed_job(pod):
                try:
                    await kube.read("its Job", lambda: lineage.require_serial(kube.api.get, found))
                except SnapshotError as failure:
                    if failure.reason is Reason.POD_UNKNOWN:
                        self.successors.wait_for(record, failure.detail)
                    raise
            record = replace(record, lineage=found)
            for earlier in self.supervisors.earlier(record):
                await earlier.ended()
            return await self.successors.create(record, began + seconds - tasks.now(), make)
        except NotYet as cause:
            # The kubelet tries again, and counts no restart.
            raise CallError(grpc.StatusCode.UNAVAILABLE, f"warmpod is waiting: {cause}") from None
        except grpc.aio.AioRpcError:
            raise
        except Exception as error:  # noqa: BLE001 - it starts cold, and the cause is reported
            return replace(record, resume_failure=as_snapshot_error(error).outcome(Event.MISS))

    async def _start(self, call: Call) -> bytes:
        supervisor = None
        with failing_open("finding a container"):
            supervisor = await self.supervisors.for_start(_container_id(call))
        if supervisor is None:
            return await call.send()
        return await supervisor.start(call, call.seconds_left or _USUAL_DEADLINE)

    async def _stop(self, call: Call) -> bytes:
        data = call.request
        with failing_open("noting a stop"):
            if supervisor := self._supervisor(call):
                request, began = cri.StopContainerRequest.FromString(data), tasks.now()
                await supervisor.save_for_stop(max(0, request.timeout))
                spent = round(tasks.now() - began)
                if (change := await supervisor.before_stop() - spent) and request.timeout > 0:
                    request.timeout = max(
                        min(LEAST_GRACE, request.timeout), request.timeout + change
                    )
                    data = request.SerializeToString()
        return await call.send(data)

    async def _remove(self, call: Call) -> bytes:
        with failing_open("noting a stop"):
            if supervisor := self._supervisor(call):
                await supervisor.before_stop()
        reply = await call.send()
        with failing_open("forgetting a container"):
            self.supervisors.forget(_container_id(call))
        return reply

    async def _remove_sandbox(self, call: Call) -> bytes:
        reply = await call.send()
        with failing_open("forgetting a pod"):
            sandbox = cri.RemovePodSandboxRequest.FromString(call.request).pod_sandbox_id
            self.supervisors.forget_sandbox(sandbox)
        return reply

    async def _exec_sync(self, call: Call) -> bytes:
        send: Send = call.send
        with failing_open("reading an exec request"):
            request = cri.ExecSyncRequest.FromString(call.request)
            for supervisor in self.supervisors.for_exec(request.container_id):
                send = functools.partial(supervisor.exec_sync, send, request)
        return await send()

    async def _update(self, call: Call) -> bytes:
        """containerd writes every limit again, whichever has changed. That would end a loan."""
        async with AsyncExitStack() as stack:
            with failing_open("waiting for a loan to end"):
                supervisor = self._supervisor(call)
                if supervisor and supervisor.folder.read_state().loan:
                    await stack.enter_async_context(supervisor.awake())
                    # A capture or a restore repays it. The call's own deadline ends this wait.
                    while supervisor.folder.read_state().loan:  # noqa: ASYNC110
                        await asyncio.sleep(POLL)
            return await call.send()

    async def _checkpoint(self, call: Call) -> bytes:
        problem = None
        with failing_open("writing a checkpoint"):
            supervisor = self._supervisor(call)
            if (
                supervisor
                and (plan := supervisor.plan)
                and os.path.exists(supervisor.folder.launch)
            ):
                request = cri.CheckpointContainerRequest.FromString(call.request)
                containerd = self.services.containerd
                if not (problem := await checkpoints.write(containerd, supervisor, plan, request)):
                    return b""
        if problem:
            raise problem
        return await call.send()

    def _supervisor(self, call: Call) -> Supervisor | None:
        return self.supervisors.by_id.get(_container_id(call))


def _container_id(call: Call) -> str:
    """Every request that concerns one container begins with its id."""
    return cri.StartContainerRequest.FromString(call.request).container_id


def _may_be_annotated(request: bytes) -> bool:
    return annotations.PREFIX.encode() in request.lower()
