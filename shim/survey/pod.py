"""What a container can make outside its processes and files: mounts, queues and routes."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from warmpod.api.errors import quoted
from warmpod.linux import atomicfile, mounts, processes, procfs, syscalls
from warmpod.linux.mounts import Mount
from warmpod.snapshot.hazards import finding
from warmpod.snapshot.manifest import Finding

_CAP_NET_ADMIN = 12


class Surroundings(NamedTuple):
    mounts: dict[int, Mount]
    # Each one as a phrase for a message.
    objects: set[str]

    @classmethod
    def of(cls, init: int) -> "Surroundings":
        table = {mount.id: mount for mount in mounts.newest_first(f"/proc/{init}/mountinfo")}
        return cls(table, {*_queues(init), *_network(init)})

    def since(self, start: "Surroundings", init: int, volumes: list[str]) -> Iterator[Finding]:
        """What the node mounts below a volume is no part of the container."""
        devices = {mount.device for mount in start.mounts.values()}
        for mount in self.mounts.values():
            is_own = not any(f"{mount.path}/".startswith(f"{path}/") for path in volumes)
            if is_own and mount.device not in devices and mount.filesystem != "tmpfs":
                what = f"the container has mounted {quoted(mount.filesystem)}"
                yield finding("mount", f"{what} at {quoted(mount.path)}, which CRIU cannot save.")
        # Without this capability, a change of the network is another container's or the node's.
        can_route = int(procfs.status(init).get("CapBnd", "0"), 16) >> _CAP_NET_ADMIN & 1
        for name in sorted(self.objects - start.objects):
            if can_route or "queue" in name.partition("'")[0]:
                yield finding("pod-state", f"a restored pod would lack {name}.")


def semaphores(init: int) -> Iterator[Finding]:
    """The kernel does not show whether an operation was made with SEM_UNDO, and CRIU drops that."""
    with syscalls.inside("ipc", processes.namespace(init, "ipc")):
        rows = atomicfile.read_text("/proc/sysvipc/sem").splitlines()[1:]
    for _, number, *_, operated, _ in map(str.split, rows):
        if int(operated):
            what = f"the System V semaphore {number} is in use, and would lose any SEM_UNDO."
            yield finding("unknown-state", what)


def _queues(init: int) -> Iterator[str]:
    flags = os.O_RDONLY | os.O_DIRECTORY
    with (
        suppress(FileNotFoundError),
        syscalls.closing(processes.root(init)) as root,
        syscalls.closing(syscalls.open_in_root(root, "/dev/mqueue", flags)) as folder,
    ):
        yield from (f"the message queue {quoted(name)}" for name in os.listdir(folder))


def _network(init: int) -> Iterator[str]:
    for row in atomicfile.read_text(f"/proc/{init}/net/dev").splitlines()[2:]:
        yield f"the interface {quoted(row.partition(':')[0].strip())}"
    for row in atomicfile.read_text(f"/proc/{init}/net/route").splitlines()[1:]:
        device, destination, *_ = row.split()
        address = ".".join(map(str, bytes.fromhex(destination)[::-1]))
        yield f"the route to {address} on {quoted(device)}"
