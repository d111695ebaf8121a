"""The worker that puts one container to sleep when it is idle, and wakes it.

It lives as long as the container, whatever happens to the proxy.
"""

import math
import os
import re
import resource
import threading
import time
import traceback
from contextlib import ExitStack, suppress

from warmpod.api.errors import SnapshotError, as_snapshot_error
from warmpod.api.events import Event, Outcome, Reason
from warmpod.api.probes import Protocol
from warmpod.api.units import format_duration
from warmpod.gpu import gpu_state
from warmpod.lifecycle import messages, sleep_calls, steps
from warmpod.lifecycle.channel import to_parent
from warmpod.lifecycle.sleep_calls import SleepCall, SleepStatus
from warmpod.lifecycle.state import Phase
from warmpod.lifecycle.state_dir import StateDir, locked
from warmpod.linux import processes, procfs
from warmpod.shim.net import gate
from warmpod.shim.net.pod_network import PodNetwork
from warmpod.shim.net.prober import Prober
from warmpod.shim.oci.runc import Runc
from warmpod.shim.sleep.activity import COMMAND, Activity
from warmpod.shim.sleep.callers import Callers, SleepOrder
from warmpod.shim.sleep.cycle import Cycle, InUse
from warmpod.shim.sleep.probe_cover import ProbeCover

_TICK, _POLL = 0.5, 0.02
# Seconds between looks at a container that is not ready, and after a sleep has failed.
_UNREADY_PAUSE, _FAILURE_PAUSE = 2, 30
# How long each kind of order waits for the container's work to end.
_PATIENCE = {SleepCall.SLEEP: 30, SleepCall.DRAIN: 1, SleepCall.YIELD: 0}
# A container that has been unused for this long gives way on its GPU at once.
_QUIET = 0.5
_UNINSTALL_PATIENCE = 10
# To list a pod's sockets, the kernel walks the whole node's table, which takes about 10 ms.
_LISTENER_PAUSE = 2
# Until then, that a container is not ready needs no event.
_LONGEST_START = 900


def main(folder: StateDir) -> int:
    if sleep_calls.has_worker(folder) or not (init := Runc(folder).pid()):
        return 0
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with locked(folder.sleep_lock), PodNetwork(processes.namespace(init, "net")) as pod:
        worker = _SleepWorker(folder, init, pod)
        # The proxy may have died meanwhile.
        with suppress(ConnectionError):
            to_parent(messages.Proceed).send(messages.Listening())
        # The container may be removed at any time, and its directory with it.
        with suppress(*procfs.GONE):
            worker.run()
    return 0


class _SleepWorker:
    def __init__(self, folder: StateDir, init: int, pod: PodNetwork) -> None:
        self._folder, self._init, self._pod = folder, init, pod
        self._plan = folder.read_plan()
        container = self._plan.container
        assert container.sleep
        self._sleep, self._node = container.sleep, gate.node_addresses(container.addresses)
        self._prober = Prober(pod, Runc(folder), container.addresses)
        self._callers = Callers(
            self._status, lambda: self._activity.note("a call from kubectl or warmpod")
        )
        # Set by any use. While the container sleeps, that wakes it.
        self._is_wanted = threading.Event()
        self._activity = Activity(
            container, init, pod, self._node, self._is_wanted.set, self._callers.is_probing
        )
        self._awake_since, self._freed_gpus = time.monotonic(), 0
        # Why it may not sleep at all.
        self._obstacle, self._looked_at, self._failed_at = "it is not ready yet", 0.0, -math.inf
        self._has_been_ready = False
        # What its events have said since it last slept.
        self._told: set[str] = set()
        self._deadline = math.inf
        steps.listeners.append(self._note_step)
        threading.Thread(target=self._enforce_deadline, daemon=True).start()
        self._callers.listen(folder)

    def run(self) -> None:
        callers = self._callers
        while procfs.is_alive(self._init) and not (callers.is_leaving and not callers.wakes):
            with callers.changed:
                callers.changed.wait_for(lambda: callers.orders, _TICK)
                order = callers.orders.pop(0) if callers.orders else None
            try:
                if order or self._is_due():
                    self._require_idle(order)
                    self._sleep_once(order)
            except InUse as busy:
                callers.answer(order, str(busy))

    def _status(self) -> SleepStatus:
        callers, activity = self._callers, self._activity
        is_idle = time.monotonic() - activity.last_used > _QUIET + _TICK * activity.is_at_work
        is_visited = callers.wakes or (activity.is_at_work and activity.cause == COMMAND)
        # It may have become ready since the last look, and an order makes the worker look again.
        is_in_doubt = time.monotonic() - self._looked_at > _TICK and not self._has_just_failed()
        is_able = not self._obstacle or is_in_doubt
        return SleepStatus(
            callers.is_awake,
            freed_gpus=self._freed_gpus,
            last_used=activity.last_used,
            is_leaving=callers.is_leaving,
            init=self._init,
            awake_since=self._awake_since,
            is_idle=is_idle,
            may_sleep=is_able and not (is_visited or callers.is_leaving),
            kept_awake_by=self._obstacle or activity.cause,
        )

    def _is_due(self) -> bool:
        activity, now = self._activity, time.monotonic()
        activity.sample()
        if self._obstacle and now >= self._looked_at + _UNREADY_PAUSE:
            # Idleness is counted from when it could first have slept.
            activity.last_used = max(activity.last_used, now)
            self._look_for_obstacle()
        allowed = self._sleep.after if self._has_been_ready else _LONGEST_START
        if activity.last_used > self._awake_since + allowed and not self._has_just_failed():
            self._tell_why_awake(self._obstacle or activity.cause)
        # Without a proxy nobody would answer its command probes, so it stays awake.
        may_sleep = self._callers.watchers and not self._obstacle
        return bool(may_sleep) and now >= activity.last_used + self._sleep.after

    def _look_for_obstacle(self) -> None:
        if not self._has_just_failed():
            self._obstacle, self._looked_at = self._unready(), time.monotonic()
        if not (self._obstacle or self._has_been_ready):
            self._has_been_ready, self._awake_since = True, time.monotonic()

    def _has_just_failed(self) -> bool:
        return time.monotonic() < self._failed_at + _FAILURE_PAUSE

    def _unready(self) -> str:
        """Its probes will be answered with success, so they must pass now."""
        container, state = self._plan.container, self._folder.read_state()
        if state.phase is not Phase.RUNNING or state.is_starting_on_gpu:
            return "it is still starting, or being captured"
        if container.ready_ports and self._pod.tcp_listeners().isdisjoint(container.ready_ports):
            return f"nothing listens on port {container.ready_ports[0]}"
        probes = {container.ready, *(schedule.probe for schedule in container.schedules)}
        for probe in filter(None, probes):
            if probe.protocol not in (Protocol.PORT, Protocol.CONTROL_DIR):
                with self._callers.probing():
                    failure = self._prober.check(probe)
                if failure:
                    return f"{probe} does not pass: {failure.why}"
        return ""

    def _tell_why_awake(self, cause: str) -> None:
        """Once for each kind of cause, whatever its ports and addresses."""
        kind = re.split(r"[\d:]", cause)[0]
        if kind and kind not in self._told:
            self._told.add(kind)
            self._report(Outcome(Event.KEPT_AWAKE, f"It stays awake. Cause: {cause}"))

    def _report(self, outcome: Outcome) -> None:
        self._folder.update(lambda now: now.reporting(outcome))

    def _require_idle(self, order: SleepOrder | None) -> None:
        activity, call = self._activity, order.call if order else None
        used_before = activity.last_used
        if call is SleepCall.SLEEP:
            self._failed_at = -math.inf
        # A busy container may be slow to answer a probe, and must give way all the same.
        if call is not SleepCall.DRAIN or self._obstacle:
            self._look_for_obstacle()
        if self._obstacle:
            raise InUse(self._obstacle)
        deadline = time.monotonic() + (_PATIENCE[call] if call else 0)
        while (work := activity.sample() or self._gpu_work()) and time.monotonic() < deadline:
            time.sleep(_POLL)
        # A container that has had its turn gives way at its next CUDA call, and queues again.
        if work and (call is not SleepCall.DRAIN or work == COMMAND):
            raise InUse(work)
        self._pod.run(activity.listen())
        self._is_wanted.clear()
        if call in (None, SleepCall.YIELD) and activity.last_used > used_before:
            raise InUse(activity.cause)

    def _gpu_work(self) -> str:
        # If NVML does not answer, the sleep itself will fail, and say so.
        with suppress(SnapshotError):
            if gpu_state.is_computing(self._plan, self._init):
                self._activity.note("it computes on its GPU")
                return self._activity.cause
        return ""

    def _sleep_once(self, order: SleepOrder | None) -> None:
        callers = self._callers
        with callers.changed:
            callers.changed.wait_for(lambda: not callers.probes, _PATIENCE[SleepCall.SLEEP])
            if callers.wakes or callers.probes or callers.is_leaving:
                raise InUse(COMMAND)
            callers.is_awake = False
        cycle, outcomes, problem = Cycle(self._folder, self._plan, self._init), [], ""
        with ExitStack() as covered:
            try:
                cycle.begin()
                probed = self._cover_probes(covered)
                self._fall_asleep(cycle, order)
                self._stay_asleep(cycle, probed)
            except InUse as busy:
                problem = str(busy)
            except Exception as error:  # noqa: BLE001 - it stays awake, and the cause is reported
                problem = self._note_failure(error)
            try:
                woke = cycle.wake(self._activity.cause, self._patience)
                outcomes += [woke] if woke and not self._has_exited() else []
            except Exception as error:  # noqa: BLE001 - it must not stay Ready and unable to serve
                if not self._has_exited():
                    outcomes.append(_explained(error).outcome(Event.WAKE_FAILED))
                cycle.kill()
                callers.is_leaving = True
            cycle.end(outcomes)
        self._activity.restart_cpu_meter()
        self._activity.note(self._activity.cause)
        self._deadline, self._awake_since, self._freed_gpus = math.inf, time.monotonic(), 0
        with callers.changing():
            callers.is_awake = True
        callers.answer(order, problem)

    def _cover_probes(self, covered: ExitStack) -> set[int]:
        """Returns the probed ports."""
        sockets, traffic = self._activity.sockets(), self._activity.traffic
        probes = tuple(probe for probe in self._sleep.probes if (probe.port, 0) in sockets.own)
        if probes:
            cover = ProbeCover(probes, self._plan.container.addresses, self._node)
            covered.callback(setattr, traffic, "probers", None)
            covered.callback(lambda: self._pod.run(cover.end()))
            self._pod.run(cover.begin(self._pod.namespace))
            traffic.probers = cover.probers
        own = {local for local, remote in sockets.own if not remote and local in sockets.served}
        return {probe.port for probe in probes} or own

    def _fall_asleep(self, cycle: Cycle, order: SleepOrder | None) -> None:
        call = order.call if order else None
        gives_way = call in (SleepCall.YIELD, SleepCall.DRAIN)

        def require_unwanted() -> None:
            if self._is_wanted.is_set():
                raise InUse(self._activity.cause)

        cycle.leave_gpu(
            (lambda: None) if call in (SleepCall.DRAIN, SleepCall.SLEEP) else require_unwanted
        )
        self._freed_gpus = cycle.freed_gpus
        if gives_way:
            self._callers.answer(order)
        try:
            # It is then asleep for a moment, and wakes.
            with suppress(InUse):
                cycle.save(require_unwanted, self._activity.note)
            self._told.clear()
        except (SnapshotError, OSError) as error:
            # Its GPU has been promised to another, so it sleeps on in RAM.
            if not gives_way:
                raise
            self._complain(_explained(error))
        if gives_way:
            cycle.announce("to make room on its GPU")
        else:
            idle = f"after {format_duration(self._sleep.after)} without use"
            cycle.announce("on demand" if call else idle)
        self._callers.answer(order)

    def _stay_asleep(self, cycle: Cycle, probed: set[int]) -> None:
        callers = self._callers
        self._activity.restart_cpu_meter()
        with callers.changing():
            for order in callers.orders:
                order.problem = "" if order.call is SleepCall.SLEEP else "it is not awake"
            callers.orders.clear()
        next_look = time.monotonic() + _LISTENER_PAUSE
        while not self._is_wanted.wait(_TICK) and procfs.is_alive(self._init):
            # The server may have crashed below a shell, and its probes must then fail.
            if time.monotonic() >= next_look:
                next_look = time.monotonic() + _LISTENER_PAUSE
                if closed := probed - self._pod.tcp_listeners():
                    self._activity.note(f"nothing listens on port {min(closed)} any more")
            self._activity.sample(ours=cycle.guard)
            if cause := cycle.reason_to_wake():
                self._activity.note(cause)

    def _patience(self) -> float:
        if not procfs.is_alive(self._init):
            return 0
        usual = self._plan.settings.sleep.wake_timeout
        return min(usual, _UNINSTALL_PATIENCE) if self._callers.is_uninstalling else usual

    def _has_exited(self) -> bool:
        """By itself, or because it was stopped."""
        return procfs.is_exiting(self._init) and not self._folder.read_state().is_killed

    def _note_failure(self, error: Exception) -> str:
        if self._has_exited():
            return "it has exited"
        failure = _explained(error)
        self._obstacle = f"its last sleep has failed: {failure.detail}"
        self._failed_at = time.monotonic()
        self._complain(failure)
        return failure.detail

    def _complain(self, failure: SnapshotError) -> None:
        if failure.reason.value not in self._told:
            self._told.add(failure.reason.value)
            self._report(failure.outcome(Event.NOT_ASLEEP))

    def _note_step(self, _: steps.Step, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds if seconds else self._deadline

    def _enforce_deadline(self) -> None:
        """The supervisor then recovers the container, as after any death of this process."""
        while time.monotonic() < self._deadline:
            time.sleep(messages.HEARTBEAT)
        os._exit(1)


def _explained(error: Exception) -> SnapshotError:
    failure = as_snapshot_error(error)
    if failure.reason is Reason.INTERNAL_ERROR:
        traceback.print_exc()
    return failure
