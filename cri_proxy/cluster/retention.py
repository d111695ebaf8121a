"""Removes the snapshots of deleted namespaces and changed Secrets, here and in the shared store."""

import asyncio
import itertools
import logging
from contextlib import suppress

from warmpod.api.errors import SnapshotError, printable
from warmpod.api.settings import Settings
from warmpod.cri_proxy.forward import failing_open
from warmpod.cri_proxy.status.counters import COUNTERS
from warmpod.cri_proxy.status.starts import Starts
from warmpod.kube.api import Api, ApiError
from warmpod.store import retention
from warmpod.store.index import Index
from warmpod.store.local import Store
from warmpod.transfer.client import Operation, TransferClient, TransferRequest

log = logging.getLogger(__name__)

# In rounds: how often the shared store is looked at, and Secrets are read.
_SHARED_EVERY, _SECRETS_EVERY = 2, 10


async def forever(settings: Settings, api: Api, index: Index, starts: Starts) -> None:
    for number in itertools.count(1):
        await asyncio.sleep(settings.store.retention_check)
        if api.kubeconfig is None:
            continue
        has_removed = False
        with failing_open("removing unwanted snapshots"), suppress(ApiError):
            has_removed = await _on_node(settings, api, index, number % _SECRETS_EVERY == 0)
            starts.touch()
        if settings.store.shared and (has_removed or number % _SHARED_EVERY == 0):
            with failing_open("removing unwanted snapshots"):
                await _in_shared_store(settings, has_removed)


async def _on_node(settings: Settings, api: Api, index: Index, reads_secrets: bool) -> bool:
    usage = COUNTERS.usage
    counted, used = set(usage.restores), {namespace for namespace, _ in usage.workloads}
    held = [(entry.snapshot, entry.holding) for entry in await asyncio.to_thread(index.read)]
    for name in counted - {snapshot.id for snapshot, _ in held}:
        del usage.restores[name]
    if not used and not await asyncio.to_thread(Store(settings.store_dir).namespaces):
        return False
    judge = await asyncio.to_thread(retention.Judge, api, reads_secrets)
    removed = await asyncio.to_thread(retention.enforce, settings, judge, held, False)
    for snapshot, why in removed:
        namespace = printable(snapshot.namespace)
        log.info("removed snapshot %s of namespace %s (%s)", snapshot.id, namespace, why.value)
    gone = await asyncio.to_thread(lambda: {name for name in used if judge.namespace(name) is None})
    usage.workloads = [entry for entry in usage.workloads if entry[0] not in gone]
    return bool(removed)


async def _in_shared_store(settings: Settings, is_urgent: bool) -> None:
    try:
        with TransferClient(settings) as client:
            reply = await client.run(TransferRequest(Operation.RETAIN, is_urgent=is_urgent))
    except SnapshotError as failure:
        log.warning("the shared store was not checked for deleted namespaces: %s", failure.detail)
        return
    for line in reply.lines:
        log.info("%s", line)
