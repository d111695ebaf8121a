"""The proxy's side of the resident worker."""

import asyncio
import subprocess

from warmpod.cri_proxy.supervision import resident


def test_fork_that_has_ended_before_the_proxy_heard_of_it_is_no_error():
    with subprocess.Popen(["true"]) as gone:
        gone.wait()

    async def use():
        fork = resident._Fork(gone.pid)
        fork.kill()
        await fork.wait()
        return fork.pid

    assert asyncio.run(asyncio.wait_for(use(), 20)) == gone.pid
