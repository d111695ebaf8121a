"""One sleep of a container: the steps of falling asleep, and of waking from any of them.

Its processes run throughout. A CUDA call waits in the driver, and a page fault for the pager.
"""

import time
from collections.abc import Callable
from contextlib import ExitStack

from warmpod.api.annotations import Depth
from warmpod.api.errors import SnapshotError, printable
from warmpod.api.events import Event, Outcome, Reason
from warmpod.api.settings import allowing_for
from warmpod.api.units import format_duration, format_size
from warmpod.gpu import gpu_state, loan, room
from warmpod.gpu.blocked_calls import BlockedCalls
from warmpod.lifecycle import steps
from warmpod.lifecycle.plan import Plan
from warmpod.lifecycle.state import ContainerState, GpuClaim, Phase, Undo, replace
from warmpod.lifecycle.state_dir import StateDir, locked
from warmpod.lifecycle.steps import Step
from warmpod.lifecycle.timings import Clock, described
from warmpod.linux import processes, procfs
from warmpod.shim import gpu_queue
from warmpod.shim.capturing import pause
from warmpod.shim.oci import spec
from warmpod.shim.oci.runc import Runc
from warmpod.shim.sleep import pages
from warmpod.shim.workload.hooks import Hooks
from warmpod.snapshot.manifest import GpuState

_NO_PAGER = "It stays in RAM, because sleep-to: disk needs Linux 6.1 or newer on x86-64."


class InUse(Exception):
    """The container is in use, so it stays awake for now."""


class Cycle(ExitStack):
    def __init__(self, folder: StateDir, plan: Plan, init: int) -> None:
        super().__init__()
        assert plan.container.sleep
        self._folder, self._plan, self._init = folder, plan, init
        self._wants_disk = plan.container.sleep.depth is Depth.DISK
        self._runc = Runc(folder)
        self._hooks = Hooks(folder, plan, self._runc, init)
        self._gpu = GpuState()
        # The processes that are off the GPU.
        self._cuda: tuple[int, ...] = ()
        self._blocked = BlockedCalls(())
        self._has_waiting_request: Callable[[], bool] = lambda: False
        self._pages: pages.DiskPages | None = None
        self._has_begun = self._has_told_engine = False
        self._clock, self._asleep_at = Clock(), 0.0
        self._limit = pause.time_limit(plan, init)

    @property
    def freed_gpus(self) -> int:
        return len(self._gpu.gpus) if self._cuda else 0

    @property
    def guard(self) -> int:
        """A process of ours in the container's cgroup, or 0."""
        return self._pages.pager.guard.pid if self._pages else 0

    def begin(self) -> None:
        steps.begin(Step.SLEEP_BEGIN, self._limit)
        self._folder.update(_falling_asleep)
        self._has_begun = True
        self.enter_context(locked(self._folder.lock))

    def leave_gpu(self, check: Callable[[], None]) -> None:
        """`check` raises InUse to give up while that still costs little."""
        if not (gpus := self._plan.container.gpus):
            return
        steps.begin(Step.SLEEP_GPU, self._limit + self._hooks.time_limit(None))
        # All of it stays claimed until all of it is free. So a sleep that fails waits for nobody.
        use = room.in_use(self._plan, self._init)
        claim = GpuClaim(room.by_uuid(gpus, use), is_granted=True)
        self._folder.set(gpu_use=use, gpu_claim=claim)
        config = spec.injected(self._folder, spec.original(self._folder, self._runc.launch.bundle))
        self._hooks.recognise_engine()
        about = self._plan, config, self._init, self._hooks.gpu_sharing()
        may_release = self._prepare_engine()
        self._gpu, cuda = gpu_state.survey(*about)
        copied = self._gpu.memory
        check()
        if may_release:
            self._hooks.release_engine()
            copied = gpu_state.survey(*about)[0].memory
        self._blocked = BlockedCalls(cuda)
        with pause.room_for(self._folder, self._plan, self._init, copied):
            try:
                gpu_state.leave_gpus(self._plan, self._init, self._gpu, cuda)
            except SnapshotError as failure:
                if failure.reason is Reason.GPU_STUCK:
                    self._runc.kill()
                raise
        self._cuda = cuda
        self._folder.set(gpu_use=self._gpu.memory_by_gpu, gpu_claim=None)
        self._clock("gpu")

    def _prepare_engine(self) -> bool:
        """Whether its cache may go. An engine without one refuses requests, so they must wait."""
        if not self._hooks.may_release:
            return False
        self._has_told_engine = True
        self._has_waiting_request = self.enter_context(self._hooks.agents.waiting_requests())
        answers = self._hooks.hold_requests()
        self._hooks.close_nvml()
        # Otherwise it keeps its cache, and pauses at its next CUDA call as any server does.
        return answers == {"held"}

    def save(self, check: Callable[[], None], need_wake: Callable[[str], None]) -> None:
        """If this fails, the container is still asleep, with more of its memory in RAM."""
        if not (self._wants_disk and pages.is_possible()):
            return
        steps.begin(Step.SLEEP_SAVE, allowing_for(self._gpu.memory, self._limit))
        self._folder.owe(Undo.PAGES)
        try:
            self._pages = pages.DiskPages(self._plan.settings, self._init, need_wake)
            self._pages.save(self._folder.snapshot_in_use(), check)
        except (PermissionError, TimeoutError) as error:
            detail = f"its threads could not be held: {printable(str(error))}"
            raise SnapshotError(Reason.UNSUPPORTED, detail) from None
        self._clock("disk")

    def announce(self, cause: str) -> None:
        detail = f"Fell asleep {cause}, in {format_duration(sum(self._clock.phases.values()))}"
        notes = []
        if self._cuda:
            notes.append(f"It has freed {format_size(sum(self._gpu.memory_by_gpu))} of GPU memory.")
        if self._pages:
            freed, written = format_size(self._pages.size), format_size(self._pages.written)
            notes.append(f"It has freed {freed} of RAM, and written {written} to disk.")
        elif self._wants_disk and not pages.is_possible():
            notes.append(_NO_PAGER)
        outcome = Outcome(Event.ASLEEP, detail, sequel=" ".join(notes), phases=self._clock.phases)
        self._folder.update(lambda now: now.moved(Phase.ASLEEP).reporting(outcome))
        self._asleep_at = time.monotonic()
        steps.begin(Step.ASLEEP, float("inf"))

    def reason_to_wake(self) -> str:
        """What waits for the sleep to end without using the CPU or the network."""
        if pid := self._blocked.find():
            return f"{procfs.named(pid)} calls CUDA"
        if not all(map(procfs.is_alive, self._cuda)):
            return "one of its CUDA processes has exited"
        if self._has_waiting_request():
            return "a request waits in its engine"
        if self._pages and self._pages.pager.guard.poll() is not None:
            return "the process that guards its memory has died"
        return ""

    def wake(self, cause: str, patience: Callable[[], float]) -> Outcome | None:
        """From wherever it has got to. If this raises, the container must be killed."""
        if not self._has_begun:
            return None
        clock, slept = Clock(), time.monotonic() - self._asleep_at
        steps.begin(Step.WAKE_MEMORY, allowing_for(self._gpu.memory, self._limit))
        self._folder.move(Phase.WAKING)
        if self._folder.read_state().is_killed:
            raise SnapshotError(Reason.INTERRUPTED, "its GPU state was lost")
        if self._pages:
            self._pages.load()
            self._folder.undone(Undo.PAGES)
            self._pages.close()
            self._pages.regain_huge_pages()
            clock("memory")
        # A server may end a process that it does not need, as Ollama does with an idle model.
        if set(self._cuda) & set(processes.tree(self._init)):
            steps.begin(Step.TAKE_TURN, self._limit + 2 * self._plan.settings.sleep.wake_timeout)
            gpu_queue.wait_to_wake(self._folder, self._plan, patience)
            clock("turn")
            steps.begin(Step.WAKE_GPU, allowing_for(self._gpu.memory, self._limit))
            alive = set(processes.tree(self._init))
            cuda = tuple(pid for pid in self._cuda if pid in alive)
            gpu_state.return_to_gpus(self._plan, self._init, self._gpu, cuda)
            clock("gpu")
        if self._has_told_engine:
            self._hooks.resume_after_sleep()
        clock("resume")
        took = format_duration(sum(clock.phases.values()))
        detail = f"Woke in {took}, after a sleep of {format_duration(slept)}"
        sequel = f"Cause: {cause}."
        if phases := described(clock.phases):
            sequel += f" Phases: {phases}."
        woke = Outcome(Event.AWAKE, detail, sequel=sequel, phases=clock.phases)
        return woke if self._asleep_at else None

    def kill(self) -> None:
        self._runc.kill()
        if self._pages:
            self._pages.close()

    def end(self, outcomes: list[Outcome]) -> None:
        if self._has_begun:
            loan.repay(self._folder, self._plan.settings)
            self._folder.update(lambda now: now.woken(*outcomes))
        self.close()


def _falling_asleep(now: ContainerState) -> ContainerState:
    if now.phase is not Phase.RUNNING or now.undo:
        raise InUse(f"it is in phase {now.phase.value}")
    return replace(now.moved(Phase.FALLING_ASLEEP), undo=frozenset({Undo.WAKE}), gpu_use=())
