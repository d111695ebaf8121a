"""The kubelet's call of a postStart hook. A capture waits for it, and a restore may replace it."""

import asyncio

from warmpod.cri_proxy import cri_pb2 as cri
from warmpod.cri_proxy.forward import failing_open
from warmpod.cri_proxy.supervision.pause import Send
from warmpod.lifecycle.plan import Plan
from warmpod.lifecycle.state import PostStart
from warmpod.lifecycle.state_dir import StateDir


def is_call(request: cri.ExecSyncRequest, plan: Plan, folder: StateDir) -> bool:
    """The kubelet makes it once, with no timeout, and fills in no variable."""
    is_hook = not request.timeout and tuple(request.cmd) == plan.container.post_start
    with failing_open("reading a state record"):
        return is_hook and folder.read_state().post_start is not PostStart.DONE
    return False


async def answer(send: Send, folder: StateDir) -> bytes:
    is_restored = folder.read_state().post_start is PostStart.RESTORED
    reply = cri.ExecSyncResponse().SerializeToString() if is_restored else await send()
    with failing_open("noting a postStart hook"):
        # After a failure, the kubelet kills the container.
        if cri.ExecSyncResponse.FromString(reply).exit_code == 0:
            await asyncio.to_thread(folder.set, post_start=PostStart.DONE)
    return reply
