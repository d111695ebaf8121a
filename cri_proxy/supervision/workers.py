"""A container's worker processes, and the deadlines that the proxy holds them to."""

import asyncio
import math
import os
from contextlib import suppress

from warmpod.api.units import format_duration
from warmpod.cri_proxy import tasks
from warmpod.cri_proxy.supervision.resident import Resident
from warmpod.lifecycle import messages, roster
from warmpod.lifecycle.child import Child
from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux.syscalls import closing

# A worker that misses its heartbeats for this long has been stopped, or is stuck.
SILENCE = 15
# A step has timeouts of its own, which explain more. They get this long to act first.
SLACK = 60


class WorkerLost(Exception):
    """It died, or was killed for missing a deadline. The text says which."""


class Worker:
    """Leaving the `with` block kills it."""

    def __init__(self, name: str, process: Child[messages.FromWorker]) -> None:
        self._name, self._process = name, process
        self._step, self._allowed = "start", 0.0
        self.deadline = tasks.now() + SLACK

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def kill(self) -> None:
        self._process.kill()

    def leave(self) -> None:
        """Close the channel, and let the worker run on."""
        self._process.close()

    @property
    def pid(self) -> int:
        return self._process.pid

    def send(self, message: object) -> None:
        """The worker may have waited for this, so the time for its step starts again."""
        self._process.send(message)
        self.deadline = tasks.now() + self._allowed + SLACK

    def cancel(self) -> None:
        self._process.hang_up()
        self.deadline = min(self.deadline, tasks.now() + self._allowed + SLACK)

    async def next(self) -> messages.FromWorker:
        """The next message that is not a heartbeat or a step. Raises WorkerLost."""
        while True:
            message = await self._receive()
            if isinstance(message, messages.Progress):
                self._step = message.step.value
                if message.seconds:
                    self._allowed = message.seconds
                    self.deadline = tasks.now() + self._allowed + SLACK
            elif not isinstance(message, messages.Alive):
                return message
            elif tasks.now() > self.deadline:
                limit = format_duration(self._allowed + SLACK)
                raise self._lost(f"did not finish within {limit}, and was killed")

    async def result(self, *, is_open_ended: bool = False) -> messages.Done:
        if is_open_ended:
            self.deadline = math.inf
        while not isinstance(message := await self.next(), messages.Done):
            pass
        return message

    async def exited(self) -> None:
        await self._process.wait()

    async def _receive(self) -> messages.FromWorker:
        try:
            with suppress(asyncio.TimeoutError):
                return await self._process.receive(SILENCE)
            # If it was the proxy that stood still, the heartbeats are waiting to be read.
            return await self._process.receive(messages.HEARTBEAT)
        except asyncio.TimeoutError:
            raise self._lost(f"was silent for {SILENCE} s, and was killed") from None
        except ConnectionError:
            # It lets go of its locks a moment after it has closed its channel.
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._process.wait(), SILENCE)
            raise self._lost("ended") from None

    def _lost(self, how: str) -> WorkerLost:
        self._process.kill()
        return WorkerLost(f"the {self._name} process {how} at its {self._step} step")


class Processes:
    """All that a supervisor does to processes. Tests put a fake in its place."""

    def __init__(self, resident: Resident) -> None:
        self.spawn = resident.fork

    def has(self, folder: StateDir, commands: tuple[str, ...]) -> bool:
        return bool(roster.pids(folder, commands))

    def kill(self, folder: StateDir, commands: tuple[str, ...]) -> None:
        roster.kill(folder, commands)

    def lower_priority(self, pid: int, niceness: int) -> None:
        with suppress(ProcessLookupError):
            os.setpriority(os.PRIO_PROCESS, pid, niceness)

    async def exit_of(self, pid: int) -> None:
        with suppress(ProcessLookupError), closing(os.pidfd_open(pid)) as handle:
            await tasks.readable(handle)
