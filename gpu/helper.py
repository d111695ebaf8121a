"""A process that makes driver calls for one client, so that a call which hangs can be killed.

`python -m warmpod.gpu.helper` serves the socket on its standard input. With `--listen` it stays
resident and forks a helper for each client, which saves the start of Python. The resident process
never loads the driver, so it does not keep an operator from unloading or upgrading it.
"""

import functools
import math
import os
import signal
import socket
import sys
from contextlib import suppress

import msgspec

from warmpod.api.errors import SnapshotError
from warmpod.gpu import custom_storage, inventory, libraries
from warmpod.gpu.device_memory import Gpus
from warmpod.gpu.messages import (
    JOB_VARIABLE,
    DriverCall,
    DriverReply,
    DriverRequest,
    DriverResult,
    Setup,
    Storage,
)
from warmpod.lifecycle.channel import Channel
from warmpod.linux import atomicfile, parallel, procfs, syscalls
from warmpod.linux.parallel import Background

_MAX_THREADS = 64
# A client kills a helper that is late. This much later, one whose client has died ends itself.
_GRACE = 5


class Session:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._deferred: list[Background[DriverReply]] = []
        self._initialising: Background[None] | None = None
        self._gpus: Background[Gpus] | None = None
        os.environ.pop(JOB_VARIABLE, None)
        if setup.job:
            os.environ[JOB_VARIABLE] = syscalls.through(os.open(setup.job, os.O_RDWR))

    @functools.cached_property
    def _libraries(self) -> libraries.Libraries:
        return libraries.find(self._setup.driver_root)

    def answer(self, request: DriverRequest) -> DriverReply:
        if request.call is DriverCall.INVENTORY:
            return DriverReply(inventory=inventory.read(self._libraries))
        if request.call is DriverCall.UTILISATION:
            shares = inventory.utilisation(self._libraries)
            return DriverReply({pid: DriverResult(value=share) for pid, share in shares.items()})
        if request.call is DriverCall.COLLECT:
            results: dict[int, DriverResult] = {}
            while self._deferred:
                results |= self._deferred.pop().result().results
            return DriverReply(results)
        if request.storage:
            return self._with_storage(request, request.storage)
        if request.call in (DriverCall.INIT, DriverCall.RESTORE):
            self._initialising = self._initialising or Background(self._initialise)
        if not request.is_deferred:
            return self._call(request)
        # The processes of a job are taken in the order in which they were asked for.
        earlier = self._deferred[-1:] if self._setup.job else []

        def in_turn() -> DriverReply:
            for call in earlier:
                call.result()
            return self._call(request)

        self._deferred.append(Background(in_turn))
        return DriverReply()

    def _with_storage(self, request: DriverRequest, storage: Storage) -> DriverReply:
        self._gpus = self._gpus or Background(lambda: Gpus(self._libraries.cuda, storage.gpus))
        if request.call is DriverCall.CHECKPOINT:
            custom_storage.checkpoint(self._gpus.result(), request.pids, storage)
        elif request.call is DriverCall.RESTORE:
            custom_storage.restore(self._gpus.result(), request.pids, request.pairs, storage)
        elif not request.is_deferred:
            self._gpus.result()
        return DriverReply()

    def _initialise(self) -> None:
        """A restore needs persistence mode or cuInit, which takes seconds."""
        from warmpod.gpu import driver

        if not all(device.is_persistent for device in inventory.read(self._libraries).devices):
            driver.init(self._libraries.cuda)

    def _call(self, request: DriverRequest) -> DriverReply:
        # Imported late: an inventory alone should not wait for the bindings to load.
        from warmpod.gpu import driver

        if self._initialising and request.call in (DriverCall.INIT, DriverCall.RESTORE):
            self._initialising.result()
        call = functools.partial(driver.call, self._libraries.cuda, request)
        if not self._setup.job:
            results = parallel.each(call, request.pids, _MAX_THREADS)
            return DriverReply(dict(zip(request.pids, results, strict=True)))
        # NVIDIA requires the processes of a job to be taken one at a time.
        done = {}
        for pid in request.pids:
            done[pid] = call(pid)
            has_failed = done[pid].code and procfs.is_alive(pid)
            if has_failed and request.call in (DriverCall.LOCK, DriverCall.CHECKPOINT):
                break
        return DriverReply(done)


def serve(connection: socket.socket) -> None:
    # The first message is a Setup, and the rest are requests. They carry no tag.
    channel = Channel[object](connection, object)
    with suppress(ConnectionError):
        channel.send(os.getpid())
        session = Session(msgspec.convert(channel.receive(), Setup))
        for message in channel:
            request = msgspec.convert(message, DriverRequest)
            signal.alarm(math.ceil(request.timeout) + _GRACE)
            try:
                reply = session.answer(request)
            except SnapshotError as failure:
                reply = DriverReply(error=failure.detail, reason=failure.reason)
            except Exception as error:  # noqa: BLE001 - the client falls back, with this cause
                reply = DriverReply(error=f"{type(error).__name__}: {error}")
            signal.alarm(0)
            channel.send(reply)


def listen(path: str, driver_root: str, parent: str) -> None:
    """Run the resident helper. It exits with the proxy, or at once if there is no driver."""
    syscalls.signal_when_parent_dies(signal.SIGTERM)
    # The proxy may have died while Python was starting.
    if os.getppid() != int(parent):
        return
    try:
        libraries.find(driver_root)
    except SnapshotError:
        return
    # The bindings load libcuda on their first call, which only a forked helper makes.
    from warmpod.gpu import driver  # noqa: F401

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    atomicfile.remove(path)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen()
        while True:
            with listener.accept()[0] as connection:
                if not os.fork():
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    listener.close()
                    serve(connection)
                    return


if __name__ == "__main__":
    if sys.argv[1:2] == ["--listen"]:
        listen(*sys.argv[2:])
    else:
        serve(socket.socket(fileno=0))
    # A thread may be stuck in the driver, and the driver's exit handlers would wait for it.
    os._exit(0)
