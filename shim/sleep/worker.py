"""The worker that puts one container to sleep when it is idle, and wakes it.

It lives as long as the container, whatever happens to the proxy.
"""

import math
import os
import resource
import signal
import threading
import time
import traceback
from contextlib import suppress

from warmpod.api.errors import SnapshotError, as_snapshot_error
from warmpod.api.events import Event, Outcome, Reason
from warmpod.api.probes import Probe, Protocol
from warmpod.api.units import format_duration
from warmpod.lifecycle import messages, sleep_calls, steps
from warmpod.lifecycle.channel import to_parent
from warmpod.lifecycle.sleep_calls import Call
from warmpod.lifecycle.state import Phase
from warmpod.lifecycle.state_dir import StateDir, locked
from warmpod.linux import cgroups, processes, procfs
from warmpod.shim.net import gate as capture_gate
from warmpod.shim.net.pod_network import PodNetwork
from warmpod.shim.net.prober import Prober
from warmpod.shim.oci.runc import Runc
from warmpod.shim.sleep.callers import Callers, Order
from warmpod.shim.sleep.cycle import Busy, Cycle
from warmpod.shim.sleep.gate import Gate

_TICK, _POLL = 0.5, 0.01
# Seconds between looks at a container that is not ready, and after a sleep has failed.
_UNREADY_PAUSE, _FAILURE_PAUSE = 2, 30
_DRAIN = 30
# How long a container that is asked for its GPU waits for a probe in flight.
_PROBE_TIME = 0.1
_UNINSTALL_PATIENCE = 10
# Whoever stops a container without the proxy sends one of these.
_STOP_SIGNALS = sum(1 << (n - 1) for n in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT))


def main(folder: StateDir) -> int:
    if sleep_calls.has_worker(folder) or not (init := Runc(folder).pid()):
        return 0
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with locked(folder.sleep_lock), PodNetwork(processes.namespace(init, "net")) as pod:
        worker = _Worker(folder, init, pod)
        with suppress(ConnectionError):
            to_parent(messages.Proceed).send(messages.Listening())
        # The container may be removed at any time, and its directory with it.
        with suppress(*procfs.GONE):
            worker.run()
    return 0


class _Worker:
    def __init__(self, folder: StateDir, init: int, pod: PodNetwork) -> None:
        self._folder, self._init, self._pod = folder, init, pod
        self._plan = plan = folder.read_plan()
        assert plan.container.sleep
        self._sleep, addresses = plan.container.sleep, plan.container.addresses
        self._prober = Prober(pod, Runc(folder), addresses)
        self._callers = Callers(folder, self._last_used)
        node = capture_gate.node_addresses(addresses)

        async def make() -> Gate:
            return Gate(self._sleep, init, addresses, node, self._callers.want)

        self._gate = pod.run(make())
        self._callers.traffic = self._gate.traffic
        self._is_ready, self._next_look, self._failed_at = False, 0.0, -math.inf
        self._complaint, self._deadline, self._quiet_since = "", math.inf, time.monotonic()
        steps.listeners.append(self._note_step)
        threading.Thread(target=self._enforce_deadline, daemon=True).start()
        self._callers.listen()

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
            except Busy as busy:
                callers.answer(order, str(busy))

    def _last_used(self) -> float:
        return self._pod.run(self._gate.last_used())

    def _is_due(self) -> bool:
        """Without a proxy nobody would answer its command probes, so it stays awake."""
        if (now := time.monotonic()) < self._next_look or not self._callers.watchers:
            return False
        used = self._last_used()
        if not self._is_ready:
            self._next_look, self._is_ready = now + _UNREADY_PAUSE, not self._unready()
            self._quiet_since = now
            return False
        self._next_look = max(used, self._quiet_since, self._callers.woken_at) + self._sleep.after
        return now >= max(self._next_look, self._failed_at + _FAILURE_PAUSE)

    def _unready(self) -> str:
        """Its probes will be answered with success, so they must pass now."""
        container, ports = self._plan.container, self._gate.traffic.ports
        if (phase := self._folder.read_state().phase) is not Phase.RUNNING:
            return f"it is in phase {phase.value}"
        if not ports or (container.ready_ports and not set(ports) & set(container.ready_ports)):
            return "it listens on no TCP port"
        probes = {container.ready, *(schedule.probe for schedule in container.schedules)}
        for probe in filter(None, probes):
            is_sent = probe.protocol not in (Protocol.PORT, Protocol.CONTROL_DIR)
            if is_sent and (failure := self._check(probe)):
                return f"{probe} does not pass: {failure}"
        return ""

    def _check(self, probe: Probe) -> str:
        with self._callers.excusing():
            failure = self._prober.check(probe)
        return failure.why if failure else ""

    def _require_idle(self, order: Order | None) -> None:
        is_patient = order and order.call is not Call.YIELD
        if is_patient:
            # It brings the list of ports up to date. So does `in_flight`, for the others.
            self._last_used()
        elif order:
            self._let_probes_end(_PROBE_TIME)
        if not is_patient and (busy := self._pod.run(self._gate.in_flight())):
            raise Busy(busy)
        has_failed = time.monotonic() < self._failed_at + _FAILURE_PAUSE
        if has_failed and order and order.call is not Call.SLEEP:
            raise Busy("its last sleep has failed")
        if not self._callers.probes and self._has_visitor():
            self._quiet_since = time.monotonic()
            raise Busy("a command is running in it")
        if why := self._unready():
            self._is_ready = False
            raise Busy(why)
        if not is_patient:
            self._let_probes_end(_TICK)

    def _let_probes_end(self, seconds: float) -> None:
        """A probe's connection counts as in flight until the server closes it."""
        used, deadline = self._last_used(), time.monotonic() + seconds
        while self._pod.run(self._gate.in_flight()) and time.monotonic() < deadline:
            time.sleep(_POLL)
        if self._last_used() > used:
            raise Busy("a request has arrived")

    def _has_visitor(self) -> bool:
        """`kubectl exec` starts a process that is no descendant of the container's first."""
        return any(
            map(procfs.is_alive, cgroups.members(self._init) - {*processes.tree(self._init)})
        )

    def _sleep_once(self, order: Order | None) -> None:
        callers = self._callers
        with callers.changed:
            callers.changed.wait_for(lambda: not callers.probes, _DRAIN if order else _TICK)
            if callers.wakes or callers.probes or callers.is_leaving:
                raise Busy("a command is running in it")
            callers.is_awake = callers.is_wanted = False
        cycle, outcomes = Cycle(self._folder, self._plan, self._init, self._pod, self._gate), []
        problem = ""
        try:
            self._fall_asleep(cycle, order)
            self._stay_asleep(cycle)
        except Busy as busy:
            problem = str(busy)
        except Exception as error:  # noqa: BLE001 - it stays awake, and the cause is reported
            failure = _explained(error)
            problem, self._failed_at = failure.detail, time.monotonic()
            outcomes += self._complain(failure)
        try:
            outcomes += filter(None, [cycle.wake(self._patience)])
        except Exception as error:  # noqa: BLE001 - it must not be left Ready and unable to serve
            cycle.kill()
            outcomes.append(_explained(error).outcome(Event.WAKE_FAILED))
            callers.is_leaving = True
        cycle.end(outcomes)
        self._deadline, self._quiet_since = math.inf, time.monotonic()
        with callers.changing():
            callers.is_awake, callers.freed_gpus = True, 0
        callers.answer(order, problem)

    def _fall_asleep(self, cycle: Cycle, order: Order | None) -> None:
        callers, call = self._callers, order.call if order else None
        is_patient = call in (Call.DRAIN, Call.SLEEP)

        def require_unwanted() -> None:
            if callers.is_wanted or callers.wakes:
                raise Busy("a request has arrived")

        patience = _DRAIN if is_patient else _PROBE_TIME if call else 0
        cycle.stop(patience, (lambda: None) if is_patient else require_unwanted)
        callers.freed_gpus = cycle.freed_gpus
        if call in (Call.YIELD, Call.DRAIN):
            callers.answer(order)
        try:
            with suppress(Busy):
                cycle.save(require_unwanted)
            self._complaint = ""
        except (SnapshotError, OSError) as error:
            # Its GPU has been promised to another, so it sleeps on in RAM.
            if call not in (Call.YIELD, Call.DRAIN) or self._folder.read_state().is_killed:
                raise
            if told := self._complain(_explained(error)):
                self._folder.update(lambda now: now.reporting(told[0]))
        idle = f"after {format_duration(self._sleep.after)} without a request"
        cycle.announce(
            "on demand" if call is Call.SLEEP else "to make room on its GPU" if call else idle
        )
        callers.answer(order)

    def _stay_asleep(self, cycle: Cycle) -> None:
        callers = self._callers
        while True:
            with callers.changed:
                for order in callers.orders:
                    order.problem = "" if order.call is Call.SLEEP else "it is not awake"
                callers.orders.clear()
                callers.changed.notify_all()
                if callers.changed.wait_for(lambda: callers.is_wanted or callers.wakes, _TICK):
                    return
            pending = int(procfs.status(self._init).get("ShdPnd", "0"), 16)
            if pending & _STOP_SIGNALS or cycle.has_lost_any() or self._has_visitor():
                return

    def _patience(self) -> float:
        usual = self._plan.settings.sleep.wake_timeout
        return min(usual, _UNINSTALL_PATIENCE) if self._callers.is_uninstalling else usual

    def _complain(self, failure: SnapshotError) -> list[Outcome]:
        """Once for each cause in a row."""
        is_new, self._complaint = failure.reason.value != self._complaint, failure.reason.value
        return [failure.outcome(Event.NOT_ASLEEP)] if is_new else []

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
