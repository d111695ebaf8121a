"""Duplicates of other processes' sockets: the container's, and those of the kubelet's probes.

A duplicate shares its flags with the original, so none is ever made blocking or non-blocking.
"""

import os
import select
import socket
import struct
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from warmpod.linux import atomicfile, processes, procfs, syscalls
from warmpod.shim.sleep.traffic import Key

_INET = (socket.AF_INET, socket.AF_INET6)
_KUBELETS = ("kubelet", "kubelite", "k3s")
# Only the kubelet's probes close their connections this way.
_PROBE_LINGER = struct.pack("ii", 1, 1)


def packed(address: str) -> bytes:
    plain = address.partition("%")[0].removeprefix("::ffff:" * ("." in address))
    return socket.inet_pton(socket.AF_INET6 if ":" in plain else socket.AF_INET, plain)


def is_readable(line: socket.socket) -> bool:
    (waiting := select.poll()).register(line, select.POLLIN)
    return bool(waiting.poll(0))


def has_data(line: socket.socket) -> bool:
    with suppress(OSError):
        if line.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            return is_readable(line)
        return is_readable(line) and bool(line.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
    return False


def _of(pid: int, seen: set[str]) -> Iterator[socket.socket]:
    with suppress(*procfs.GONE):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with suppress(*procfs.GONE):
                link = os.readlink(f"/proc/{pid}/fd/{name}")
                if link.startswith("socket:") and link not in seen:
                    seen.add(link)
                    fd = syscalls.take_descriptor(pid, int(name))
                    try:
                        yield socket.socket(fileno=fd)
                    except OSError:
                        # The process has closed it, and used the number for a file.
                        os.close(fd)


class Sockets(ExitStack):
    """A container's sockets. While these are open, its own `close` ends no connection."""

    def __init__(self, init: int) -> None:
        super().__init__()
        self.listeners: list[tuple[int, socket.socket]] = []
        # Its clients' connections, and those of which it has both ends.
        self.inbound: dict[Key, socket.socket] = {}
        self.internal: set[Key] = set()
        # Its own connections to others, and those that are not TCP.
        self.others: list[socket.socket] = []
        self.has_unix_client = False
        pids, seen, connected = processes.tree(init), set[str](), []
        for line in (self.enter_context(each) for pid in pids for each in _of(pid, seen)):
            listens = line.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            if line.family not in _INET or line.type != socket.SOCK_STREAM:
                self._add_other(line, bool(listens), pids)
            elif listens:
                self.listeners.append((line.getsockname()[1], line))
            else:
                with suppress(OSError):
                    (peer, *peers), (own, *owns) = line.getpeername(), line.getsockname()
                    connected.append((Key(packed(peer), peers[0], owns[0]), packed(own), line))
        self.ports = {port for port, _ in self.listeners}
        ends = self._ends = {Key(own, key.port, key.client_port) for key, own, _ in connected}
        for key, _, line in connected:
            if key in ends:
                self.internal.add(key)
            elif key.port in self.ports:
                self.inbound[key] = line
            else:
                self.others.append(line)

    def is_client(self, key: Key) -> bool:
        """Whether the container itself has made this connection."""
        return key in self._ends

    def has_unaccepted(self) -> bool:
        return any(is_readable(line) for _, line in self.listeners)

    def _add_other(self, line: socket.socket, listens: bool, pids: list[int]) -> None:
        if line.family == socket.AF_UNIX and line.type != socket.SOCK_DGRAM and not listens:
            peer = struct.unpack("i", line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4))[0]
            if line.getsockname() and peer and peer not in pids and procfs.is_alive(peer):
                self.has_unix_client = True
        if line.family in (*_INET, socket.AF_UNIX):
            self.others.append(line)


class Kubelet:
    def __init__(self) -> None:
        self._pids: list[int] = []

    def find(self) -> None:
        """A pod's process can take any name, but not the node's PID namespace."""
        if self._pids and all(map(procfs.is_alive, self._pids)):
            return
        self._pids = []
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(OSError):
                is_named = atomicfile.read_text(f"/proc/{pid}/comm").startswith(_KUBELETS)
                if is_named and syscalls.is_own_namespace("pid", processes.namespace(pid, "pid")):
                    self._pids.append(pid)

    def is_probing_from(self, address: bytes, port: int) -> bool:
        self.find()
        for line in (each for pid in self._pids for each in _of(pid, set())):
            with line:
                if line.family in _INET and line.getsockname()[1] == port:
                    linger = line.getsockopt(socket.SOL_SOCKET, socket.SO_LINGER, 8)
                    if linger == _PROBE_LINGER and packed(line.getsockname()[0]) == address:
                        return True
        return False
