"""Driver calls with a time limit, made through a helper process."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import msgspec

from gpu.messages import JOB_VARIABLE, Call, Inventory, Reply, Request
from warmpod.errors import Refusal
from warmpod.reasons import Reason
from warmpod.syscalls import through

# The resident helper greets at once, unless it is serving someone else.
_GREETING_WAIT = 0.2
_START_WAIT = 30


def helper_command(*arguments: str) -> list[str]:
    # Our own search path: `make gpu-check` runs from a checkout that is not installed.
    start = f"import sys, runpy; sys.path[:] = {sys.path!r}; runpy.run_module"
    return [sys.executable, "-I", "-c", f"{start}('gpu.helper', run_name='__main__')", *arguments]


class Driver:
    """Uses the resident helper if it is free, and else starts one of its own.

    `job` is an open job file. The driver learns of it from a variable, so it takes a new helper.
    """

    def __init__(self, timeout: float, resident: str | None = None, job: int | None = None) -> None:
        self.timeout = timeout
        self._resident, self._job = resident if job is None else None, job
        self._socket: socket.socket | None = None
        self._helper_pid = 0
        self._child: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> "Driver":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        if self._child:
            self._child.kill()
            # A process inside the driver may not die at once, and nobody should wait for that.
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(1)
        self._socket = self._child = None

    @property
    def is_in_job(self) -> bool:
        return self._job is not None

    def inventory(self) -> Inventory:
        return self.ask(Request(Call.INVENTORY)).inventory

    def ask(self, request: Request) -> Reply:
        name = request.call.value
        try:
            connection = self._socket or self._connect()
            connection.settimeout(self.timeout)
            connection.sendall(msgspec.json.encode(request) + b"\n")
            reply = msgspec.json.decode(_line(connection), type=Reply)
        except TimeoutError:
            if self._helper_pid and not self._child:
                with suppress(ProcessLookupError):
                    os.kill(self._helper_pid, signal.SIGKILL)
            self.close()
            raise Refusal(
                Reason.GPU_FAILED, f"{name} did not return within {self.timeout:.0f} s"
            ) from None
        except ConnectionError:
            self.close()
            raise Refusal(Reason.GPU_FAILED, f"the CUDA helper died during {name}") from None
        if reply.error:
            raise Refusal(Reason.GPU_FAILED, f"{name} failed: {reply.error}")
        return reply

    def _connect(self) -> socket.socket:
        if self._resident:
            resident = socket.socket(socket.AF_UNIX)
            try:
                resident.settimeout(_GREETING_WAIT)
                resident.connect(self._resident)
                return self._greeted(resident)
            except OSError:
                resident.close()
        ours, theirs = socket.socketpair()
        job = () if self._job is None else (self._job,)
        with theirs:
            self._child = subprocess.Popen(
                helper_command(),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                pass_fds=job,
                env={**os.environ, JOB_VARIABLE: through(job[0])} if job else None,
            )
        ours.settimeout(_START_WAIT)
        return self._greeted(ours)

    def _greeted(self, connection: socket.socket) -> socket.socket:
        self._helper_pid = int(_line(connection))
        self._socket = connection
        return connection


def _line(connection: socket.socket) -> bytes:
    line = b""
    while not line.endswith(b"\n"):
        if not (data := connection.recv(1 << 16)):
            raise ConnectionResetError
        line += data
    return line
