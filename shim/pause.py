"""The pause in which a running container is dumped. A capture and a checkpoint share it."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from gpu import passes
from shim import cgroups, criu, gpu_state, spec
from shim.runc import Runc, RuncError
from warmpod import records, store
from warmpod.errors import Refusal
from warmpod.plan import Folder, Plan
from warmpod.reasons import Reason
from warmpod.snapshot import GpuState
from warmpod.syscalls import closing
from warmpod.units import format_size

# What the driver and CRIU's parasite need in the container, beyond the copy itself.
_SLACK = 64 << 20
_PLAIN_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")


@contextmanager
def acting(folder: Folder) -> Iterator[int]:
    with closing(os.open(folder.lock, os.O_RDWR | os.O_CREAT, 0o600)) as fd:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield fd


class Pause:
    def __init__(self, folder: Folder, plan: Plan, runc: Runc, init: int) -> None:
        self._folder, self._plan, self._runc, self._init = folder, plan, runc, init
        self._spec = spec.original(folder, runc.launch.bundle)
        self._lock = -1
        self.rootfs = spec.rootfs(self._spec, runc.launch.bundle)

    @contextmanager
    def held(self, disk: str) -> Iterator[GpuState]:
        """GPU state is in the processes' memory, and they are frozen. `disk` must have room."""
        with acting(self._folder) as self._lock, gpu_state.driver(self._plan) as driver:
            gpu, cuda = gpu_state.survey(driver, self._init, self._plan.container.gpus)
            self._require_room(disk, gpu.memory)
            records.write_bytes(self._folder.paused, b"")
            try:
                with passes.parked(driver, cuda), self._runc.frozen():
                    yield gpu
            except Refusal as refusal:
                if refusal.reason is Reason.GPU_STUCK:
                    self._runc.kill()
                raise
            finally:
                records.remove(self._folder.paused)

    def dump(self, images: str, timeout: float) -> None:
        criu.configure_dump(self._folder, self._image_folders())
        try:
            self._runc.dump(images, spec.cgroups_mode(self._spec), timeout, self._lock)
        except RuncError as error:
            raise Refusal(Reason.DUMP_FAILED, criu.explain(self._folder, "dump", error)) from None

    def _image_folders(self) -> tuple[str, ...]:
        """overlayfs cannot open a file by handle, so CRIU must search for what inotify watches."""
        mounted = {mount["destination"] for mount in self._spec["mounts"]}
        with os.scandir(self.rootfs) as entries:
            names = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
        # The names are the pod's, and they go into CRIU's config file.
        paths = {f"/{name}" for name in names[:200] if _PLAIN_NAME.fullmatch(name)} - mounted
        return tuple(sorted(paths))

    def _require_room(self, disk: str, gpu_memory: int) -> None:
        used = cgroups.memory(self._init)
        store.require_room(disk, used + gpu_memory, self._plan.settings.store_min_free)
        if not gpu_memory:
            return
        limit = self._spec["linux"].get("resources", {}).get("memory", {}).get("limit") or 0
        free = {"the node has": _available_memory()}
        if limit > 0:
            free["the container's limit leaves"] = limit - used
        for whose, room in free.items():
            if room < gpu_memory + _SLACK:
                raise Refusal(
                    Reason.MEMORY_LIMIT,
                    f"copying GPU memory takes {format_size(gpu_memory + _SLACK)} of RAM,"
                    f" and {whose} {format_size(max(0, room))}",
                )


def _available_memory() -> int:
    return int(records.read_text("/proc/meminfo").partition("MemAvailable:")[2].split()[0]) << 10
