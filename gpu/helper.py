"""A process that makes driver calls for others, so that a call which hangs can be killed.

`python -m gpu.helper --listen PATH` stays resident with the driver initialised, and serves one
client at a time. Without arguments it serves the socket on its standard input, then exits.
"""

import os
import signal
import socket
import sys
from contextlib import suppress

import msgspec

from gpu import inventory
from gpu.messages import JOB_VARIABLE, Call, Reply, Request, Result
from warmpod import parallel, records, syscalls
from warmpod.parallel import Background

NO_DRIVER = 3
_MAX_THREADS = 64


def answer(request: Request) -> Reply:
    if request.call is Call.INVENTORY:
        return Reply(inventory=inventory.read())
    # Imported late: an inventory alone should not wait for the bindings to load.
    from gpu import driver

    driver.init()
    # NVIDIA requires the processes of a job to be taken one at a time.
    threads = 1 if JOB_VARIABLE in os.environ else _MAX_THREADS
    results = parallel.each(lambda pid: driver.call(request, pid), request.pids, threads)
    return Reply(dict(zip(request.pids, results, strict=True)))


def _answer_or_defer(request: Request, deferred: list[Background[Reply]]) -> Reply:
    if request.is_deferred:
        deferred.append(Background(lambda: answer(request)))
        return Reply()
    if request.call is not Call.COLLECT:
        return answer(request)
    results: dict[int, Result] = {}
    while deferred:
        results |= deferred.pop().result().results
    return Reply(results)


def serve(connection: socket.socket) -> None:
    deferred: list[Background[Reply]] = []
    with suppress(ConnectionError), connection, connection.makefile("rb") as lines:
        connection.sendall(f"{os.getpid()}\n".encode())
        for line in lines:
            try:
                reply = _answer_or_defer(msgspec.json.decode(line, type=Request), deferred)
            except Exception as error:  # noqa: BLE001 - the client falls back, with this cause
                reply = Reply(error=f"{type(error).__name__}: {error}")
            connection.sendall(msgspec.json.encode(reply) + b"\n")


def reside(path: str) -> None:
    if not inventory.read().devices:
        sys.exit(NO_DRIVER)
    answer(Request(Call.INIT))
    records.remove(path)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen()
        while True:
            # An idle helper goes with the proxy. A busy one first finishes its client's work.
            syscalls.signal_when_parent_dies(signal.SIGTERM)
            if os.getppid() != _PARENT:
                return
            connection, _ = listener.accept()
            syscalls.signal_when_parent_dies(0)
            serve(connection)


_PARENT = os.getppid()

if __name__ == "__main__":
    if sys.argv[1:2] == ["--listen"]:
        reside(sys.argv[2])
    else:
        serve(socket.socket(fileno=0))
