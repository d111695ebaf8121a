"""Asks containerd and the API server about a container."""

import asyncio
from dataclasses import dataclass

from warmpod.api import annotations
from warmpod.api.settings import Settings
from warmpod.cri_proxy.clients.containerd import Containerd
from warmpod.cri_proxy.planning.create_record import CreateRecord
from warmpod.cri_proxy.planning.describe import ContainerInfo
from warmpod.cri_proxy.planning.pods import Pods
from warmpod.cri_proxy.serving import handlers
from warmpod.gpu import toolkit
from warmpod.lifecycle.state_dir import StateDir


@dataclass
class Inspector:
    settings: Settings
    containerd: Containerd
    pods: Pods

    async def info(self, folder: StateDir, record: CreateRecord) -> ContainerInfo | None:
        """None for a container that warmpod has nothing to do with."""
        container_id = folder.container_id
        sandbox, inspected = await asyncio.gather(
            self.containerd.sandbox(record.pod.sandbox), self.containerd.container(container_id)
        )
        # Why a pod was not routed to the wrapper has been reported when its sandbox was made.
        if not handlers.is_ours(sandbox.runtime_handler):
            return None
        if (request := annotations.parse(sandbox.annotations)) is None:
            return None
        is_chosen, pod = await self.pods.is_chosen(record, request)
        if not is_chosen:
            return None
        addresses = (sandbox.network.ip, *(extra.ip for extra in sandbox.network.additional_ips))
        image = inspected.status.image.image
        known = tuple(filter(None, addresses))
        runtime = ""
        if any(map(toolkit.is_nvidias, self.settings.runtimes)):
            status = await self.containerd.status()
            runtime = handlers.runtime_of(sandbox.runtime_handler, status, self.settings)
        return ContainerInfo(
            container_id, record, request, inspected.spec, known, image, pod, runtime
        )
