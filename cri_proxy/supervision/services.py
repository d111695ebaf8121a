"""What all the supervisors on a node share."""

import asyncio
from dataclasses import dataclass

from warmpod.cri_proxy.clients.containerd import Containerd
from warmpod.cri_proxy.clients.kube import Kube
from warmpod.cri_proxy.planning.planner import Planner
from warmpod.cri_proxy.status.reporter import Reporter
from warmpod.cri_proxy.supervision.scores import Scores
from warmpod.cri_proxy.supervision.workers import Processes, Worker
from warmpod.lifecycle.state_dir import StateDir

_LISTEN_WAIT = 20


@dataclass
class Services:
    planner: Planner
    containerd: Containerd
    processes: Processes
    scores: Scores
    reporter: Reporter
    # Few containers are paused at once.
    pause_slots: asyncio.Semaphore
    kube: Kube

    async def worker(self, command: str, folder: StateDir, job: object = None) -> Worker:
        worker = Worker(command, await self.processes.spawn(command, folder))
        if job is not None:
            worker.send(job)
        return worker

    async def detached_worker(self, command: str, folder: StateDir) -> None:
        """Start one that outlives the proxy, and wait until it listens."""
        worker = await self.worker(command, folder)
        try:
            await asyncio.wait_for(worker.next(), _LISTEN_WAIT)
        except BaseException:
            worker.kill()
            raise
        worker.leave()
