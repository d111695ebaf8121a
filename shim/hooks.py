"""The steps in which a workload takes part: its own hooks, and its engine's adapter."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

from warmpod.api.errors import Overdue, SnapshotError, printable
from warmpod.api.events import Reason
from warmpod.api.probes import Probe, Protocol
from warmpod.gpu.sharing import EngineReport
from warmpod.lifecycle.plan import Plan
from warmpod.lifecycle.state import Undo
from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux import processes, procfs
from warmpod.shim import control
from warmpod.shim.agents import Agents, TaskError, TaskTimeout
from warmpod.shim.oci.runc import Runc
from warmpod.snapshot.manifest import Engine

_ENGINE_TIMEOUT = 120
_ENGINE_STEPS = 4
_MAX_SETTINGS = 24
_PROBE_PAUSE = 0.1


class Hooks:
    def __init__(self, folder: StateDir, plan: Plan, runc: Runc, init: int) -> None:
        self._folder, self._container, self._runc, self._init = folder, plan.container, runc, init
        self.agents = Agents(folder, plan, init)
        self.engine: Engine | None = None

    def run(self, name: str, call: Probe | None) -> None:
        if call is None:
            return
        make = self._call_python if call.protocol is Protocol.PYTHON else self._send
        problem, is_timeout = make(call)
        if problem:
            detail = f"warmpod.io/{name} ({call}) failed: {problem}"
            raise (Overdue if is_timeout else SnapshotError)(Reason.HOOK_FAILED, detail)

    def time_limit(self, warmup: Probe | None) -> float:
        """For all the calls before a dump. Each also has a timeout of its own."""
        calls = filter(None, (warmup, self._container.before_capture))
        return sum(call.timeout for call in calls) + _ENGINE_STEPS * _ENGINE_TIMEOUT

    def recognise_engine(self) -> None:
        answers = self._ask_engine("describe")
        if reports := [answers[pid].split("\n") for pid in sorted(answers) if answers[pid]]:
            added = dict.fromkeys(printable(line, 60) for report in reports for line in report[2:])
            name, is_adapted = printable(reports[0][0], 60), len(reports[0]) > 1
            self.engine = Engine(name, is_adapted, tuple(added)[:_MAX_SETTINGS])

    def gpu_sharing(self) -> EngineReport:
        answers: dict[int, str] = {}
        if self._container.gpus:
            # A container that was restored from an older snapshot has agents without this task.
            with suppress(TaskError):
                answers = self.agents.ask("sharing", timeout=_ENGINE_TIMEOUT)
        # Parents first: the engine's front process knows which setting is the cause.
        for pid in processes.tree(self._init):
            if answers.get(pid, "") not in ("", "safe"):
                said = printable(answers[pid].removeprefix("unsafe ").rstrip("."))
                return EngineReport(objection=f"in {procfs.named(pid)}, {said}")
        return EngineReport(frozenset(answers if "safe" in answers.values() else ()))

    @property
    def may_release(self) -> bool:
        """A workload that uses the control directory sees to its engine itself."""
        return bool(self.engine and self.engine.is_adapted and not self._container.control_dir)

    def release_engine(self) -> None:
        assert self.engine
        answers, pids = self._ask_engine("release"), processes.by_inner_pid(self._init)
        released = tuple(inner for inner, pid in pids.items() if answers.get(pid))
        self.engine = msgspec.structs.replace(self.engine, released=released)

    def bring_back(self) -> None:
        self._ask_engine("bring-back")

    @contextmanager
    def prepared(self) -> Iterator[None]:
        """A container leaves its capture by the same steps as it would leave a restore."""
        self._folder.owe(Undo.HOOKS)
        try:
            self.run("before-capture", self._container.before_capture)
            if self.may_release:
                self.release_engine()
            yield
        finally:
            self.resume_source(bool(self.engine and self.engine.is_adapted))

    def resume_source(self, has_engine: bool) -> None:
        state = self._folder.read_state()
        if Undo.THAW in state.undo:
            # It could not answer. The recovery that thaws it will come here again.
            return
        try:
            if not procfs.is_alive(self._init) or state.is_killed:
                return
            if has_engine:
                self._bring_back_or_kill()
            self._release_control()
            if self._container.before_capture:
                self.run("after-restore", self._container.after_restore)
        finally:
            self._folder.undone(Undo.HOOKS)

    def resume_restored(self, engine: Engine | None, pids: dict[int, int]) -> None:
        if engine and engine.released:
            self._ask_engine("bring-back", [pids[inner] for inner in engine.released])
        self._release_control()
        self.run("after-restore", self._container.after_restore)

    def failing_probe(self, deadline: float) -> str:
        """The field of one of the container's probes that does not pass by then, if any."""
        for schedule in self._container.schedules:
            while schedule.probe and (left := deadline - time.monotonic()) > 0:
                limit = min(left, schedule.probe.timeout)
                if not self._send(msgspec.structs.replace(schedule.probe, timeout=limit))[0]:
                    break
                time.sleep(_PROBE_PAUSE)
            else:
                return schedule.field
        return ""

    def _bring_back_or_kill(self) -> None:
        try:
            self.bring_back()
        except SnapshotError as failure:
            # It would pass its probes, and never serve.
            self._runc.kill()
            detail = f"{failure.detail}; the container was killed so that the kubelet restarts it"
            raise SnapshotError(Reason.ENGINE_FAILED, detail) from None

    def _release_control(self) -> None:
        if self._container.control_dir:
            control.release(self._folder, self._init, self._container.control_dir)

    def _ask_engine(self, step: str, only: list[int] | None = None) -> dict[int, str]:
        try:
            return self.agents.ask(step, timeout=_ENGINE_TIMEOUT, only=only)
        except TaskError as error:
            detail = f"the engine adapter's {step} step failed: {error}"
            kind = Overdue if isinstance(error, TaskTimeout) else SnapshotError
            raise kind(Reason.ENGINE_FAILED, detail) from None

    def _call_python(self, call: Probe) -> tuple[str, bool]:
        try:
            if self.agents.ask("call", *call.command, timeout=call.timeout):
                return "", False
        except TaskError as error:
            return str(error), isinstance(error, TaskTimeout)
        return "no Python process that answers has imported that function", False

    def _send(self, call: Probe) -> tuple[str, bool]:
        # These bring asyncio and an HTTP client with them, which most restores do without.
        from warmpod.shim.net.pod_network import PodNetwork
        from warmpod.shim.net.prober import Prober

        with PodNetwork(processes.namespace(self._init, "net")) as pod:
            failure = Prober(pod, self._runc, self._container.addresses).check(call)
        return (failure.why, failure.is_timeout) if failure else ("", False)
