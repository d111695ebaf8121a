"""Work in a container's memory cgroup. Shared memory is charged to whoever first writes to it."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress

import msgspec

from warmpod.api.errors import SnapshotError, as_snapshot_error
from warmpod.api.events import Event, Outcome, Reason
from warmpod.linux import cgroups, syscalls


class CgroupChild:
    """Runs `work` in a fork, because a new Python is too slow. The caller may have no threads.

    What `before` allocates is still charged to the node.
    """

    def __init__(self, init: int, before: Callable[[], None], work: Callable[[], None]) -> None:
        self._report, theirs = os.pipe()
        self._pid = os.fork()
        if self._pid:
            os.close(theirs)
            return
        status = 1
        try:
            syscalls.signal_when_parent_dies(signal.SIGKILL)
            before()
            cgroups.share_memory_of(init)
            work()
            status = 0
        except Exception as error:  # noqa: BLE001 - raised again by wait()
            os.write(theirs, msgspec.json.encode(as_snapshot_error(error).outcome(Event.FALLBACK)))
        finally:
            os._exit(status)

    def __enter__(self) -> "CgroupChild":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._report)
        if self._pid:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, os.WNOHANG)

    def wait(self) -> None:
        if not self._pid:
            return
        _, status = os.waitpid(self._pid, 0)
        self._pid = 0
        if report := os.read(self._report, 1 << 16):
            outcome = msgspec.json.decode(report, type=Outcome)
            raise SnapshotError(outcome.reason or Reason.LOAD_FAILED, outcome.detail)
        if status:
            code = os.waitstatus_to_exitcode(status)
            raise SnapshotError(
                Reason.LOAD_FAILED, f"the loader of shared memory ended with {code}"
            )
