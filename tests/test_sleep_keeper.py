"""The proxy recovers a sleeping container whose worker dies, whenever that happens."""

import asyncio
from types import SimpleNamespace

import msgspec
import pytest

from tests.test_supervisor import on_a_node
from warmpod.api.annotations import Depth
from warmpod.lifecycle import channel, sleep_calls
from warmpod.lifecycle.plan import Sleep
from warmpod.lifecycle.sleep_calls import SleepStatus
from warmpod.lifecycle.state import Phase, Undo


def sleep_workers(container):
    return [w for w in container.workers if w.command == "sleep" and not w.task.done()]


async def asleep(node, monkeypatch):
    """A container that is asleep. Its worker's socket gives a status every second."""
    container = node.create("cold")
    container.planned = msgspec.structs.replace(
        container.planned, sleep=Sleep(after=1, depth=Depth.RAM)
    )

    def connect(_):
        if not sleep_workers(container):
            raise ConnectionRefusedError
        return sleep_workers(container)[0]

    async def open_streams(sock):
        async def readline():
            await asyncio.wait([sock.task], timeout=1)
            return b"" if sock.task.done() else channel.encode(SleepStatus(False))

        return SimpleNamespace(readline=readline), SimpleNamespace(write=len, close=list)

    monkeypatch.setattr(sleep_calls, "connect", connect)
    monkeypatch.setattr(asyncio, "open_unix_connection", open_streams)
    await node.start(container)
    await asyncio.sleep(5)
    container.folder.update(lambda now: now.moved(Phase.FALLING_ASLEEP).moved(Phase.ASLEEP))
    container.folder.owe(Undo.WAKE)
    container.held.add(Undo.WAKE)
    return container


@pytest.mark.parametrize("lock_lag", [0, 0.001, 0.05, 3])
@pytest.mark.parametrize("restart", ["never", "before the death", "after the death"])
@on_a_node
async def test_dead_worker_is_replaced_only_after_the_wake_that_it_owed(
    node, monkeypatch, lock_lag, restart
):
    container = await asleep(node, monkeypatch)
    container.lock_lag, (first,) = lock_lag, sleep_workers(container)

    if restart == "before the death":
        node.restart_proxy()
        await asyncio.sleep(5)
        assert (sleep_workers(container), container.held) == ([first], {Undo.WAKE})
    first.kill()
    if restart == "after the death":
        node.restart_proxy()
    await asyncio.sleep(10)

    state = container.folder.read_state()
    assert (state.phase, state.undo, container.held) == (Phase.RUNNING, frozenset(), set())
    assert len(sleep_workers(container)) == 1
