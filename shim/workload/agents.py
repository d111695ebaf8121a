"""The node's side of warmpod/guest/warmpod_agent.py."""

import marshal
import os
import re
import select
import socket
import struct
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

import msgspec

from warmpod.api.errors import Overdue, SnapshotError, printable
from warmpod.api.events import Reason
from warmpod.lifecycle.plan import CapturePlan, Plan, RestorePlan
from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux import atomicfile, processes, procfs, syscalls
from warmpod.snapshot import guest_files

# The agent spells these too: it can import nothing of ours.
SIGNAL = 61
MARK = "agent.mark"
ORDERS = "agent.orders"
ANSWERS = "agent.sock"
MAX_ANSWER = 60_000
SOURCE = "agent.source"
WAITING = "agent.waiting"
TOO_MANY = "/"
TOKEN = "a token"
IDENTITY = "identity.json"

_OLDEST_MARSHAL = 2
# One whose main thread never returns to Python cannot answer.
_CAPTURE_WAIT = 10
_RESTORE_WAIT = 30
# gunicorn waits up to 0.1 s between two workers.
_BETWEEN_ROUNDS, _MOST_ROUNDS = 0.15, 30
# A task that has timed out goes on, and can answer at any time.
_TASK_ANSWER = re.compile("[0-9a-f]{8} (begun|done|failed|absent)")


class TaskError(Exception):
    pass


class TaskTimeout(TaskError):
    pass


def prepare(folder: StateDir, plan: Plan) -> None:
    """Fill the folder that the container sees, read-only, at /.warmpod."""
    modules = os.path.join(folder.guest, "python")
    for path in (folder.guest, modules):
        os.makedirs(path, exist_ok=True)
        os.chmod(path, 0o755)
    files = {
        **{f"python/{name}": code for name, code in guest_files.modules().items()},
        MARK: b"\n",
        IDENTITY: msgspec.json.encode(_identity(plan)),
    }
    for name, data in files.items():
        atomicfile.write_bytes(os.path.join(folder.guest, name), data, 0o444)
    _write_orders(folder, plan)
    tell_of_source(folder, {}, {})


def tell_of_source(
    folder: StateDir, variables: dict[str, str], socket_owners: dict[int, tuple[int, int]]
) -> None:
    """For the agents of a restored container, and of the processes that it starts later."""
    data = marshal.dumps(
        {"environment": variables, "socket_owners": socket_owners}, _OLDEST_MARSHAL
    )
    atomicfile.write_bytes(os.path.join(folder.guest, SOURCE), data, 0o444)


def _identity(plan: Plan) -> dict[str, object]:
    return {"restored": isinstance(plan, RestorePlan), "environment": plan.container.identity}


def telling_values(plan: CapturePlan) -> dict[str, str]:
    """The pod's names and addresses that no other text would hold by chance, by their variable."""
    values = {name: plan.container.identity[name] for name in plan.capture.downward_env}
    return {
        name: value
        for name, value in values.items()
        if len(value) > 4 and (value.count("-") > 1 or any(map(str.isdigit, value)))
    }


def _write_orders(folder: StateDir, plan: Plan, **more: object) -> None:
    orders = {**_identity(plan), "has_gpus": bool(plan.container.gpus), **more}
    is_save = isinstance(plan, CapturePlan) and plan.save is not None
    orders["is_same_program"] = is_save or (isinstance(plan, RestorePlan) and plan.is_resume)
    if isinstance(plan, CapturePlan) and not is_save:
        capture = plan.capture
        orders["watched"] = capture.downward_env + capture.recurring_env + capture.service_env
        orders["addresses"] = plan.container.addresses
        orders["telling"] = telling_values(plan)
    data = marshal.dumps(orders, _OLDEST_MARSHAL)
    atomicfile.write_bytes(os.path.join(folder.guest, ORDERS), data, 0o444)


class Agents:
    """The agents that run in one container."""

    def __init__(self, folder: StateDir, plan: Plan, init: int) -> None:
        self._folder, self._plan, self._init = folder, plan, init
        self._silent: set[int] = set()
        # The processes that have begun a task.
        self.heard: set[int] = set()
        # Found by the rehearsal: agents that run hooks, but will not take another identity.
        self.spent: set[int] = set()

    @property
    def has_silent(self) -> bool:
        return bool(self._silent)

    def rehearse(self) -> dict[int, dict[str, str]]:
        """The processes whose agent will answer in a restored pod.

        With each, the variables that it took the pod's identity from, and where it did so.
        """
        reached, asked, before = dict[int, dict[str, str]](), set[int](), [self._init]
        # A server is often ready with its first worker, while it still starts the others.
        for _ in range(_MOST_ROUNDS):
            now = processes.tree(self._init)
            new = [pid for pid in self._candidates() if pid not in asked]
            asked.update(new)
            reached |= self._rehearse(new) if new else {}
            if len(now) == 1 or (set(now) <= set(before) and not new):
                break
            before = now
            time.sleep(_BETWEEN_ROUNDS)
        return reached

    def _rehearse(self, candidates: list[int]) -> dict[int, dict[str, str]]:
        with self._listening() as line, self._ordered(rehearsal=os.urandom(4).hex()):
            _signal_main_threads(candidates)
            # A restore repeats its signal, so an answer to that can still be on its way.
            answers = _identity_answers(line, candidates, _CAPTURE_WAIT, late="renewed")
        lines = {pid: answer.split("\n") for pid, answer in answers.items()}
        # An earlier release's agent says "ok" to everything. It takes one new identity only.
        if self._folder.read_state().restored_at:
            self.spent |= {pid for pid, (state, *_) in lines.items() if state == "ok"}
        return {
            pid: dict(read.partition("=")[::2] for read in reads)
            for pid, (state, *reads) in lines.items()
            if state in ("ready", "ok")
        }

    @contextmanager
    def told(self, pids: list[int]) -> Iterator[None]:
        """Signal the stopped processes. The block lets them run, and their answers are awaited."""
        self._silent = set(processes.tree(self._init)) - set(pids)
        with self._listening() as line:
            _signal_main_threads(pids)
            yield
            answers = _identity_answers(line, pids, _RESTORE_WAIT)
        for pid in pids:
            # A helper that has since exited, or become another program, needs no identity of ours.
            if pid not in answers and not has_agent(pid):
                continue
            if (answer := answers.get(pid, "it did not answer")) not in ("renewed", "ok"):
                detail = f"a Python process did not take its new identity: {printable(answer)}"
                raise (SnapshotError if pid in answers else Overdue)(Reason.RESTORE_FAILED, detail)

    def ask(self, *words: str, timeout: float, only: Iterable[int] | None = None) -> dict[int, str]:
        """Give the agents a task. Returns the result from each process that it concerned.

        A process that does not take it up is passed over, unless `only` names it.
        """
        task, started = os.urandom(4).hex(), time.monotonic()
        unheard = set(self._candidates() if only is None else only)
        # A container that started cold has no agent, and no folder to listen in.
        if not unheard:
            return {}
        working: set[int] = set()
        results: dict[int, str] = {}
        failures = []
        with self._listening() as line, self._ordered(task=(task, *words)):
            _signal_main_threads(unheard)
            for pid, answer in _answers(line, unheard):
                heard, state, text = (*answer.split(" ", 2), "", "")[:3]
                if heard == task and pid in unheard | working:
                    unheard.discard(pid)
                    working.discard(pid)
                    if state == "begun":
                        working.add(pid)
                        self.heard.add(pid)
                    elif state == "done":
                        results[pid] = text
                    elif state == "failed":
                        failures.append(printable(text))
                waited = time.monotonic() - started
                if only is None and waited > min(_CAPTURE_WAIT, timeout):
                    self._silent |= unheard
                    unheard.clear()
                if not unheard and not working:
                    break
                # Not on an answer: that of a process which has just exited may be next in line.
                if not pid and not all(map(procfs.is_alive, working)):
                    raise TaskError("the process exited")
                if waited > timeout:
                    raise TaskTimeout(f"no answer within {timeout:g} s")
        if failures:
            raise TaskError(failures[0])
        return results

    def misses(self, command: list[str], others: list[int]) -> frozenset[str] | None:
        """The names that the container has looked for in vain, or None if that is not known.

        It is known if its command started Python itself, and no process in `others` is at work.
        """
        with suppress(TaskError, *procfs.GONE):
            answers = self.ask("misses", timeout=_CAPTURE_WAIT)
            words = atomicfile.read_text(f"/proc/{self._init}/cmdline").split("\0")[:-1]
            program, *arguments = words[-len(command) :] or [""]
            is_direct = os.path.basename(program) == os.path.basename(command[0])
            is_direct = is_direct and arguments == command[1:] and self._init in answers
            if is_direct and not others and TOO_MANY not in answers.values():
                return frozenset(name for text in answers.values() for name in text.split("/"))
        return None

    def _candidates(self) -> list[int]:
        pids = processes.tree(self._init)
        return [pid for pid in pids if pid not in self._silent and has_agent(pid)]

    @contextmanager
    def _ordered(self, **more: object) -> Iterator[None]:
        _write_orders(self._folder, self._plan, **more)
        try:
            yield
        finally:
            _write_orders(self._folder, self._plan)

    @contextmanager
    def waiting_requests(self) -> Iterator[Callable[[], bool]]:
        """Yields what tells whether an engine has held a request back since the block began."""
        with self._listening(WAITING) as line:
            poll = select.poll()
            poll.register(line, select.POLLIN)
            yield lambda: bool(poll.poll(0))

    @contextmanager
    def _listening(self, name: str = ANSWERS) -> Iterator[socket.socket]:
        path = os.path.join(self._folder.guest, name)
        # A capture that was killed has left its own.
        atomicfile.remove(path)
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line:
            line.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            with syscalls.short_path(path) as short:
                line.bind(short)
            try:
                os.chmod(path, 0o666)
                yield line
            finally:
                os.unlink(path)


def has_agent(pid: int) -> bool:
    """The signal would kill any other process."""
    caught = int(procfs.status(pid).get("SigCgt", "0"), 16)
    with suppress(FileNotFoundError, ProcessLookupError):
        mark = f" {guest_files.MOUNT}/{MARK}\n".encode()
        return bool(caught >> (SIGNAL - 1) & 1) and mark in atomicfile.read_bytes(
            f"/proc/{pid}/maps"
        )
    return False


def _signal_main_threads(pids: Iterable[int]) -> None:
    """Python runs handlers there alone, and only a signal to that thread interrupts its wait."""
    for pid in pids:
        with suppress(ProcessLookupError):
            syscalls.call("tgkill", pid, pid, SIGNAL)


def _identity_answers(
    line: socket.socket, pids: list[int], seconds: float, late: str | None = None
) -> dict[int, str]:
    answers, unheard, deadline = {}, set(pids), time.monotonic() + seconds
    for pid, answer in _answers(line, unheard):
        if pid in unheard and answer != late and not _TASK_ANSWER.match(answer):
            unheard.remove(pid)
            answers[pid] = answer
        if not unheard or time.monotonic() > deadline:
            break
    return answers


def _answers(line: socket.socket, unheard: set[int]) -> Iterator[tuple[int, str]]:
    """Each answer with its sender, and (0, "") at first and after each silence."""
    patience = 0.002
    yield 0, ""
    while True:
        line.settimeout(patience)
        try:
            answer, extras, _, _ = line.recvmsg(MAX_ANSWER, socket.CMSG_SPACE(12))
        except TimeoutError:
            # A restored thread takes the first signal and only then goes back into the system
            # call that it was waiting in. It takes another one to interrupt that.
            unheard &= {pid for pid in unheard if has_agent(pid)}
            _signal_main_threads(unheard)
            patience = min(2 * patience, 0.25)
            yield 0, ""
        else:
            # The kernel names the sender, in our own numbering.
            yield struct.unpack_from("i", extras[0][2])[0], answer.decode(errors="replace")
