"""Holds what servers often hold: locks, watches, timers, mappings, and files that are gone."""

import ctypes
import fcntl
import mmap
import os
import select
import signal
import struct
import subprocess
import sys
import tempfile
import time

from serve import serve

libc = ctypes.CDLL(None, use_errno=True)
IN_ALL_CHANGES = 0x2 | 0x80 | 0x100

locked = open("/tmp/locked", "w")  # noqa: SIM115
fcntl.flock(locked, fcntl.LOCK_EX)
fcntl.lockf(locked, fcntl.LOCK_EX)
nameless = tempfile.TemporaryFile()  # noqa: SIM115
nameless.write(b"nameless")
nameless.flush()
mapped = mmap.mmap(nameless.fileno(), 0)
memory_file = os.memfd_create("memory")
os.write(memory_file, b"memfd")
setting = open("/config/setting")  # noqa: SIM115
hosts = open("/etc/hosts")  # noqa: SIM115
counter = os.eventfd(7)

os.mkdir("/tmp/watched")
watches = libc.inotify_init1(0)
watched = {
    libc.inotify_add_watch(watches, path.encode(), IN_ALL_CHANGES): path
    for path in ("/tmp/watched", "/scratch", "/config", "/config/setting")
}
poller = select.epoll()
poller.register(watches, select.EPOLLIN)

ticks = []
signal.signal(signal.SIGALRM, lambda *_: ticks.append(time.monotonic()))
signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
timer = libc.timerfd_create(time.CLOCK_MONOTONIC, 0)
libc.timerfd_settime(timer, 0, struct.pack("4q", 0, 50_000_000, 0, 50_000_000), None)
ring = libc.syscall(425, 8, ctypes.create_string_buffer(120))
ring_error = ctypes.get_errno()


def contents():
    setting.seek(0)
    hosts.seek(0)
    return {
        "mapped": mapped[:].decode(),
        "memfd": os.pread(memory_file, 10, 0).decode(),
        "setting": setting.read(),
        "hosts": hosts.read(),
        "counter": os.eventfd_read(counter),
    }


def is_locked():
    tries = [
        f"import fcntl; fcntl.{kind}(open('/tmp/locked', 'a'), 6)" for kind in ("flock", "lockf")
    ]
    runs = (subprocess.run([sys.executable, "-c", code], capture_output=True) for code in tries)
    return [b"BlockingIOError" in run.stderr for run in runs]


def notice(folder):
    os.mkdir(f"{folder}/new")
    return poller.poll(2) and watched[struct.unpack_from("i", os.read(watches, 4096))[0]]


def clocks():
    seen = len(ticks)
    os.read(timer, 8)
    os.read(timer, 8)
    time.sleep(0.2)
    return {"ticking": len(ticks) > seen, "in order": ticks == sorted(ticks)}


def io_uring():
    return [ring, ring_error]


serve(contents, is_locked, notice, clocks, io_uring)
