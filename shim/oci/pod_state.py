"""The pod's hostname and System V objects, which CRIU overwrites even in a restore that fails."""

import ctypes
import os
from contextlib import suppress

import msgspec

from warmpod.linux import atomicfile, oci, syscalls
from warmpod.linux.oci import Spec

_IPC_RMID = 0
_REMOVE = {
    "shm": lambda number: syscalls.call("shmctl", number, _IPC_RMID, None),
    "msg": lambda number: syscalls.call("msgctl", number, _IPC_RMID, None),
    "sem": lambda number: syscalls.call("semctl", number, 0, _IPC_RMID),
}


class PodState(msgspec.Struct, frozen=True):
    uts: str
    ipc: str
    hostname: bytes
    objects: dict[str, list[int]]

    @classmethod
    def read(cls, original: Spec) -> "PodState":
        uts, ipc = oci.namespace(original, "uts") or "", oci.namespace(original, "ipc") or ""
        with syscalls.inside("uts", uts), syscalls.inside("ipc", ipc):
            return cls(uts, ipc, os.fsencode(os.uname().nodename), objects())

    def put_back_names(self) -> None:
        with syscalls.inside("uts", self.uts):
            syscalls.call("sethostname", self.hostname, ctypes.c_size_t(len(self.hostname)))

    def remove_new_objects(self) -> None:
        # With hostIPC, CRIU restores none, and any new one is another pod's.
        if syscalls.is_own_namespace("ipc", self.ipc):
            return
        with syscalls.inside("ipc", self.ipc):
            for kind, numbers in objects().items():
                for number in set(numbers) - set(self.objects[kind]):
                    with suppress(OSError):
                        _REMOVE[kind](number)


def objects() -> dict[str, list[int]]:
    tables = {kind: atomicfile.read_text(f"/proc/sysvipc/{kind}") for kind in _REMOVE}
    return {
        kind: [int(row.split()[1]) for row in table.splitlines()[1:]]
        for kind, table in tables.items()
    }
