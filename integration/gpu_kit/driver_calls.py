"""The driver's own checkpoint calls, with none of warmpod's code between.

A child makes them, because they can hang. It reads `CALL PID`, and answers with the code and state.
"""

import ctypes
import json
import os
import subprocess
import sys
import time

from integration.gpu_kit.steps import Failure

_STATES = ("running", "locked", "checkpointed", "failed")


class Caller:
    """It is initialised ahead of any timed step, as a node's daemon would be."""

    def __init__(self, python, source, variables):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        variables = {**variables, "PYTHONPATH": str(source)}
        self._child = subprocess.Popen([python, "-m", __name__], env=variables, **pipes)
        self._is_waiting = False

    def call(self, name, pid, found):
        if self._is_waiting:
            raise Failure("an earlier call has not returned")
        self._is_waiting = True
        self._child.stdin.write(f"{name} {pid}\n".encode())
        if not (line := self._child.stdout.readline()):
            raise Failure(f"the caller died in {name}")
        self._is_waiting = False
        found.setdefault("calls", []).append(answer := json.loads(line))
        if answer["code"]:
            raise Failure(f"{name} gave error {answer['code']}")


def _serve():
    cuda = ctypes.CDLL("libcuda.so.1")
    # The driver may print, too.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for name, pid in map(str.split, sys.stdin):
        started, state = time.monotonic(), ctypes.c_int(-1)
        if name == "cuInit":
            code = cuda.cuInit(0)
        else:
            # All zero: no time limit, and the same GPUs.
            arguments = ctypes.create_string_buffer(256)
            code = getattr(cuda, f"cuCheckpointProcess{name}")(int(pid), arguments)
        answer = {"call": name, "code": code, "seconds": round(time.monotonic() - started, 4)}
        if int(pid) and not cuda.cuCheckpointProcessGetState(int(pid), ctypes.byref(state)):
            answer["state"] = dict(enumerate(_STATES)).get(state.value, state.value)
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
