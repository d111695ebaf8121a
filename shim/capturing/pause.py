"""The pause in which a running container is dumped. A capture and a checkpoint share it."""

import errno
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Event, Reason
from warmpod.api.settings import allowing_for
from warmpod.gpu import gpu_state, loan
from warmpod.gpu.sharing import EngineReport
from warmpod.lifecycle import steps
from warmpod.lifecycle.plan import CapturePlan, Plan
from warmpod.lifecycle.state import Undo
from warmpod.lifecycle.state_dir import StateDir, locked
from warmpod.lifecycle.steps import Step
from warmpod.linux import cgroups, processes, ptrace
from warmpod.linux.oci import Spec
from warmpod.shim.fs import submounts
from warmpod.shim.oci import criu, spec, syscall_restart, uprobes
from warmpod.shim.oci.runc import Runc, RuncError
from warmpod.shim.survey import tasks
from warmpod.snapshot import hazards
from warmpod.snapshot.manifest import GpuState
from warmpod.store import gc

_LEAST_PATIENCE = 600
_GPU_CALLS = 4
_EXIT_WAIT = 60
_PLAIN_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")


def time_limit(plan: Plan, init: int) -> float:
    """For each step that handles a paused container's memory, GPU memory or files."""
    seconds = max(plan.settings.capture.dump_timeout, _LEAST_PATIENCE)
    if plan.container.gpus:
        seconds += _GPU_CALLS * plan.settings.gpu.timeout
    with suppress(OSError):
        return allowing_for(cgroups.memory(init), seconds)
    return seconds


def report_kill(folder: StateDir, failure: SnapshotError) -> None:
    """A checkpoint has no event of its own, but the pod's owner must learn of a kill."""
    if failure.reason is Reason.GPU_STUCK:
        folder.update(lambda now: now.reporting(failure.outcome(Event.NOT_CAPTURED)))


@contextmanager
def room_for(folder: StateDir, plan: Plan, init: int, gpu_memory: int) -> Iterator[None]:
    """One copy at a time on the node, or two would count on the same free RAM.

    Any loan outlasts the block, and the caller repays it.
    """
    with locked(plan.settings.gpu_copy_lock) if gpu_memory else nullcontext():
        loan.require_on_node(gpu_memory)
        loan.take(folder, plan, init, gpu_memory)
        yield


def end_frozen(runc: Runc, init: int) -> None:
    """Every process is killed first, because the others would outlive the first for a moment."""
    processes.kill_all(processes.tree(init))
    runc.kill()
    runc.thaw()


class Pause:
    """The caller holds the container's lock."""

    def __init__(
        self, folder: StateDir, plan: Plan, runc: Runc, init: int, config: Spec | None = None
    ) -> None:
        self._folder, self._plan, self._runc, self._init = folder, plan, runc, init
        self._spec = config or spec.injected(folder, spec.original(folder, runc.launch.bundle))
        self._calls: syscall_restart.CallNumbers = {}
        self._sleepers: list[ptrace.InterruptedCall] = []
        self.has_left_gpu = False

    @property
    def rootfs(self) -> str:
        return spec.rootfs(self._spec, self._runc.launch.bundle)

    @property
    def command(self) -> list[str]:
        return list(self._spec["process"]["args"])

    @contextmanager
    def held(
        self,
        engine: EngineReport | None = None,
        check: Callable[[], None] = lambda: None,
        *,
        uses_store: bool = True,
        staged: str = "",
    ) -> Iterator[GpuState]:
        """GPU state is in the processes' memory, and they are frozen. The store has room.

        A capture gives `engine`, and a `check` to run after the GPU's own.
        checkpoint gives neither, and is refused less often. If the driver and the settings allow,
        GPU memory goes straight to the snapshot in `staged`.
        """
        uprobes.require_none(processes.tree(self._init))
        if isinstance(self._plan, CapturePlan) and self._plan.save and self._plan.save.period:
            syscall_restart.require_end_within(processes.tree(self._init), self._plan.save.period)
        # The survey may lock a process for a moment, which a recovery must know to undo.
        self._folder.owe(Undo.THAW)
        try:
            self.begin(Step.GPU_SURVEY)
            gpu, cuda = gpu_state.survey(self._plan, self._spec, self._init, engine)
            check()
            if uses_store:
                gc.make_room(self._plan.settings, cgroups.memory(self._init) + gpu.memory)
            with ExitStack() as stack:
                stack.callback(loan.repay, self._folder, self._plan.settings)
                gpu = self._leave_gpus(stack, gpu, cuda, staged)
                self.has_left_gpu = bool(cuda)
                self.begin(Step.FREEZE)
                self._require_none_stopped()
                self._calls = syscall_restart.look(processes.tree(self._init))
                stack.callback(self._thaw)
                self._runc.freeze()
                self._require_none_stopped()
                yield gpu
                self.begin(Step.RESUME)
        except SnapshotError as failure:
            if failure.reason is Reason.GPU_STUCK:
                self._runc.kill()
                if Undo.GPU_IN_FILES in self._folder.read_state().undo:
                    gpu_state.give_up_files(self._plan)
            raise
        finally:
            if staged:
                self._folder.undone(Undo.GPU_IN_FILES)
            if not self._runc.may_be_frozen:
                self._folder.undone(Undo.THAW)

    def end_container(self, save_id: str) -> None:
        """Inside `held`. The program goes on elsewhere, so it must not run here again."""
        self._folder.set(final_save=save_id)
        steps.begin(Step.HAND_OVER, _EXIT_WAIT)
        end_frozen(self._runc, self._init)
        # The driver would be asked to bring back a process that is still exiting.
        with suppress(ProcessLookupError):
            processes.exits_within(self._init, _EXIT_WAIT)

    def _leave_gpus(
        self, stack: ExitStack, gpu: GpuState, cuda: tuple[int, ...], staged: str
    ) -> GpuState:
        self.begin(Step.GPU_LOCK, gpu.memory)
        if staged and cuda and gpu_state.may_use_files(self._plan):
            self._folder.owe(Undo.GPU_IN_FILES)
            try:
                return stack.enter_context(
                    gpu_state.parked(self._plan, self._init, gpu, cuda, staged)
                )
            except SnapshotError as failure:
                # After this failure the processes run as before, so the other way is still open.
                if failure.reason is not Reason.GPU_FAILED:
                    raise
            self._folder.undone(Undo.GPU_IN_FILES)
        with room_for(self._folder, self._plan, self._init, gpu.memory):
            self.begin(Step.GPU_LOCK, gpu.memory)
            return stack.enter_context(gpu_state.parked(self._plan, self._init, gpu, cuda))

    def _require_none_stopped(self) -> None:
        if cgroups.is_v1():
            hazards.require_safe(tasks.stopped(processes.tree(self._init)), ())

    def _thaw(self) -> None:
        if self._sleepers:
            ptrace.restart_calls(self._sleepers, self._runc.thaw)
        else:
            self._runc.thaw()

    def begin(self, step: Step, more_bytes: int = 0) -> None:
        steps.begin(step, allowing_for(more_bytes, time_limit(self._plan, self._init)))

    def dump(self, images: str, lock: int, timeout: float = 0) -> None:
        pids = processes.tree(self._init)
        calls = syscall_restart.look_when_frozen(pids, self._calls)
        below = submounts.for_dump(self._init, self._plan.container.volumes)
        criu.configure_dump(self._folder, self._image_folders(), *below)
        usual = allowing_for(cgroups.memory(self._init), self._plan.settings.capture.dump_timeout)
        steps.begin(Step.DUMP, timeout or usual)
        try:
            with loan.with_usual_score(self._folder, self._init):
                self._runc.dump(images, spec.cgroups_mode(self._spec), timeout or usual, lock)
        except RuncError as error:
            detail = criu.explain(self._folder, "dump", error)
            # That must not count against the workload, as a dump that cannot work does.
            is_full = os.strerror(errno.ENOSPC) in detail
            raise SnapshotError(
                Reason.DISK_FULL if is_full else Reason.DUMP_FAILED, detail
            ) from None
        self._sleepers = syscall_restart.rewind_in_images(images, pids, calls)

    def _image_folders(self) -> tuple[str, ...]:
        """overlayfs cannot open a file by handle, so CRIU must search for what inotify watches."""
        mounted = {mount["destination"] for mount in self._spec["mounts"]}
        with os.scandir(self.rootfs) as entries:
            names = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
        # The names are the pod's, and they go into CRIU's config file.
        paths = {f"/{name}" for name in names[:200] if _PLAIN_NAME.fullmatch(name)} - mounted
        return tuple(sorted(paths))
