"""Sets up the named features, and reports all that it can observe of itself, as one flat table."""

import ctypes
import fcntl
import http.server
import json
import os
import re
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

import features

# Every number, and not the survey's own list. Reading those that are left out changes the socket.
OPTIONS = {1: set(range(1, 90)) - {4, 77}, 0: range(1, 60), 41: range(1, 80)}
OPTIONS |= {6: set(range(1, 50)) - {28, 35}, 17: (1, *range(100, 106))}
TEXTS = ("cmdline", "limits", "personality", "coredump_filter", "oom_score_adj", "loginuid")
CLOCKS = ("MONOTONIC", "BOOTTIME", "REALTIME", "PROCESS_CPUTIME_ID")


def fields(path):
    for number, row in enumerate(Path(path).read_text().splitlines()):
        name, _, value = row.partition(":")
        yield f"{name}{number if name in ('tfd', 'lock') else ''}", value.strip()


def thread(tid):
    yield from ((f"status/{name}", value) for name, value in fields(f"/proc/{tid}/status"))
    yield "start", Path(f"/proc/{tid}/stat").read_text().rpartition(")")[2].split()[19]
    yield "policy", (os.sched_getscheduler(tid), os.getpriority(os.PRIO_PROCESS, tid))
    yield "io-priority", features.libc.syscall(252 if features.IS_X86 else 31, 1, tid)


def process(pid):
    top = Path(f"/proc/{pid}")
    if features.state(pid) == "Z":
        yield "zombie", True
        return
    for tid in map(int, os.listdir(top / "task")):
        yield from ((f"thread/{tid}/{name}", value) for name, value in thread(tid))
    for name in TEXTS:
        with suppress(FileNotFoundError):
            yield name, (top / name).read_text()
    for name in ("cwd", "exe", "root"):
        yield name, os.readlink(top / name)
    for entry in re.split(r"\n(?=[0-9a-f]+-)", (top / "smaps").read_text()):
        bounds, rights, offset, _, _, *path = entry.partition("\n")[0].split()
        start, end = (int(edge, 16) for edge in bounds.split("-"))
        flags = sorted(set(entry.rpartition("VmFlags:")[2].split()) - {"sd", "ac"})
        if path and path != ["[heap]"]:
            yield f"map/{' '.join(path)}/{start:x}", (end, rights, offset, flags)
        for address in features.watched:
            if start <= address < end:
                yield f"map/{address:x}", (rights, flags)


def descriptor(pid, fd):
    link = os.readlink(path := f"/proc/{pid}/fd/{fd}")
    yield "link", re.sub(r"\[\d+\]", "", link)
    for name, value in fields(f"/proc/{pid}/fdinfo/{fd}"):
        if name == "flags":
            # O_LARGEFILE means nothing in a 64-bit process, and CRIU reopens pipes with it.
            value = oct(int(value, 8) & ~(0o100000 if features.IS_X86 else 0o400000))
        # Without the numbers of inodes and devices.
        yield name, re.sub(r"(ino|sdev):\w+|\w+:\w+:\d+", "", value).split()
    status = os.stat(path)
    yield "file", (status.st_mode, status.st_uid, status.st_nlink, status.st_size)
    if pid != os.getpid():
        return
    for name in ("F_GETPIPE_SZ", "F_GET_SEALS", "F_GETOWN"):
        with suppress(OSError):
            yield name, fcntl.fcntl(fd, getattr(fcntl, name))
    if link.startswith("socket:"):
        with socket.socket(fileno=os.dup(fd)) as line:
            yield from options(line)


def options(line):
    yield "address", repr(line.getsockname())
    is_connected = False
    with suppress(OSError):
        is_connected = bool(line.getpeername())
    for level, numbers in OPTIONS.items():
        for number in numbers:
            with suppress(OSError):
                name = f"{'connection' if is_connected else 'socket'}/{level}/{number}"
                yield name, line.getsockopt(level, number, 16).hex()


def observe(skipped=None):
    seen = {}
    for pid in sorted(int(name) for name in os.listdir("/proc") if name.isdigit()):
        seen |= {f"{pid}/{name}": value for name, value in process(pid)}
        for fd in map(int, os.listdir(f"/proc/{pid}/fd")):
            with suppress(FileNotFoundError):
                if (pid, fd) != (os.getpid(), skipped):
                    seen |= {f"{pid}/fd/{fd}/{name}": v for name, v in descriptor(pid, fd)}
    for row in map(str.split, Path("/proc/self/mounts").read_text().splitlines()):
        flags = [word for word in row[3].split(",") if "=" not in word]
        seen[f"mount/{row[1]}"] = (row[2], flags)
    subreaper = ctypes.c_int()
    features.libc.prctl(37, ctypes.byref(subreaper), 0, 0, 0)
    return seen | {
        "subreaper": subreaper.value,
        "hostname": Path("/proc/sys/kernel/hostname").read_text(),
    }


def clocks():
    return {name: time.clock_gettime(getattr(time, f"CLOCK_{name}")) for name in CLOCKS}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = {}
        if self.path == "/report":
            now = observe(self.connection.fileno())
            now |= {f"clock/{name}": at >= began[name] for name, at in clocks().items()}
            now |= {f"check/{name}": bool(check()) for name, check in checks.items()}
            body = {"at start": at_start, "now": now}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class Server(http.server.HTTPServer):
    def server_bind(self):
        """The usual way also looks up a name, and the node has no name server."""
        self.socket.bind(self.server_address)


setups = features.RESTORES | {name: row[0] for name, row in features.COLD.items()}
checks = {name: setups[name]() or features.exists for name in sys.argv[1:]}
works = {f"check/{name}": bool(check()) for name, check in checks.items()}
server = Server(("", 8000), Handler)
began = clocks()
at_start = observe() | works | {f"clock/{name}": True for name in CLOCKS}
server.serve_forever()
