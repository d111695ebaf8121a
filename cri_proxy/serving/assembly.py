"""Put the proxy's parts together."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc

from warmpod.api.settings import Settings
from warmpod.cri_proxy import tasks
from warmpod.cri_proxy.clients import containerd
from warmpod.cri_proxy.clients.kube import Kube
from warmpod.cri_proxy.cluster import retention
from warmpod.cri_proxy.cluster.reports import Publisher
from warmpod.cri_proxy.cluster.requests import Requests
from warmpod.cri_proxy.forward import Forwarder, failing_open
from warmpod.cri_proxy.planning.catalog import Catalog
from warmpod.cri_proxy.planning.head_start import Kubelet
from warmpod.cri_proxy.planning.inspector import Inspector
from warmpod.cri_proxy.planning.planner import Planner
from warmpod.cri_proxy.planning.pods import Pods
from warmpod.cri_proxy.planning.read_ahead import ReadAhead
from warmpod.cri_proxy.planning.restore_queue import RestoreQueue
from warmpod.cri_proxy.serving import handlers, started_at, stats
from warmpod.cri_proxy.serving.admin import CaptureService
from warmpod.cri_proxy.serving.intercept import Interceptor
from warmpod.cri_proxy.sharing.claims import Claims
from warmpod.cri_proxy.sharing.lineages import Successors
from warmpod.cri_proxy.sharing.pulls import Pulls
from warmpod.cri_proxy.sharing.pushes import Pushes
from warmpod.cri_proxy.status.reporter import Reporter
from warmpod.cri_proxy.supervision.registry import Supervisors
from warmpod.cri_proxy.supervision.resident import Resident
from warmpod.cri_proxy.supervision.scores import Scores
from warmpod.cri_proxy.supervision.services import Services
from warmpod.cri_proxy.supervision.workers import Processes
from warmpod.cri_proxy.upkeep import early_pods, periodic_gc
from warmpod.cri_proxy.upkeep.gpu_helper import GpuHelper
from warmpod.cri_proxy.upkeep.wrappers import Wrappers
from warmpod.store.index import Index

# Made as they are needed. One that is stuck on a pod's volume or GPU must not be missed by others.
_MAX_THREADS = 256


class Proxy:
    """Made on the event loop."""

    def __init__(
        self, settings: Settings, secret: bytes, install_wrappers: Callable[[Settings], None]
    ) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_MAX_THREADS))
        channel, kube = containerd.connect(settings.containerd), Kube(settings)
        runtime, catalog = containerd.Containerd(channel), Catalog(settings, secret)
        reporter, pods = Reporter(settings, kube), Pods(kube)
        pushes = Pushes(settings, reporter)
        planner = Planner(
            settings=settings,
            secret=secret,
            inspector=Inspector(settings, runtime, pods),
            catalog=catalog,
            claims=Claims(pushes),
            pulls=Pulls(settings, catalog.store, pods),
            queue=RestoreQueue(settings.restore.concurrency, settings.restore.queue),
            gpu_helper=GpuHelper(settings),
            kubelet=Kubelet(kube),
        )
        self._resident = Resident()
        slots = asyncio.Semaphore(settings.capture.concurrency)
        services = Services(
            planner, runtime, Processes(self._resident), Scores(catalog), reporter, slots, kube
        )
        supervisors = Supervisors(settings, services)
        interceptor = Interceptor(
            settings, services, supervisors, ReadAhead(catalog.store, pods), Successors(settings)
        )
        self._settings, self._kube, self._pushes = settings, kube, pushes
        self._report_early_pods = partial(early_pods.report, settings, runtime, reporter)
        self._index, self._starts = Index(catalog.store), reporter.starts
        self._planner, self._supervisors = planner, supervisors
        self._wrappers = Wrappers(settings, install_wrappers, supervisors.by_id)
        rewrites = started_at.rewrites(supervisors.by_id, handlers.REWRITES)
        hooks = self._wrappers.before(interceptor.hooks())
        hooks |= stats.hooks(runtime, supervisors.locked_sandboxes)
        self.handlers: list[grpc.GenericRpcHandler] = [
            CaptureService(supervisors, runtime, catalog.store),
            Forwarder(channel, hooks, rewrites),
        ]
        with failing_open("taking over the node's containers"):
            supervisors.adopt_all()

    def begin(self) -> None:
        """The work that can wait until calls are being forwarded."""
        tasks.spawn("forgetting removed containers", self._supervisors.forget_removed())
        tasks.spawn("uploading snapshots", self._pushes.resume())
        tasks.spawn("garbage collection", periodic_gc.forever(self._settings))
        tasks.spawn("keeping the runtime wrappers", self._wrappers.forever())
        tasks.spawn("keeping the resident worker", self._resident.forever())
        self._planner.gpu_helper.ensure()
        tasks.spawn("renewing credentials", self._kube.keep_credentials_fresh())
        tasks.spawn("reporting earlier pods", self._report_early_pods())
        tasks.spawn("saving the workloads' figures", self._starts.keep_saved())
        settings, api = self._settings, self._kube.api
        tasks.spawn("retention", retention.forever(settings, api, self._index, self._starts))
        publisher = Publisher(self._settings, api, self._index, self._starts.changed)
        tasks.spawn("reporting to the API server", publisher.forever())
        Requests(settings, api, publisher).begin()
