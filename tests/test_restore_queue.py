import asyncio

import pytest

from warmpod.api.errors import SnapshotError
from warmpod.cri_proxy.planning import restore_queue
from warmpod.cri_proxy.planning.restore_queue import RestoreQueue


async def settled():
    for _ in range(10):
        await asyncio.sleep(0)


def test_restores_take_turns_and_those_past_the_queue_are_refused():
    async def main():
        queue = RestoreQueue(concurrency=1, length=2)
        end = await queue.turn(600, 0)
        second, third = (asyncio.ensure_future(queue.turn(600, 600)) for _ in range(2))
        await settled()
        with pytest.raises(SnapshotError, match="2 restores are waiting"):
            await queue.turn(600, 600)

        end()
        end()
        await settled()

        assert (second.done(), third.done()) == (True, False)

    asyncio.run(main())


def test_wait_is_limited_and_a_restore_that_hangs_loses_its_turn(monkeypatch):
    monkeypatch.setattr(restore_queue, "_SLACK", 0)

    async def main():
        queue = RestoreQueue(concurrency=1, length=1)
        await queue.turn(0.01, 0)
        await queue.turn(600, 600)
        with pytest.raises(SnapshotError, match="still running"):
            await queue.turn(600, 0.01)

    asyncio.run(main())
