"""The pause in which a running container is dumped. A capture and a checkpoint share it."""

import errno
import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.api.settings import allowing_for
from warmpod.gpu import gpu_state, headroom
from warmpod.gpu.sharing import EngineReport
from warmpod.lifecycle.plan import Plan, StateDir
from warmpod.linux import atomicfile, cgroups, processes
from warmpod.linux.syscalls import closing
from warmpod.shim.oci import criu, spec, uprobes
from warmpod.shim.oci.runc import Runc, RuncError
from warmpod.snapshot.manifest import GpuState
from warmpod.store import gc

_PLAIN_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")


@contextmanager
def locked(path: str) -> Iterator[int]:
    with closing(os.open(path, os.O_RDWR | os.O_CREAT, 0o600)) as fd:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield fd


class Pause:
    """The caller holds the folder's lock."""

    def __init__(self, folder: StateDir, plan: Plan, runc: Runc, init: int) -> None:
        self._folder, self._plan, self._runc, self._init = folder, plan, runc, init
        self._spec = spec.injected(folder, spec.original(folder, runc.launch.bundle))
        self.rootfs = spec.rootfs(self._spec, runc.launch.bundle)

    @contextmanager
    def held(self, engine: EngineReport | None = None) -> Iterator[GpuState]:
        """GPU state is in the processes' memory, and they are frozen. The store has room.

        A capture gives `engine`. A checkpoint does not, and is refused less often.
        """
        uprobes.require_none(processes.tree(self._init))
        try:
            # The survey may lock a process for a moment, which a recovery must know to undo.
            atomicfile.write_bytes(self._folder.paused, b"")
            gpu, cuda = gpu_state.survey(self._plan, self._spec, self._init, engine)
            gc.make_room(self._plan.settings, cgroups.memory(self._init) + gpu.memory)
            with ExitStack() as stack:
                with self._room_for(gpu.memory):
                    gpu = stack.enter_context(gpu_state.parked(self._plan, self._init, gpu, cuda))
                with self._runc.frozen():
                    yield gpu
        except SnapshotError as failure:
            if failure.reason is Reason.GPU_STUCK:
                self._runc.kill()
            raise
        finally:
            atomicfile.remove(self._folder.paused)

    def dump(self, images: str, lock: int, timeout: float = 0) -> None:
        criu.configure_dump(self._folder, self._image_folders())
        usual = allowing_for(cgroups.memory(self._init), self._plan.settings.capture.dump_timeout)
        try:
            self._runc.dump(images, spec.cgroups_mode(self._spec), timeout or usual, lock)
        except RuncError as error:
            detail = criu.explain(self._folder, "dump", error)
            # That must not count against the workload, as a dump that cannot work does.
            is_full = os.strerror(errno.ENOSPC) in detail
            raise SnapshotError(
                Reason.DISK_FULL if is_full else Reason.DUMP_FAILED, detail
            ) from None

    @contextmanager
    def _room_for(self, gpu_memory: int) -> Iterator[None]:
        """One copy at a time on the node, or two would count on the same free RAM."""
        with ExitStack() as stack:
            if gpu_memory:
                stack.enter_context(locked(self._plan.settings.gpu_copy_lock))
            headroom.require_in_cgroup(gpu_memory, self._init)
            headroom.require_on_node(gpu_memory)
            yield

    def _image_folders(self) -> tuple[str, ...]:
        """overlayfs cannot open a file by handle, so CRIU must search for what inotify watches."""
        mounted = {mount["destination"] for mount in self._spec["mounts"]}
        with os.scandir(self.rootfs) as entries:
            names = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
        # The names are the pod's, and they go into CRIU's config file.
        paths = {f"/{name}" for name in names[:200] if _PLAIN_NAME.fullmatch(name)} - mounted
        return tuple(sorted(paths))
