"""A long sleep is still known for one after its process has been stopped."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from warmpod.shim.oci import syscall_restart


def once(look):
    deadline = time.monotonic() + 20
    while not (found := look()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


@pytest.mark.parametrize(("call", "number"), [("poll(None, 0, 7200000)", 7), ("sleep(7200)", 230)])
def test_call_is_found_behind_restart_syscall(call, number):
    command = [sys.executable, "-c", f"import ctypes; ctypes.CDLL(None).{call}"]
    with subprocess.Popen(command) as child:

        def waits_in(wanted):
            words = Path(f"/proc/{child.pid}/syscall").read_text().split()
            return words[0] == str(wanted) and words

        try:
            once(lambda: waits_in(number))
            child.send_signal(signal.SIGSTOP)
            once(lambda: "stopped" in Path(f"/proc/{child.pid}/status").read_text())
            child.send_signal(signal.SIGCONT)
            place = int(once(lambda: waits_in(219))[-1], 16)

            assert syscall_restart.first_call(child.pid, place) == number
        finally:
            child.kill()
