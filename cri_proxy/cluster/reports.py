"""Keeps this node's SnapshotReports up to date. It writes only what has changed."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from http import HTTPStatus
from urllib.parse import quote

import msgspec

from warmpod.api.errors import printable
from warmpod.api.settings import Settings
from warmpod.cri_proxy import tasks
from warmpod.cri_proxy.forward import failing_open
from warmpod.cri_proxy.status.counters import COUNTERS
from warmpod.kube import objects
from warmpod.kube.api import APPLY, Api, ApiError, path_of
from warmpod.kube.objects import REPORTS, Listed, SnapshotReport, WorkloadStarts
from warmpod.store import gc
from warmpod.store.index import Entry, Index
from warmpod.store.usage import Usage

log = logging.getLogger(__name__)

ReportBody = tuple[tuple[Listed, ...], tuple[WorkloadStarts, ...]]

# Seconds: between looks at the store, for a burst of changes to end, and between rereadings.
_LOOK, _SETTLING, _REREAD = 3, 0.5, 600
_LONGEST_PAUSE = 60
# etcd takes 1.5 MiB.
_MAX_BYTES = 1 << 20


def contents(
    entries: list[Entry], usage: Usage, in_use: Collection[str] = ()
) -> dict[str, ReportBody]:
    """By namespace, newest first. What does not fit in one object is left out."""
    snapshots, workloads = defaultdict(list), defaultdict(list)
    for entry in sorted(entries, key=lambda entry: (-entry.listed.created, entry.listed.id)):
        restores = usage.restores.get(entry.listed.id, 0)
        is_in_use = entry.snapshot.layout.path in in_use
        counted = msgspec.structs.replace(entry.listed, restores=restores, is_in_use=is_in_use)
        snapshots[entry.snapshot.namespace].append(counted)
    for namespace, starts in reversed(usage.workloads):
        workloads[namespace].append(starts)
    return {n: _cut((tuple(snapshots[n]), tuple(workloads[n]))) for n in {*snapshots, *workloads}}


def _cut(content: ReportBody) -> ReportBody:
    if len(msgspec.json.encode(content)) <= _MAX_BYTES:
        return content
    most = max(map(len, content)) * 9 // 10
    return _cut((content[0][:most], content[1][:most]))


class Publisher:
    def __init__(self, settings: Settings, api: Api, index: Index, changed: asyncio.Event) -> None:
        self._settings = settings
        self._api, self._index, self._changed = api, index, changed
        self._published: dict[str, ReportBody] = {}
        self._owner: dict[str, str] = {}
        self._due = 0.0
        self._lock = asyncio.Lock()

    async def forever(self) -> None:
        pauses, problem = tasks.backoff(1, _LONGEST_PAUSE), ""
        while True:
            began = time.monotonic()
            with failing_open("reporting to the API server"):
                try:
                    await self.publish()
                    pauses, problem = tasks.backoff(1, _LONGEST_PAUSE), ""
                except ApiError as error:
                    if not problem and self._api.kubeconfig:
                        problem = printable(str(error))
                        log.info("`kubectl warmpod` does not see this node: %s", problem)
                    await asyncio.sleep(next(pauses))
                    continue
            # A large store is looked at more rarely.
            await tasks.within(max(_LOOK, 20 * (time.monotonic() - began)), self._changed)
            await asyncio.sleep(_SETTLING)
            self._changed.clear()

    async def publish(self) -> None:
        """Raises ApiError."""
        async with self._lock:
            usage = COUNTERS.usage
            copy = Usage(workloads=list(usage.workloads), restores=dict(usage.restores))
            await asyncio.to_thread(self._publish, copy)

    def _publish(self, usage: Usage) -> None:
        if time.monotonic() >= self._due:
            self._reread()
        wanted = contents(self._index.read(), usage, gc.in_use(self._settings))
        refusals = []
        for namespace in self._published.keys() | wanted.keys():
            try:
                if wanted.get(namespace) != self._published.get(namespace):
                    self._write(namespace, wanted.get(namespace))
            except ApiError as error:
                # One namespace's quota or policy must not hold up the others.
                if error.code != HTTPStatus.FORBIDDEN:
                    raise
                refusals.append(error)
        if refusals:
            raise refusals[0]

    def _reread(self) -> None:
        node = self._api.node_name()
        query = f"?resourceVersion=0&fieldSelector=metadata.name={quote(node)}"
        items, self._published = self._api.get(objects.path(REPORTS) + query)["items"], {}
        for item in items:
            with suppress(ValueError):
                report = msgspec.convert(item, SnapshotReport)
                self._published[report.metadata.namespace] = report.snapshots, report.workloads
        uid = self._api.get(path_of("nodes", name=node))["metadata"]["uid"]
        # So that the reports go when the node does.
        self._owner = {"apiVersion": "v1", "kind": "Node", "name": node, "uid": uid}
        self._due = time.monotonic() + _REREAD

    def _write(self, namespace: str, content: ReportBody | None) -> None:
        path = objects.path(REPORTS, namespace, node := self._api.node_name())
        try:
            if content is None:
                self._api.call("DELETE", path)
            else:
                report = {"apiVersion": objects.API_VERSION, "kind": "SnapshotReport"}
                metadata = {"name": node, "ownerReferences": [self._owner]}
                parts = {"metadata": metadata, "snapshots": content[0], "workloads": content[1]}
                query = "?fieldManager=warmpod&force=true"
                self._api.call("PATCH", path + query, report | parts, APPLY)
        except ApiError as error:
            # A namespace that is gone, or going, needs no report.
            if error.code != HTTPStatus.NOT_FOUND and "is being terminated" not in str(error):
                raise
        if content is None:
            del self._published[namespace]
        else:
            self._published[namespace] = content
