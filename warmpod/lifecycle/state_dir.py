"""One root-only directory for each container. Workers take instructions from nowhere else."""

import os
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

import msgspec

from warmpod.api.settings import Settings
from warmpod.lifecycle import plan, state
from warmpod.lifecycle.plan import Plan
from warmpod.lifecycle.state import ContainerState, Phase, Undo
from warmpod.linux import atomicfile, locks

# The shell wrapper tests for these files.
PLAN = "plan.json"
RESTORED = "restored"
JOURNAL = "dirty.msgpack"
LOG = "wrapper.log"
ORDERS, REPLIES, CALL, HOLD, DETACHED = "orders", "replies", "call", "hold", "detached"
_LOCK_WAIT = 2
_CONTAINER_ID = re.compile(r"[0-9a-f]{64}")

replace = msgspec.structs.replace


def locked(path: str) -> AbstractContextManager[int]:
    return locks.held(path, create=True)


class StateDir:
    def __init__(self, path: str) -> None:
        self.path = path
        self.container_id = os.path.basename(path)
        self.create_record = self.at("origin.json")
        self.plan = self.at(PLAN)
        self.state = self.at("state.json")
        # Follows the state record. It tells the wrapper that `start` has nothing left to do.
        self.restored = self.at(RESTORED)
        # Named pipes between the wrapper and a restore's worker, and a command line for either.
        self.orders, self.replies, self.hold = map(self.at, (ORDERS, REPLIES, HOLD))
        self.call = self.at(CALL)
        # The wrapper makes it when its `create` returns before the restore has ended.
        self.detached = self.at(DETACHED)
        # Exists while a restore has changed files that a cold start must not see.
        self.journal = self.at(JOURNAL)
        self.volume_backups = self.at("backup")
        self.original_spec = self.at("config.json")
        # A bundle that holds the spec as NVIDIA's runtime edits it, if that is the runtime.
        self.injected = self.at("injected")
        self.injected_spec = self.at("injected/config.json")
        # How containerd called the runtime, for the calls that workers make later.
        self.launch = self.at("launch.json")
        self.runc_log = self.at("runc.log")
        # With a pid appended, it exists while that process runs the runtime for a worker.
        self.runc_group = self.at("runc-group.")
        self.criu_config = self.at("criu.conf")
        self.criu_work = self.at("criu")
        self.guest = self.at("guest")
        self.capture_socket = self.at("capture.sock")
        # The sleep worker listens on the first, and holds the second for as long as it lives.
        self.sleep_socket, self.sleep_lock = self.at("sleep.sock"), self.at("sleep.lock")
        # Held by whichever process is acting on the running container.
        self.lock = self.at("lock")
        self.log = self.at(LOG)

    @classmethod
    def of(cls, settings: Settings, container_id: str) -> "StateDir":
        if not _CONTAINER_ID.fullmatch(container_id):
            raise ValueError(f"not a container id: {container_id!r}")
        return cls(os.path.join(settings.containers_dir, container_id))

    @classmethod
    def all(cls, settings: Settings) -> list["StateDir"]:
        try:
            names = os.listdir(settings.containers_dir)
        except FileNotFoundError:
            return []
        return [cls(os.path.join(settings.containers_dir, name)) for name in names]

    def at(self, name: str) -> str:
        return os.path.join(self.path, name)

    def runc_groups(self) -> dict[str, int]:
        """Each note, and the process group that it names."""
        notes = (self.at(name) for name in os.listdir(self.path))
        leaders = {note: note.removeprefix(self.runc_group) for note in notes}
        return {note: int(leader) for note, leader in leaders.items() if leader.isdigit()}

    def read_plan(self) -> Plan:
        found: Plan = self._read(self.plan, Plan, plan.FORMAT)
        return found

    def read_state(self) -> ContainerState:
        try:
            found: ContainerState = self._read(self.state, ContainerState, state.FORMAT)
        except FileNotFoundError:
            return ContainerState()
        return found

    def snapshot_in_use(self) -> str:
        """The path of the snapshot that the container starts from, came from or gave, if any."""
        now = self.read_state()
        if not now.snapshot or now.phase is Phase.STOPPED:
            return ""
        if now.restored_at or now.phase in (Phase.CREATED, Phase.PLANNED, Phase.RESTORING):
            return now.snapshot
        # A restore that fell back has left the name of a snapshot that it did not come from.
        # If the plan cannot be read, the snapshot must not be collected.
        with suppress(OSError, ValueError):
            planned = self.read_plan()
            if isinstance(planned, plan.RestorePlan) and planned.snapshot == now.snapshot:
                return ""
        return now.snapshot

    def update(
        self, change: Callable[[ContainerState], ContainerState], patience: float = _LOCK_WAIT
    ) -> ContainerState:
        """One atomic write. Raises BlockingIOError if a stopped process is in the middle of one."""
        with locks.held(self.path, patience=patience):
            after = change(self.read_state())
            atomicfile.write(self.state, after)
            if after.restored_at and not os.path.exists(self.restored):
                atomicfile.write_bytes(self.restored, b"")
        return after

    def set(self, **fields: Any) -> None:
        self.update(lambda now: replace(now, **fields))

    def move(self, to: Phase) -> None:
        self.update(lambda now: now.moved(to))

    def owe(self, undo: Undo) -> None:
        """Call it before the step that `undo` reverses."""
        self.update(lambda now: replace(now, undo=now.undo | {undo}))

    def undone(self, undo: Undo) -> None:
        self.update(lambda now: replace(now, undo=now.undo - {undo}))

    def _read(self, path: str, kind: Any, newest: int) -> Any:
        try:
            return atomicfile.decode(atomicfile.read_bytes(path), kind, newest)
        except atomicfile.Newer as newer:
            raise ValueError(f"{path}: {newer}") from None
