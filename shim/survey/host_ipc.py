"""With hostIPC, System V objects and /dev/shm are the node's, and no snapshot holds them."""

from collections.abc import Iterator

from warmpod.api.errors import quoted
from warmpod.lifecycle.plan import Container
from warmpod.linux import processes, procfs
from warmpod.shim.oci import pod_state
from warmpod.snapshot.hazards import finding
from warmpod.snapshot.manifest import Finding
from warmpod.snapshot.volumes import VolumeKind

_KINDS = {"shm": "shared memory segment", "msg": "message queue", "sem": "semaphore set"}
_SHM = "/dev/shm"


class HostIpc:
    """Made before the container starts."""

    def __init__(self, container: Container) -> None:
        self._before = pod_state.objects()
        kinds = {volume.destination: volume.kind for volume in container.volumes}
        self._has_nodes_shm = kinds.get(_SHM) is VolumeKind.PERSISTENT

    def survey(self, pids: list[int]) -> Iterator[Finding]:
        """The kernel does not say who uses a semaphore or a queue, so any new one counts."""
        for pid in pids:
            if any(mapping.path.startswith("/SYSV") for mapping in procfs.mappings(pid)):
                yield finding(
                    "host-ipc", f"{procfs.named(pid)} has a System V segment of the node."
                )
            for file in processes.open_files([pid]) if self._has_nodes_shm else ():
                if file.path.startswith(f"{_SHM}/") and file.writable and file.status.st_nlink:
                    what = f"{procfs.named(pid)} holds {quoted(file.path)}"
                    yield finding("host-ipc", f"{what}, which all restored pods would share.")
        for kind, numbers in pod_state.objects().items():
            if set(numbers) - set(self._before[kind]):
                what = (
                    f"a System V {_KINDS[kind]} was made on the node while the container started."
                )
                yield finding("host-ipc", what)
