"""The transfer client with a real worker process, and a folder as the shared store."""

import asyncio
import os
import select
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster_of_two import capture, content, nodes, ref_of
from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.lifecycle import child
from warmpod.store.local import Store
from warmpod.transfer.client import Operation, TransferClient, TransferRequest

GC = TransferRequest(Operation.TIDY)
# Only a test that fails waits this long.
PATIENCE = 60


@pytest.fixture
def pair(tmp_path):
    (tmp_path / "share").mkdir()
    both = nodes(tmp_path, str(tmp_path / "share"))
    return [settings.changed(store_timeout=PATIENCE) for settings in both]


@pytest.fixture
def workers(monkeypatch):
    """Every worker that the test has started."""
    started, spawn = [], child.spawn

    async def recording(*arguments):
        started.append(await spawn(*arguments))
        return started[-1]

    monkeypatch.setattr(child, "spawn", recording)
    return started


@pytest.fixture
def run(workers):
    async def reaping(scenario):
        try:
            return await asyncio.wait_for(scenario, PATIENCE)
        finally:
            for worker in workers:
                worker.kill()
                await worker.wait()

    return lambda scenario: asyncio.run(reaping(scenario))


def upload_of(found):
    return TransferRequest(Operation.SEND, None, "", "prod", "server", found.layout.path)


async def failure_of(call):
    with pytest.raises(SnapshotError) as caught:
        await call
    return caught.value


def test_snapshot_is_uploaded_found_and_fetched_by_workers(pair, workers, run):
    original, seen = capture(pair[0]), []

    async def scenario():
        await TransferClient(pair[0]).run(upload_of(original))
        second = TransferClient(pair[1])
        found = await second.ask(TransferRequest(Operation.FIND, ref_of(original)))
        await second.run(TransferRequest(Operation.FETCH), lambda *counts: seen.append(counts))
        return found.offer

    offer = run(scenario())

    assert (offer.id, offer.manifest.files, len(workers)) == (original.id, {}, 2)
    assert (seen[0], seen[-1]) == ((0, offer.size), (offer.size, offer.size))
    assert content(Store(pair[1].store_dir).get(original.id)) == content(original)


def test_refused_request_leaves_the_worker_usable(pair, run):
    claim = TransferRequest(Operation.CLAIM, ref_of(capture(pair[0], size=1)))

    async def scenario():
        first, second = map(TransferClient, pair)
        await first.ask(claim)
        failure = await failure_of(second.ask(claim))
        await first.ask(TransferRequest(Operation.RELEASE))
        await second.ask(claim)
        return failure

    assert run(scenario()).reason is Reason.CAPTURE_IN_PROGRESS


def test_killed_worker_is_reported_as_an_interruption(pair, workers, run):
    async def scenario():
        await (transfer := TransferClient(pair[0])).run(GC)
        os.kill(workers[0].pid, signal.SIGKILL)
        return await failure_of(transfer.run(GC))

    failure = run(scenario())

    assert (failure.reason, "status -9" in failure.detail) == (Reason.INTERRUPTED, True)


def test_worker_ends_when_its_channel_closes():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        worker = subprocess.Popen([sys.executable, "-m", "warmpod.transfer.worker"], stdin=theirs)

    assert worker.wait(PATIENCE) == 0
