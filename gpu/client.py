"""Driver calls with a time limit, made through a helper process."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from typing import Any

import msgspec

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.api.settings import Settings, allowing_for
from warmpod.gpu.messages import DriverCall, DriverReply, DriverRequest, Inventory, Setup
from warmpod.lifecycle.channel import Channel

# A helper sends its pid, and then one reply for each request.
_Incoming = int | DriverReply
# The resident helper has only to fork, unless it is stuck.
_GREETING_WAIT = 1
_START_WAIT = 30


def resident_command(settings: Settings) -> list[str]:
    """The command of a helper that lives as long as this process."""
    return _command("--listen", settings.gpu_socket, settings.gpu.driver_root, str(os.getpid()))


def _command(*arguments: str) -> list[str]:
    # Our own search path: `make gpu-check` runs from a checkout that is not installed.
    start = f"import sys, runpy; sys.path[:] = {sys.path!r}; runpy.run_module"
    program = f"{start}('warmpod.gpu.helper', run_name='__main__')"
    return [sys.executable, "-I", "-c", program, *arguments]


class Driver:
    """The CUDA driver, by way of a helper process that lives from the first call until `close`.

    `job` is an open job file. `size` is how much GPU memory one call may have to move.
    """

    def __init__(self, settings: Settings, job: int | None = None, size: int = 0) -> None:
        self.timeout = allowing_for(size, settings.gpu.timeout)
        self._settings, self._job = settings, job
        self._channel: Channel[Any] | None = None
        self._helper_pid = 0
        self._child: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> "Driver":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._channel:
            self._channel.close()
        if self._child:
            self._child.kill()
            # A process inside the driver may not die at once, and nobody should wait for that.
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(1)
        self._channel = self._child = None
        self._helper_pid = 0

    @property
    def is_in_job(self) -> bool:
        return self._job is not None

    def inventory(self) -> Inventory:
        return self.ask(DriverRequest(DriverCall.INVENTORY)).inventory

    def ask(self, request: DriverRequest) -> DriverReply:
        name = request.call.value
        try:
            channel = self._deliver(msgspec.structs.replace(request, timeout=self.timeout))
            channel.socket.settimeout(self.timeout)
            reply: DriverReply = channel.receive()
        except TimeoutError:
            if self._helper_pid and not self._child:
                with suppress(ProcessLookupError):
                    os.kill(self._helper_pid, signal.SIGKILL)
            self.close()
            raise SnapshotError(
                Reason.GPU_FAILED, f"{name} did not return within {self.timeout:.0f} s"
            ) from None
        except ConnectionError:
            self.close()
            raise SnapshotError(Reason.GPU_FAILED, f"the CUDA helper died during {name}") from None
        if reply.reason:
            raise SnapshotError(reply.reason, reply.error)
        if reply.error:
            raise SnapshotError(Reason.GPU_FAILED, f"{name} failed: {reply.error}")
        return reply

    def _deliver(self, request: DriverRequest) -> Channel[Any]:
        if self._channel:
            # A helper that died while idle has seen nothing of the request, so a new one takes it.
            with suppress(BrokenPipeError):
                self._channel.send(request)
                return self._channel
            self.close()
        (channel := self._connect()).send(request)
        return channel

    def _connect(self) -> Channel[Any]:
        resident = socket.socket(socket.AF_UNIX)
        try:
            resident.settimeout(_GREETING_WAIT)
            resident.connect(self._settings.gpu_socket)
            return self._set_up(resident)
        except OSError:
            resident.close()
            self.close()
        ours, theirs = socket.socketpair()
        with theirs:
            self._child = subprocess.Popen(
                _command(), stdin=theirs.fileno(), stdout=subprocess.DEVNULL
            )
        ours.settimeout(_START_WAIT)
        return self._set_up(ours)

    def _set_up(self, connection: socket.socket) -> Channel[Any]:
        self._channel = Channel(connection, _Incoming)
        self._helper_pid = self._channel.receive()
        job = "" if self._job is None else f"/proc/{os.getpid()}/fd/{self._job}"
        self._channel.send(Setup(self._settings.gpu.driver_root, job))
        return self._channel
