"""What the proxy, the commands and other containers' workers ask of a container's sleep worker.

Each call has its own connection to the worker's socket, and is answered with a Status.
"""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum

import msgspec

from warmpod.api.errors import WarmpodError, quoted
from warmpod.api.settings import Settings
from warmpod.lifecycle.channel import Channel
from warmpod.lifecycle.plan import Plan
from warmpod.lifecycle.state import Phase
from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux import locks, syscalls


class SleepCall(Enum):
    STATUS = "status"
    # Answered every second, and after each change.
    WATCH = "watch"
    # Answered once it is awake. It stays awake until the connection closes.
    WAKE = "wake"
    # The container is being stopped. It sleeps no more, and the worker exits once it is awake.
    LEAVE = "leave"
    # As WAKE and LEAVE, with little patience for a full GPU, on which nobody will make room.
    UNINSTALL = "uninstall"
    # If it is awake, it stays so until the connection closes. This does not count as use.
    PROBE = "probe"
    # Give up the GPU if it is idle.
    YIELD = "yield"
    # Give it up even if it is busy.
    DRAIN = "drain"
    # Sleep once its work has ended. Answered when it is asleep.
    SLEEP = "sleep"


class SleepStatus(msgspec.Struct, frozen=True):
    is_awake: bool
    # How many GPUs it has left.
    freed_gpus: int = 0
    # On the monotonic clock.
    last_used: float = 0
    # Why the call could not be carried out.
    problem: str = ""
    # The worker is about to exit, and no other is wanted.
    is_leaving: bool = False
    # The container's first process.
    init: int = 0
    awake_since: float = 0
    is_idle: bool = False
    may_sleep: bool = False
    # Its latest use, or why it may not sleep at all.
    kept_awake_by: str = ""


def connect(folder: StateDir) -> socket.socket:
    """Raises OSError if the container has no sleep worker."""
    with socket.socket(socket.AF_UNIX) as line, syscalls.short_path(folder.sleep_socket) as path:
        line.setblocking(False)
        line.connect(path)
        return line.dup()


@contextmanager
def asking(folder: StateDir, call: SleepCall, seconds: float | None) -> Iterator[SleepStatus]:
    with connect(folder) as line:
        line.settimeout(seconds)
        channel: Channel[SleepStatus] = Channel(line, SleepStatus)
        try:
            channel.send(call)
            yield channel.receive()
        finally:
            channel.close()


def ask(folder: StateDir, call: SleepCall, seconds: float | None) -> SleepStatus | None:
    """None if there is no worker, or it does not answer in time."""
    with suppress(OSError), asking(folder, call, seconds) as status:
        return status
    return None


def has_worker(folder: StateDir) -> bool:
    with suppress(FileNotFoundError), syscalls.closing(os.open(folder.sleep_lock, 0)) as lock:
        return not locks.take(lock, shared=True)
    return False


def may_any_sleep_beside(plan: Plan) -> bool:
    """Whether a container that shares one of the plan's GPUs has a sleep worker."""
    gpus = set(plan.container.gpus)
    for folder in filter(has_worker, StateDir.all(plan.settings)) if gpus else ():
        # A container may be removed at any time, and a newer release's records cannot be read.
        with suppress(OSError, ValueError):
            if gpus & set(folder.read_plan().container.gpus):
                return True
    return False


def for_pod(settings: Settings, pod: str, call: SleepCall) -> dict[str, Phase]:
    """Returns the phase of each container that may sleep. `pod` is NAMESPACE/NAME."""
    phases = {}
    for folder in filter(has_worker, StateDir.all(settings)):
        if str((container := folder.read_plan().container).pod) != pod:
            continue
        status = ask(folder, call, None)
        if status is None or status.problem or folder.read_state().is_killed:
            raise WarmpodError(
                f"Container {container.name} of pod {quoted(pod)} did not {call.value}:"
                f" {(status and status.problem) or 'it has exited, or its sleep worker has'}",
                "See the pod's events.",
            )
        phases[container.name] = folder.read_state().phase
    if not phases:
        raise WarmpodError(
            f"No running container of pod {quoted(pod)} on this node may sleep",
            "Run this on the pod's node. The pod needs warmpod.io/sleep-after from its start.",
        )
    return phases
