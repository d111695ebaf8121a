"""The calls in which warmpod takes part. For any other pod they are passed on as they came."""

import asyncio
import os
import shutil
from dataclasses import dataclass

from warmpod.api import annotations
from warmpod.api.errors import SnapshotError
from warmpod.api.events import Event
from warmpod.api.probes import Protocol
from warmpod.cri_proxy import checkpoints, handlers, tasks
from warmpod.cri_proxy import cri_pb2 as cri
from warmpod.cri_proxy.captures import Captures
from warmpod.cri_proxy.containerd import Containerd
from warmpod.cri_proxy.forward import RUNTIME, Call, Hook, failing_open
from warmpod.cri_proxy.planning import create_record
from warmpod.cri_proxy.read_ahead import ReadAhead
from warmpod.cri_proxy.starts import Starts
from warmpod.lifecycle.plan import StateDir
from warmpod.linux import atomicfile

# The kubelet's default for runtimeRequestTimeout, for callers that set no deadline.
_USUAL_DEADLINE = 120
_DISK_WAIT = 5


@dataclass
class Interceptor:
    starts: Starts
    containerd: Containerd
    captures: Captures
    read_ahead: ReadAhead

    def hooks(self) -> dict[str, Hook]:
        return {
            f"{RUNTIME}RunPodSandbox": self._run_sandbox,
            f"{RUNTIME}RemovePodSandbox": self._remove_sandbox,
            f"{RUNTIME}CreateContainer": self._create,
            f"{RUNTIME}StartContainer": self._start,
            f"{RUNTIME}StopContainer": self._stop,
            f"{RUNTIME}RemoveContainer": self._remove,
            f"{RUNTIME}ExecSync": self._exec_sync,
            f"{RUNTIME}CheckpointContainer": self._checkpoint,
        }

    async def recover(self) -> None:
        """Clear up after the last proxy, whose captures ended when it did."""
        for folder in self._folders():
            if not await self.containerd.has_container(os.path.basename(folder.path)):
                self._forget(folder)
            else:
                tasks.spawn("settling a container", tasks.settle(folder))
                tasks.spawn("watching a replica", self.starts.probation.resume(folder))
        await asyncio.to_thread(self.starts.catalog.store.sweep)

    async def _run_sandbox(self, call: Call) -> bytes:
        request = call.request
        if _may_be_annotated(request):
            with failing_open("routing a pod"):
                request = await self._routed(request)
        return await call.send(request)

    async def _routed(self, data: bytes) -> bytes:
        request = cri.RunPodSandboxRequest.FromString(data)
        pod, starts = create_record.pod_of(request.config), self.starts
        try:
            if (wanted := annotations.parse(request.config.annotations)) is None:
                return data
            # A workload that waits on its control directory needs the shim even for a cold start.
            if not wanted.ready or wanted.ready.protocol is not Protocol.CONTROL_DIR:
                create_record.require_support(create_record.obstacle(request.config))
            starts.pods.prefetch(pod)
            if starts.settings.memory.read_ahead:
                tasks.spawn("reading ahead", self.read_ahead.for_pod(pod, wanted))
            if starts.fetches.can_serve(wanted):
                tasks.spawn("fetching ahead", starts.fetches.for_pod(pod, wanted))
            status, asked = await self.containerd.status(), request.runtime_handler
            # It looks at the wrapper, whose disk may hang.
            twin = asyncio.to_thread(handlers.twin, asked, status, starts.settings)
            request.runtime_handler = await asyncio.wait_for(twin, _DISK_WAIT)
        except SnapshotError as failure:
            starts.reporter.report(pod, "", failure.outcome(Event.MISS))
            return data
        return request.SerializeToString()

    async def _create(self, call: Call) -> bytes:
        """containerd only takes notes now. The runtime is not called until the start."""
        reply = await call.send()
        if _may_be_annotated(call.request):
            with failing_open("noting a container"):
                request = cri.CreateContainerRequest.FromString(call.request)
                if annotations.are_present(request.sandbox_config.annotations):
                    created = cri.CreateContainerResponse.FromString(reply).container_id
                    folder = StateDir.of(self.starts.settings, created)
                    os.makedirs(folder.path, mode=0o700)
                    atomicfile.write(folder.origin, create_record.of(request))
        return reply

    async def _start(self, call: Call) -> bytes:
        start = None
        with failing_open("planning a start"):
            if (folder := self._folder(call)) and not os.path.exists(folder.plan):
                start = await self.starts.prepare(folder, call.seconds_left or _USUAL_DEADLINE)
        if start is None:
            return await call.send()
        try:
            reply = await call.send()
        except BaseException:
            self.starts.abandon(start)
            # Without this, a snapshot that makes the start fail would do so on every retry.
            tasks.spawn("following up a failed start", self.starts.follow_up(start))
            raise
        with failing_open("following up a start"):
            await self.starts.follow_up(start)
        return reply

    async def _stop(self, call: Call) -> bytes:
        with failing_open("noting a stop"):
            if folder := self._folder(call):
                self._stopping(os.path.basename(folder.path))
        return await call.send()

    async def _remove(self, call: Call) -> bytes:
        reply = await self._stop(call)
        with failing_open("forgetting a container"):
            if folder := self._folder(call):
                self._forget(folder)
        return reply

    async def _remove_sandbox(self, call: Call) -> bytes:
        reply = await call.send()
        with failing_open("forgetting a pod"):
            sandbox = cri.RemovePodSandboxRequest.FromString(call.request).pod_sandbox_id
            for folder in self._folders():
                noted = atomicfile.read_if_sound(folder.origin, create_record.CreateRecord)
                if noted and noted.pod.sandbox == sandbox:
                    self._forget(folder)
        return reply

    async def _exec_sync(self, call: Call) -> bytes:
        capture, request = None, cri.ExecSyncRequest()
        if self.captures.by_container:
            with failing_open("reading an exec request"):
                request = cri.ExecSyncRequest.FromString(call.request)
                capture = self.captures.by_container.get(request.container_id)
        return await (capture.exec_sync(call, tuple(request.cmd)) if capture else call.send())

    async def _checkpoint(self, call: Call) -> bytes:
        problem = None
        with failing_open("writing a checkpoint"):
            if (folder := self._folder(call)) and os.path.exists(folder.launch):
                request = cri.CheckpointContainerRequest.FromString(call.request)
                if not (problem := await checkpoints.write(self.containerd, folder, request)):
                    return b""
        if problem:
            raise problem
        return await call.send()

    def _folder(self, call: Call) -> StateDir | None:
        """Of the container that the request begins by naming, if it is in an annotated pod."""
        named = cri.StartContainerRequest.FromString(call.request).container_id
        try:
            folder = StateDir.of(self.starts.settings, named)
        except ValueError:
            return None
        return folder if os.path.exists(folder.origin) else None

    def _folders(self) -> list[StateDir]:
        return StateDir.all(self.starts.settings)

    def _stopping(self, container_id: str) -> None:
        self.starts.probation.stopping(container_id)
        if capture := self.captures.by_container.get(container_id):
            capture.abandon()

    def _forget(self, folder: StateDir) -> None:
        self._stopping(os.path.basename(folder.path))
        self.starts.probation.forget(os.path.basename(folder.path))
        shutil.rmtree(folder.path, ignore_errors=True)


def _may_be_annotated(request: bytes) -> bool:
    return annotations.PREFIX.encode() in request.lower()
