"""The worker that waits for the wrapper's `create`, and carries out a restore for it.

It outlives the proxy. If it exits before it has begun, the container starts cold.
"""

import os
import time
from contextlib import suppress

from warmpod.lifecycle import channel, messages
from warmpod.lifecycle.plan import RestorePlan
from warmpod.lifecycle.state import Phase
from warmpod.lifecycle.state_dir import StateDir
from warmpod.shim.oci.runc import Runc
from warmpod.shim.restoring.wrapper_link import WrapperLink
from warmpod.shim.starting import create, rollback


def main(folder: StateDir) -> int:
    plan, link = folder.read_plan(), WrapperLink(folder)
    assert isinstance(plan, RestorePlan)
    with suppress(ConnectionError):
        channel.to_parent(messages.Proceed).send(messages.Listening())
    os.dup2(os.open(folder.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), 2)

    def is_expected() -> bool:
        return time.monotonic() < plan.deadline and folder.read_state().phase is Phase.PLANNED

    if not (call := link.accept(is_expected)):
        return 0
    if create.by_plan(folder, Runc(folder, *call, run_restore=link.run), link):
        link.succeed()
        return 0
    if link.is_cancelled:
        rollback.main(folder)
    return 1
