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

from tests.cluster_of_two import MIB, capture, content, nodes, ref_of, unwatched
from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.lifecycle import child
from warmpod.store.local import Store
from warmpod.transfer import client, resumable
from warmpod.transfer.client import Heartbeat, Moved, Operation, TransferClient, TransferRequest
from warmpod.transfer.shared import SharedStore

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
        await second.run(TransferRequest(Operation.FETCH), seen.append)
        return found.offer

    offer = run(scenario())

    assert (offer.id, offer.manifest.files, len(workers)) == (original.id, {}, 2)
    moves = [message for message in seen if isinstance(message, Moved)]
    assert (moves[0], moves[-1]) == (Moved(0, offer.size), Moved(offer.size, offer.size))
    (usable,) = (message for message in seen if message not in moves)
    assert usable.path == Store(pair[1].store_dir).get(original.id).layout.path
    assert content(Store(pair[1].store_dir).get(original.id)) == content(original)


def test_refused_claim_names_the_holder_and_leaves_the_worker_usable(pair, run):
    claim = TransferRequest(Operation.CLAIM, ref_of(capture(pair[0], size=1)))

    async def scenario():
        first, second = map(TransferClient, pair)
        await first.ask(claim)
        refused = await second.ask(claim)
        await first.ask(TransferRequest(Operation.RELEASE))
        return refused, await second.ask(claim)

    refused, granted = run(scenario())

    assert (refused.holder, granted.holder) == (os.uname().nodename, None)
    assert refused.since > 0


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


@pytest.mark.parametrize("operation", [Operation.FETCH, Operation.SEND, Operation.TIDY])
def test_stopped_worker_is_killed(pair, workers, run, monkeypatch, operation):
    async def scenario():
        await (transfer := TransferClient(pair[0])).run(GC)
        os.kill(workers[0].pid, signal.SIGSTOP)
        monkeypatch.setattr(client, "_SILENCE", 0.01)
        return await failure_of(transfer.run(TransferRequest(operation))), await workers[0].wait()

    failure, status = run(scenario())

    assert (failure.reason, status) == (Reason.INTERRUPTED, -signal.SIGKILL)
    assert f"{operation.value} was stopped: its worker sent nothing" in failure.detail


def test_live_worker_that_is_stuck_is_killed(pair, workers, run, monkeypatch):
    SharedStore(pair[0]).publish(original := capture(pair[0], size=1), unwatched)
    log = f"{Store(pair[1].store_dir).own_folder('incoming')}/{original.id}.log"

    async def scenario():
        transfer = TransferClient(pair[1])
        await transfer.ask(TransferRequest(Operation.FIND, ref_of(original)))
        monkeypatch.setattr(client, "_STALL", 0)
        failure = await failure_of(transfer.run(TransferRequest(Operation.FETCH)))
        return failure, await workers[0].wait()

    with resumable.log_at(log):
        failure, status = run(scenario())

    assert (failure.reason, status) == (Reason.STORE_UNAVAILABLE, -signal.SIGKILL)
    assert "fetch was stopped: it made no progress" in failure.detail


def test_progress_postpones_the_deadline_but_repeated_bytes_do_not():
    deadline = client.Deadline(now=0)

    assert deadline.problem(Moved(10 * MIB, 1000 * MIB), now=500) == ""
    assert deadline.problem(Moved(0, 1000 * MIB), now=900) == ""
    assert deadline.problem(Moved(10 * MIB, 1000 * MIB), now=1100) == ""
    assert "no progress" in deadline.problem(Heartbeat(), now=1200)


def test_transfer_that_trickles_has_an_overall_limit():
    deadline = client.Deadline(now=0)

    problems = [deadline.problem(Moved(now, 1000 * MIB), now) for now in (500, 1000, 1500, 2000)]

    assert problems == ["", "", "", "it did not finish within 27 min"]


def test_upload_states_its_size_before_the_slow_check_of_its_files(pair, run):
    original, seen = capture(pair[0], size=10), []
    Path(original.layout.pack(1)).write_bytes(b"")

    upload = TransferClient(pair[0]).run(upload_of(original), seen.append)

    assert run(failure_of(upload)).reason is Reason.SNAPSHOT_DAMAGED
    assert seen == [Moved(0, original.manifest.size)]


PARENT = """
import asyncio, sys
from warmpod.api.settings import Settings
from warmpod.transfer.client import Operation, TransferClient, TransferRequest

async def main():
    transfer = TransferClient(Settings(state_dir=sys.argv[1], run_dir=sys.argv[1]))
    await transfer.run(TransferRequest(Operation.RELEASE))
    print(transfer._worker.pid, flush=True)
    await asyncio.Future()

asyncio.run(main())
"""


def test_stopped_worker_ends_with_its_parent(tmp_path):
    command = [sys.executable, "-c", PARENT, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as parent:
        try:
            os.kill(pid := int(parent.stdout.readline()), signal.SIGSTOP)
        finally:
            parent.kill()
        # The worker keeps the parent's standard error open, which is this pipe too.
        has_ended = select.select([parent.stdout], [], [], PATIENCE)[0]
        if not has_ended:
            os.kill(pid, signal.SIGKILL)

        assert has_ended and parent.stdout.read() == b""
