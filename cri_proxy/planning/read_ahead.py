"""Reads a snapshot into the page cache while its pod's sandbox is made and its image is pulled.

The key is not known yet, so the snapshot is a guess. A wrong one costs only the reads.
"""

import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from warmpod.api.annotations import Annotations
from warmpod.api.errors import SnapshotError
from warmpod.cri_proxy.planning import choice, describe, node
from warmpod.cri_proxy.planning.pods import Pods
from warmpod.cri_proxy.planning.podspec import PodSpec
from warmpod.lifecycle.plan import Pod
from warmpod.linux import page_cache, parallel
from warmpod.linux.syscalls import closing
from warmpod.snapshot.ondisk import Layout
from warmpod.store import local
from warmpod.store.local import Store

_THREADS = 4
# Of the RAM that is left once the restored pod has its own.
_SHARE = 0.5


class ReadAhead:
    def __init__(self, snapshots: Store, pods: Pods) -> None:
        self._store, self._pods = snapshots, pods
        # A thread of its own, so that a slow disk holds up no other pod's plan.
        self._worker = ThreadPoolExecutor(1, "read-ahead")
        self._is_busy = False

    async def for_pod(self, pod: Pod, request: Annotations) -> None:
        """One pod at a time. Those that arrive together mostly want the same snapshot."""
        if self._is_busy or not request.may_restore:
            return
        self._is_busy = True
        try:
            spec = await asyncio.shield(self._pods.prefetch(pod))
            # Whatever is wrong is reported when the container starts.
            with suppress(SnapshotError):
                if isinstance(spec, PodSpec):
                    await asyncio.wrap_future(self._worker.submit(self._read, pod, request, spec))
        finally:
            self._is_busy = False

    def _read(self, pod: Pod, request: Annotations, spec: PodSpec) -> None:
        for name in spec.chosen(request):
            hint = describe.hint(pod, name, spec, request, node.host((), ""))
            if found := choice.likely(self._store.recent(pod.namespace, name), request, hint):
                assert found.manifest
                room = (page_cache.available_memory() - found.manifest.memory.loaded) * _SHARE
                # It may be removed meanwhile, or be of a format without packs.
                with suppress(FileNotFoundError):
                    _read_packs(found.layout, room)


def _read_packs(layout: Layout, room: float) -> None:
    """Their names are random, so the loader will find a mix of cached packs and others."""
    chosen, asking, is_over = [], threading.Lock(), threading.Event()
    for entry in sorted(os.scandir(layout.memory), key=lambda entry: entry.name):
        if (room := room - entry.stat().st_size) >= 0:
            chosen.append(entry.path)

    def read(path: str) -> None:
        with asking:
            if is_over.is_set() or local.is_loading(layout):
                is_over.set()
                return
        with (
            closing(os.open(path, os.O_RDONLY)) as fd,
            closing(os.open(os.devnull, os.O_WRONLY)) as sink,
        ):
            if page_cache.cached_share(fd) <= 0.5:
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_SEQUENTIAL)
                os.sendfile(sink, fd, 0, os.fstat(fd).st_size)

    parallel.each(read, chosen, _THREADS)
