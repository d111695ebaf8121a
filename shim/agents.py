"""The node's side of guest/warmpod_agent.py."""

import marshal
import os
import socket
import struct
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import msgspec

from shim import processes
from warmpod import guest_files, records, syscalls
from warmpod.errors import Refusal, printable
from warmpod.plan import Folder, Plan
from warmpod.reasons import Reason

# The agent spells these too: it can import nothing of ours.
SIGNAL = 61
MARK = "agent.mark"
ORDERS = "agent.orders"
ANSWERS = "agent.sock"
IDENTITY = "identity.json"

_OLDEST_MARSHAL = 2
_REHEARSAL_WAIT = 10
_RESTORE_WAIT = 30


def prepare(folder: Folder, plan: Plan) -> None:
    """Fill the folder that the container sees, read-only, at /.warmpod."""
    modules = os.path.join(folder.guest, "python")
    for path in (folder.guest, modules):
        os.makedirs(path, exist_ok=True)
        os.chmod(path, 0o755)
    orders = {"restored": bool(plan.restore), "environment": plan.container.identity}
    files = {
        **{f"python/{name}": guest_files.read(name) for name in guest_files.MODULES},
        MARK: b"\n",
        ORDERS: marshal.dumps(orders, _OLDEST_MARSHAL),
        IDENTITY: msgspec.json.encode(orders),
    }
    for name, data in files.items():
        records.write_bytes(os.path.join(folder.guest, name), data, 0o444)


def rehearse(folder: Folder, init: int) -> list[int]:
    """The processes whose agent answers. One whose main thread never returns to Python cannot."""
    candidates = [pid for pid in processes.tree(init) if _has_agent(pid)]
    with _listening(folder) as line:
        _signal_main_threads(candidates)
        answers = _collect(line, candidates, time.monotonic() + _REHEARSAL_WAIT)
    return [pid for pid in candidates if answers.get(pid) == b"ok"]


@contextmanager
def told(folder: Folder, pids: list[int]) -> Iterator[None]:
    """Signal the stopped processes. The block lets them run, and their answers are then awaited."""
    with _listening(folder) as line:
        _signal_main_threads(pids)
        yield
        answers = _collect(line, pids, time.monotonic() + _RESTORE_WAIT)
    for pid in pids:
        # A helper that has since exited, or become another program, needs no identity of ours.
        if pid not in answers and not _has_agent(pid):
            continue
        if (answer := answers.get(pid, b"it did not answer")) != b"ok":
            cause = printable(answer.decode(errors="replace"))
            raise Refusal(
                Reason.RESTORE_FAILED, f"a Python process did not take its new identity: {cause}"
            )


def _has_agent(pid: int) -> bool:
    """The signal would kill any other process."""
    caught = int(processes.status(pid).get("SigCgt", "0"), 16)
    with suppress(FileNotFoundError, ProcessLookupError):
        mark = f" {guest_files.MOUNT}/{MARK}\n".encode()
        return bool(caught >> (SIGNAL - 1) & 1) and mark in records.read_bytes(f"/proc/{pid}/maps")
    return False


def _signal_main_threads(pids: Iterable[int]) -> None:
    """Python runs handlers there alone, and only a signal to that thread interrupts its wait."""
    for pid in pids:
        with suppress(ProcessLookupError):
            syscalls.call("tgkill", pid, pid, SIGNAL)


@contextmanager
def _listening(folder: Folder) -> Iterator[socket.socket]:
    path = os.path.join(folder.guest, ANSWERS)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line:
        line.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        with syscalls.short_path(path) as short:
            line.bind(short)
        try:
            os.chmod(path, 0o666)
            yield line
        finally:
            os.unlink(path)


def _collect(line: socket.socket, pids: list[int], deadline: float) -> dict[int, bytes]:
    answers: dict[int, bytes] = {}
    waiting = set(pids)
    patience = 0.002
    while waiting and time.monotonic() < deadline:
        line.settimeout(patience)
        try:
            answer, extras, _, _ = line.recvmsg(256, socket.CMSG_SPACE(12))
        except TimeoutError:
            # A restored thread takes the first signal and only then goes back into the system
            # call that it was waiting in. It takes another one to interrupt that.
            waiting = set(filter(_has_agent, waiting))
            _signal_main_threads(waiting)
            patience = min(2 * patience, 0.25)
            continue
        # The kernel names the sender, in our own numbering.
        (sender,) = struct.unpack_from("i", extras[0][2])
        if sender in waiting:
            waiting.remove(sender)
            answers[sender] = answer
    return answers
