"""Keeps the resident worker alive, and gets forks of it. Those start in milliseconds."""

import asyncio
import logging
import os
import signal
import socket
import sys
from contextlib import suppress

from warmpod.api.settings import Settings
from warmpod.cri_proxy import tasks
from warmpod.lifecycle import channel, messages
from warmpod.lifecycle.child import Child
from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux.syscalls import closing

log = logging.getLogger(__name__)

# It has only to fork. After this long, a new Python would have been quicker.
_FORK_WAIT = 1
_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 30


class Resident:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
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

    async def fork(self, command: str, folder: StateDir) -> Child[messages.FromWorker] | None:
        """None if the resident is dead, stuck or still starting."""
        if self._serving is None:
            return None
        (process, requests), (ours, theirs) = self._serving, socket.socketpair()
        reader, writer = await asyncio.open_unix_connection(sock=ours, limit=channel.MAX_MESSAGE)
        try:
            with theirs:
                request = os.fsencode(f"{command} {folder.path}")
                socket.send_fds(requests, [request], [theirs.fileno()])
            pid = int(await asyncio.wait_for(reader.readline(), _FORK_WAIT))
            return Child(_Fork(pid), (reader, writer), messages.FromWorker)
        except (OSError, ValueError, asyncio.TimeoutError):
            writer.close()
            with suppress(ProcessLookupError):
                process.kill()
            return None
        except BaseException:
            writer.close()
            raise

    async def _run(self) -> int:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        # A fork writes its own arguments over these two.
        arguments = "resident", StateDir.of(self._settings, "0" * 64).path
        with ours:
            with theirs:
                process = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-I", "-m", "warmpod.shim", *arguments),
                    stdin=theirs.fileno(),
                    stdout=sys.stderr,
                    start_new_session=True,
                )
            ours.setblocking(False)
            try:
                if await asyncio.get_running_loop().sock_recv(ours, 16):
                    self._serving = process, ours
                return await process.wait()
            finally:
                self._serving = None


class _Fork:
    """Not the proxy's child, so its exit status is not known."""

    def __init__(self, pid: int) -> None:
        self.pid, self._handle = pid, os.pidfd_open(pid)
        self._exited = tasks.spawn("watching a worker", self._watch())

    async def wait(self) -> None:
        await asyncio.wait([self._exited])

    def kill(self) -> None:
        if not self._exited.done():
            signal.pidfd_send_signal(self._handle, signal.SIGKILL)

    async def _watch(self) -> None:
        with closing(self._handle):
            await tasks.readable(self._handle)
