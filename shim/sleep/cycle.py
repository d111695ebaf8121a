"""One sleep of a container: the steps of falling asleep, and of waking from any of them."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from warmpod.api.annotations import Depth
from warmpod.api.errors import SnapshotError, printable
from warmpod.api.events import Event, Outcome, Reason
from warmpod.api.units import format_duration, format_size
from warmpod.gpu import gpu_state, room
from warmpod.lifecycle import steps
from warmpod.lifecycle.plan import Plan, RestorePlan
from warmpod.lifecycle.state import ContainerState, Phase, Undo, replace
from warmpod.lifecycle.state_dir import StateDir, locked
from warmpod.lifecycle.steps import Step
from warmpod.lifecycle.timings import Clock, described
from warmpod.linux import processes, ptrace
from warmpod.shim import pause
from warmpod.shim.hooks import Hooks
from warmpod.shim.net.pod_network import PodNetwork
from warmpod.shim.oci import spec
from warmpod.shim.oci.runc import Runc
from warmpod.shim.sleep import turns
from warmpod.shim.sleep.gate import Gate
from warmpod.shim.sleep.pages import Pages
from warmpod.snapshot.host import Gpu
from warmpod.snapshot.manifest import GpuState

_POLL = 0.01
# How long a connection that has just been made may take to be accepted.
_SETTLING = 1
# A server that is stopped just after it has polled its sockets runs its expired timers first when
# it wakes. So its threads get this long to reach a wait. Some spin, and never do.
_RESTING = 0.2


class Busy(Exception):
    """The container is in use, so it stays awake for now."""


class Cycle(ExitStack):
    def __init__(self, folder: StateDir, plan: Plan, init: int, pod: PodNetwork, gate: Gate):
        super().__init__()
        assert plan.container.sleep
        self._folder, self._plan, self._init = folder, plan, init
        self._pod, self._gate, self._depth = pod, gate, plan.container.sleep.depth
        self._runc = Runc(folder)
        self._hooks = Hooks(folder, plan, self._runc, init)
        self._gpu, self._cuda, self._has_released = GpuState(), tuple[int, ...](), False
        self._hold: ptrace.Hold | None = None
        self._pages: Pages | None = None
        self._clock, self._asleep_at, self._has_begun = Clock(), 0.0, False
        self._limit = pause.time_limit(plan, init)

    @property
    def freed_gpus(self) -> int:
        return len(self._gpu.gpus) if self._cuda else 0

    def has_lost_any(self) -> bool:
        return bool(self._hold and self._hold.has_lost_any())

    def stop(self, patience: float, check: Callable[[], None]) -> None:
        """Wait that long for requests in flight, leave the GPU, and hold the threads.

        `check` raises Busy to give up while that still costs little.
        """
        if self._depth is Depth.DISK and not ptrace.HAS_REGISTERS:
            raise SnapshotError(Reason.UNSUPPORTED, "warmpod.io/sleep-to: disk needs x86-64")
        steps.begin(Step.SLEEP_DRAIN, patience + self._limit)
        self._folder.update(_falling_asleep)
        self._has_begun = True
        self.enter_context(locked(self._folder.lock))
        self._pod.run(self._gate.close(self._pod.namespace))
        deadline = time.monotonic() + patience
        while busy := self._pod.run(self._gate.in_flight()):
            if time.monotonic() >= deadline:
                raise Busy(busy)
            time.sleep(_POLL)
        self._clock("drain")
        check()
        if self._plan.container.gpus:
            self._leave_gpu(check)
            self._clock("gpu")
        steps.begin(Step.SLEEP_HOLD, self._limit)
        self._hold_threads()
        self._clock("hold")

    def save(self, check: Callable[[], None]) -> None:
        """If this fails before the pages are dropped, the container is still asleep in RAM."""
        if self._depth is not Depth.DISK or self._hold is None:
            return
        steps.begin(Step.SLEEP_SAVE, self._limit + self._gpu.memory / (100 << 20))
        state = self._folder.read_state()
        is_from_it = state.restored_at or not isinstance(self._plan, RestorePlan)
        with ExitStack() as stack:
            pages = stack.enter_context(Pages(self._plan.settings, self._hold, check))
            pages.save(self._init, state.snapshot if is_from_it else "")
            self._folder.owe(Undo.PAGES)
            self.enter_context(stack.pop_all())
        self._pages = pages
        try:
            pages.drop()
        except Exception as error:
            self._runc.kill()
            detail = f"its memory could not be dropped: {printable(str(error))}"
            raise SnapshotError(Reason.LOAD_FAILED, detail) from error
        self._clock("disk")

    def announce(self, cause: str) -> None:
        detail = f"Fell asleep {cause}, in {format_duration(sum(self._clock.phases.values()))}"
        notes = []
        if self._cuda:
            notes += [f"It has freed {format_size(sum(self._gpu.memory_by_gpu))} of GPU memory."]
        if pages := self._pages:
            sizes = format_size(pages.size), format_size(pages.written)
            notes += ["It has freed {} of RAM, and written {} to disk.".format(*sizes)]
        outcome = Outcome(Event.ASLEEP, detail, sequel=" ".join(notes), phases=self._clock.phases)
        self._folder.update(lambda now: now.moved(Phase.ASLEEP).reporting(outcome))
        self._asleep_at = time.monotonic()
        steps.begin(Step.ASLEEP, float("inf"))

    def wake(self, patience: Callable[[], float]) -> Outcome | None:
        """From wherever it has got to. If this raises, the container must be killed."""
        if not self._has_begun:
            return None
        clock, slept = Clock(), time.monotonic() - self._asleep_at
        steps.begin(Step.WAKE_MEMORY, self._limit + self._gpu.memory / (100 << 20))
        self._folder.move(Phase.WAKING)
        if self._folder.read_state().is_killed or self.has_lost_any():
            raise SnapshotError(Reason.INTERRUPTED, "one of its processes was killed")
        if self._pages:
            self._pages.load()
            clock("memory")
        steps.begin(Step.TAKE_TURN, self._limit + 2 * patience())
        with turns.taken(self._plan, self._needs(), patience):
            clock("turn")
            steps.begin(Step.WAKE_GPU, self._limit + self._gpu.memory / (100 << 20))
            self._let_threads_run()
            if self._cuda:
                gpu_state.return_to_gpus(self._plan, self._init, self._gpu, self._cuda)
                clock("gpu")
            if self._has_released:
                self._hooks.bring_back()
        self._pod.run(self._gate.let_pass())
        clock("resume")
        took = format_duration(sum(clock.phases.values()))
        detail = f"Woke in {took}, after a sleep of {format_duration(slept)}"
        sequel = f"Phases: {phases}." if (phases := described(clock.phases)) else ""
        woke = Outcome(Event.AWAKE, detail, sequel=sequel, phases=clock.phases)
        return woke if self._asleep_at else None

    def _needs(self) -> dict[Gpu, int]:
        """What it has freed on each GPU. A sleep that was given up has freed the cache at most."""
        sizes = dict(zip(self._gpu.gpus, self._gpu.memory_by_gpu, strict=True))
        if self._cuda:
            return sizes
        if not (sizes and self._has_released):
            return {}
        held = dict(zip(sizes, room.in_use(self._plan, self._init), strict=True))
        return {gpu: size - held[gpu] for gpu, size in sizes.items() if size > held[gpu]}

    def end(self, outcomes: list[Outcome]) -> None:
        if self._has_begun:
            self._folder.update(lambda now: now.woken(*outcomes))
        self.close()
        self._pod.run(self._gate.open())

    def kill(self) -> None:
        self._runc.kill()
        if self._hold:
            # Pages may be missing, so the threads must not get to run even if that has failed.
            processes.kill_all(self._hold.pids)
        with suppress(OSError):
            self._let_threads_run()

    def _leave_gpu(self, check: Callable[[], None]) -> None:
        steps.begin(Step.SLEEP_GPU, self._limit + self._hooks.time_limit(None))
        config = spec.injected(self._folder, spec.original(self._folder, self._runc.launch.bundle))
        self._hooks.recognise_engine()
        about = self._plan, config, self._init, self._hooks.gpu_sharing()
        if self._hooks.may_release:
            self._has_released = True
            self._hooks.close_nvml()
        # With its cache, which it will want back.
        self._gpu, cuda = gpu_state.survey(*about)
        copied = self._gpu.memory
        check()
        if self._hooks.may_release:
            self._hooks.release_engine()
            copied = gpu_state.survey(*about)[0].memory
        with pause.room_for(self._plan, self._init, copied):
            try:
                gpu_state.leave_gpus(self._plan, self._init, self._gpu, cuda)
            except SnapshotError as failure:
                if failure.reason is Reason.GPU_STUCK:
                    self._runc.kill()
                raise
        self._cuda = cuda

    def _hold_threads(self) -> None:
        began = time.monotonic()
        while True:
            try:
                self._hold = ptrace.Hold(self._init)
            except OSError as error:
                detail = f"its threads could not be held: {printable(str(error))}"
                raise SnapshotError(Reason.UNSUPPORTED, detail) from None
            is_time = self._hold.was_at_rest or time.monotonic() > began + _RESTING
            if is_time and self._pod.run(self._gate.fall_asleep(self._has_released)):
                return
            self._hold.release()
            self._hold = None
            if is_time and time.monotonic() > began + _SETTLING:
                raise Busy("a request has arrived")
            time.sleep(_POLL)

    def _let_threads_run(self) -> None:
        self._pod.run(self._gate.wake())
        if self._hold:
            hold, self._hold = self._hold, None
            hold.release()
        if self._pages:
            self._folder.undone(Undo.PAGES)


def _falling_asleep(now: ContainerState) -> ContainerState:
    if now.phase is not Phase.RUNNING or now.undo:
        raise Busy(f"it is in phase {now.phase.value}")
    return replace(now.moved(Phase.FALLING_ASLEEP), undo=frozenset({Undo.WAKE}))
