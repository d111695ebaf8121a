"""The steps in which a workload takes part: its own hooks, and its engine's adapter."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from warmpod.api.errors import Overdue, SnapshotError, printable
from warmpod.api.events import Reason
from warmpod.api.probes import Probe, Protocol
from warmpod.api.units import format_size
from warmpod.gpu.sharing import EngineReport
from warmpod.lifecycle.plan import Plan
from warmpod.lifecycle.state import Undo, replace
from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux import processes, procfs
from warmpod.shim.oci.runc import Runc
from warmpod.shim.workload import control
from warmpod.shim.workload.agents import Agents, TaskError, TaskTimeout, has_agent
from warmpod.snapshot.answers import MAX_BYTES
from warmpod.snapshot.manifest import Engine

_ENGINE_TIMEOUT = 120
_ENGINE_STEPS = 7
_MAX_SETTINGS = 24
_PROBE_PAUSE = 0.1


class AnswerDeclined(SnapshotError):
    """The engine cannot be asked for its answer now."""


class Hooks:
    def __init__(self, folder: StateDir, plan: Plan, runc: Runc, init: int) -> None:
        self._folder, self._container, self._runc, self._init = folder, plan.container, runc, init
        self.agents = Agents(folder, plan, init)
        self.engine: Engine | None = None

    def run(self, name: str, call: Probe | None, answer: bytearray | None = None) -> None:
        if call is None:
            return
        make = self._call_python if call.protocol is Protocol.PYTHON else self._send
        problem, is_timeout = make(call, answer)
        if answer and len(answer) > MAX_BYTES:
            problem, is_timeout = f"its answer is larger than {format_size(MAX_BYTES)}", False
        if problem:
            detail = f"warmpod.io/{name} ({call}) failed: {problem}"
            raise (Overdue if is_timeout else SnapshotError)(Reason.HOOK_FAILED, detail)

    def answer(self) -> str:
        """To the hook in warmpod.io/verify."""
        answer = bytearray()
        self.run("verify", self._container.verify, answer)
        return answer.decode(errors="backslashreplace")

    def engines_answer(
        self, has_served: bool, only: tuple[int, ...] = ()
    ) -> tuple[str, tuple[int, ...]]:
        """With the processes that gave it. Those and `only` are the container's own pids."""
        pids = processes.by_inner_pid(self._init)
        asked = [pids[inner] for inner in only if inner in pids] or None
        found = self._ask_engine("answer", asked, "has-served" if has_served else "fresh")
        texts = {inner: found[pid] for inner, pid in sorted(pids.items()) if found.get(pid)}
        for text in texts.values() or ["declined warmpod did not find its server"]:
            if text.startswith("declined "):
                why = printable(text.removeprefix("declined "))
                raise AnswerDeclined(
                    Reason.ENGINE_FAILED, f"the engine could not be asked, as {why}"
                )
        return "\n".join(texts.values()), tuple(texts)

    def time_limit(self, warmup: Probe | None) -> float:
        """For all the calls before a dump. Each also has a timeout of its own."""
        container = self._container
        calls = filter(None, (warmup, container.verify, container.verify, container.before_capture))
        return sum(call.timeout for call in calls) + _ENGINE_STEPS * _ENGINE_TIMEOUT

    def recognise_engine(self) -> None:
        answers = self._ask_engine("describe")
        reports = [answers[pid].split("\n") for pid in sorted(answers) if answers[pid]]
        if not reports:
            return
        added = dict.fromkeys(printable(line, 60) for report in reports for line in report[2:])
        name, state = printable(reports[0][0], 60), reports[0][1:2]
        settings = tuple(added)[:_MAX_SETTINGS]
        self.engine = Engine(name, bool(state), settings, is_newer=state == ["newer"])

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

    def close_nvml(self) -> None:
        if self.engine and self.engine.is_adapted and self._container.gpus:
            # A container that was restored from an older snapshot has agents without this task.
            # If NVML stays open, the survey says so.
            with suppress(TaskError):
                answers = self.agents.ask("close-nvml", timeout=_ENGINE_TIMEOUT)
                self.engine = replace(self.engine, closed_nvml=self._who_answered(answers))

    def release_engine(self) -> None:
        assert self.engine
        answers = self._ask_engine("release")
        self.engine = replace(self.engine, released=self._who_answered(answers))

    def _who_answered(self, answers: dict[int, str]) -> tuple[int, ...]:
        pids = processes.by_inner_pid(self._init)
        return tuple(inner for inner, pid in pids.items() if answers.get(pid))

    def bring_back(self) -> None:
        self._ask_engine("bring-back")

    def hold_requests(self) -> set[str]:
        """Have new requests wait in the engine, and those in flight end. Returns the answers."""
        answers = self._ask_engine("hold")
        return {*answers.values(), *(["silent"] if self.agents.has_silent else [])}

    def resume_after_sleep(self) -> None:
        """In two steps, because one API server brings the engine back for all."""
        for step in ("bring-back", "let-in"):
            # One that has answered before may now be busy, and must not be passed over.
            self._ask_engine(step, list(filter(has_agent, self.agents.heard)) or None)

    @contextmanager
    def prepared(self, keeps_cache: bool = False) -> Iterator[None]:
        """A container leaves its capture by the same steps as it would leave a restore."""
        self._folder.owe(Undo.HOOKS)
        try:
            self.run("before-capture", self._container.before_capture)
            self.close_nvml()
            if self.may_release and not keeps_cache:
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
        owing = {*engine.released, *engine.closed_nvml} if engine else ()
        if owing:
            self._ask_engine("bring-back", [pids[inner] for inner in owing])
        self._release_control()
        self.run("after-restore", self._container.after_restore)

    def failing_probe(self, deadline: float) -> str:
        """The field of one of the container's probes that does not pass by then, if any."""
        for schedule in self._container.schedules:
            while schedule.probe and (left := deadline - time.monotonic()) > 0:
                limit = min(left, schedule.probe.timeout)
                if not self._send(replace(schedule.probe, timeout=limit))[0]:
                    break
                time.sleep(_PROBE_PAUSE)
            else:
                return schedule.field
        return ""

    def kill(self, failure: SnapshotError) -> NoReturn:
        self._runc.kill()
        detail = f"{failure.detail}; the container was killed so that the kubelet restarts it"
        raise SnapshotError(failure.reason, detail) from None

    def _bring_back_or_kill(self) -> None:
        try:
            self.bring_back()
        except SnapshotError as failure:
            # It would pass its probes, and never serve.
            self.kill(failure)

    def _release_control(self) -> None:
        if self._container.control_dir:
            control.release(self._folder, self._init, self._container.control_dir)

    def _ask_engine(
        self, step: str, only: list[int] | None = None, *arguments: str
    ) -> dict[int, str]:
        try:
            return self.agents.ask(step, *arguments, timeout=_ENGINE_TIMEOUT, only=only)
        except TaskError as error:
            detail = f"the engine adapter's {step} step failed: {error}"
            kind = Overdue if isinstance(error, TaskTimeout) else SnapshotError
            raise kind(Reason.ENGINE_FAILED, detail) from None

    def _call_python(self, call: Probe, answer: bytearray | None) -> tuple[str, bool]:
        task = "call" if answer is None else "call-for-answer"
        try:
            results = self.agents.ask(task, *call.command, timeout=call.timeout)
        except TaskError as error:
            return str(error), isinstance(error, TaskTimeout)
        if not results:
            return "no Python process that answers has imported that function", False
        if answer is not None:
            # One line for each process, in an order that a restored pod has too.
            pids = sorted(processes.by_inner_pid(self._init).items())
            answer += "\n".join(results[pid] for _, pid in pids if pid in results).encode()
        return "", False

    def _send(self, call: Probe, answer: bytearray | None = None) -> tuple[str, bool]:
        # These bring asyncio and an HTTP client with them, which most restores do without.
        from warmpod.shim.net.pod_network import PodNetwork
        from warmpod.shim.net.prober import Prober

        with PodNetwork(processes.namespace(self._init, "net")) as pod:
            failure = Prober(pod, self._runc, self._container.addresses).check(call, answer)
        return (failure.why, failure.is_timeout) if failure else ("", False)
