"""Keeps the resident worker alive. Every worker is a fork of it, and starts in milliseconds."""

import asyncio
import logging
import os
import signal
import socket
import sys
from contextlib import suppress

from warmpod.cri_proxy import tasks
from warmpod.lifecycle import channel, messages
from warmpod.lifecycle.child import Child
from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux.syscalls import closing

log = logging.getLogger(__name__)

# It has only to fork, so after this long it is stuck. A new one gets longer to start.
_FORK_WAIT, _START_WAIT = 2, 10
_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 30


class Resident:
    def __init__(self) -> None:
        self._is_up = asyncio.Event()
        self._serving: tuple[asyncio.subprocess.Process, socket.socket] | None = None

    async def forever(self) -> None:
        pauses = tasks.backoff(_FIRST_PAUSE, _LONGEST_PAUSE)
        while True:
            began = tasks.now()
            try:
                log.warning("the resident worker ended with status %s", await self._run())
            except OSError as error:
                log.warning("the resident worker did not start: %s", error)
            if tasks.now() - began > _LONGEST_PAUSE:
                pauses = tasks.backoff(_FIRST_PAUSE, _LONGEST_PAUSE)
            await asyncio.sleep(next(pauses))

    async def fork(self, command: str, folder: StateDir) -> Child[messages.FromWorker]:
        """Raises ConnectionError. A resident that is dead or stuck is replaced once."""
        for _ in range(2):
            await tasks.within(_START_WAIT, self._is_up)
            if forked := await self._try_fork(command, folder):
                return forked
        raise ConnectionError("the resident worker does not answer")

    async def _try_fork(self, command: str, folder: StateDir) -> Child[messages.FromWorker] | None:
        if self._serving is None:
            return None
        process, requests = self._serving
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_unix_connection(sock=ours, limit=channel.MAX_MESSAGE)
        try:
            with theirs:
                request = os.fsencode(f"{command} {folder.path}")
                socket.send_fds(requests, [request], [theirs.fileno()])
            pid = int(await asyncio.wait_for(reader.readline(), _FORK_WAIT))
            return Child(_Fork(pid), (reader, writer), messages.FromWorker)
        except (OSError, ValueError, asyncio.TimeoutError):
            writer.close()
            if self._serving == (process, requests):
                self._is_up.clear()
            with suppress(ProcessLookupError):
                process.kill()
            return None
        except BaseException:
            writer.close()
            raise

    async def _run(self) -> int:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with ours:
            with theirs:
                process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-I", "-m", "warmpod.shim", "resident"),
                    stdin=theirs.fileno(),
                    stdout=sys.stderr,
                    start_new_session=True,
                )
            ours.setblocking(False)
            try:
                if await asyncio.get_running_loop().sock_recv(ours, 16):
                    self._serving = process, ours
                    self._is_up.set()
                return await process.wait()
            finally:
                self._serving = None
                self._is_up.clear()


class _Fork:
    """Not the proxy's child, so its exit status is not known."""

    def __init__(self, pid: int) -> None:
        self.pid, self._handle = pid, -1
        # The resident reaps its forks at once, and a quick one may be gone already.
        with suppress(ProcessLookupError):
            self._handle = os.pidfd_open(pid)
        self._exited = tasks.spawn("watching a worker", self._watch())

    async def wait(self) -> None:
        await asyncio.wait([self._exited])

    def kill(self) -> None:
        if self._handle >= 0 and not self._exited.done():
            signal.pidfd_send_signal(self._handle, signal.SIGKILL)

    async def _watch(self) -> None:
        if self._handle < 0:
            return
        with closing(self._handle):
            await tasks.readable(self._handle)
