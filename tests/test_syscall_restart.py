"""A long sleep is still known for one after its process has been stopped."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext

import pytest

from warmpod.api.errors import SnapshotError
from warmpod.linux import procfs
from warmpod.shim.oci import syscall_restart

RESTART_SYSCALL = 219
HOURS = "(ctypes.c_long * 2)(7200, 0)"
# The C library's syscall() takes the call's number from a register, as all of musl does.
SLEEPS = {
    7: "poll(None, 0, 7200000)",
    35: f"syscall(35, {HOURS}, None)",
    230: f"syscall(230, 1, None, {HOURS}, None)",
}


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def waits_in(pid, number):
    call = procfs.system_call(pid)
    return call and call.number == number


@contextmanager
def waiting(number, call):
    command = [sys.executable, "-c", f"import ctypes; ctypes.CDLL(None).{call}"]
    with subprocess.Popen(command) as child:
        try:
            until(lambda: waits_in(child.pid, number))
            yield child.pid
        finally:
            child.kill()


def stop(pid):
    os.kill(pid, signal.SIGSTOP)
    until(lambda: "stopped" in procfs.status(pid)["State"])


def stop_twice(pid):
    """As after a freeze that was tried again, neither its registers nor its stack show the call."""
    stop(pid)
    os.kill(pid, signal.SIGCONT)
    until(lambda: waits_in(pid, RESTART_SYSCALL))
    stop(pid)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may read a kernel stack")
@pytest.mark.parametrize(("number", "call"), SLEEPS.items())
def test_call_that_was_restarted_long_ago_is_found_on_the_kernel_stack(number, call):
    with waiting(number, call) as pid:
        stop(pid)
        os.kill(pid, signal.SIGCONT)
        until(lambda: waits_in(pid, RESTART_SYSCALL))

        assert list(syscall_restart.look([pid]).values()) == [number]


@pytest.mark.parametrize(("number", "call"), SLEEPS.items())
def test_call_is_remembered_from_before_the_freeze(number, call):
    with waiting(number, call) as pid:
        before = syscall_restart.look([pid])
        stop_twice(pid)

        assert list(syscall_restart.look([pid]).values()) == [RESTART_SYSCALL]
        assert list(syscall_restart.look_when_frozen([pid], before).values()) == [number]


@pytest.mark.parametrize(("number", "call"), SLEEPS.items())
def test_long_sleep_that_was_never_seen_is_not_dumped(number, call):
    with waiting(number, call) as pid:
        stop_twice(pid)

        with pytest.raises(SnapshotError, match="a dump would end it"):
            syscall_restart.look_when_frozen([pid], {})


def test_wait_for_a_lock_that_was_never_seen_is_no_obstacle():
    private_wait = f"syscall(202, ctypes.byref(ctypes.c_int()), 128, 0, {HOURS})"
    with waiting(202, private_wait) as pid:
        stop_twice(pid)

        assert list(syscall_restart.look_when_frozen([pid], {}).values()) == [RESTART_SYSCALL]


@pytest.mark.parametrize(
    ("number", "call", "begins_anew"),
    [
        *((number, call, True) for number, call in SLEEPS.items()),
        (7, "poll(None, 0, -1)", False),
        (230, "sleep(7200)", False),
        (230, "syscall(230, 1, 1, (ctypes.c_long * 2)(1 << 32, 0), None)", False),
    ],
)
def test_periodic_saves_never_make_a_sleep_endless(number, call, begins_anew):
    with waiting(number, call) as pid:
        syscall_restart.require_end_within([pid], 8000)
        with pytest.raises(SnapshotError, match="anew") if begins_anew else nullcontext():
            syscall_restart.require_end_within([pid], 300)
