"""Put the proxy's parts together."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import grpc

from warmpod.api.settings import Settings
from warmpod.cri_proxy import containerd, handlers, periodic_gc, tasks
from warmpod.cri_proxy.admin import Demands
from warmpod.cri_proxy.captures import Captures
from warmpod.cri_proxy.donors import Donors
from warmpod.cri_proxy.forward import Forwarder
from warmpod.cri_proxy.gpu_helper import GpuHelper
from warmpod.cri_proxy.health import Probation
from warmpod.cri_proxy.intercept import Interceptor
from warmpod.cri_proxy.kube import Kube
from warmpod.cri_proxy.planning.catalog import Catalog
from warmpod.cri_proxy.planning.inspector import Inspector
from warmpod.cri_proxy.planning.pods import Pods
from warmpod.cri_proxy.pulls import Pulls
from warmpod.cri_proxy.pushes import Pushes
from warmpod.cri_proxy.read_ahead import ReadAhead
from warmpod.cri_proxy.restore_queue import RestoreQueue
from warmpod.cri_proxy.starts import Starts
from warmpod.cri_proxy.status.reporter import Reporter

# Made as they are needed. One that is stuck on a pod's volume or GPU must not be missed by others.
_MAX_THREADS = 256


class Proxy:
    """Made on the event loop."""

    def __init__(self, settings: Settings, secret: bytes) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_MAX_THREADS))
        channel, kube = containerd.connect(settings.containerd), Kube(settings)
        runtime, catalog = containerd.Containerd(channel), Catalog(settings, secret)
        reporter, pods = Reporter(settings, kube), Pods(kube)
        captures, sharing = Captures(settings, catalog, reporter), Pushes(settings, reporter)
        starts = Starts(
            settings=settings,
            secret=secret,
            inspector=Inspector(settings, runtime, pods),
            pods=pods,
            catalog=catalog,
            fetches=Pulls(settings, catalog.store, pods),
            queue=RestoreQueue(settings.restore.concurrency, settings.restore.queue),
            donors=Donors(settings, secret, catalog, captures, sharing),
            probation=Probation(runtime, catalog, reporter),
            reporter=reporter,
            resident=GpuHelper(settings),
        )
        self._settings, self._kube, self._sharing = settings, kube, sharing
        self._interceptor = Interceptor(starts, runtime, captures, ReadAhead(catalog.store, pods))
        self.handlers: list[grpc.GenericRpcHandler] = [
            Demands(starts.inspector, starts.donors),
            Forwarder(channel, self._interceptor.hooks(), handlers.REWRITES),
        ]

    def begin(self) -> None:
        """The work that can wait until calls are being forwarded."""
        tasks.spawn("recovery", self._interceptor.recover())
        tasks.spawn("sending snapshots", self._sharing.resume())
        tasks.spawn("housekeeping", periodic_gc.forever(self._settings))
        self._interceptor.starts.resident.ensure()
        self._kube.warm_up()
