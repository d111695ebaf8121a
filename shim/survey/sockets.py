"""A container's sockets: their kinds, their queues, and where their other ends are."""

import fcntl
import ipaddress
import os
import socket
import struct
import termios
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from warmpod.api.errors import quoted
from warmpod.lifecycle.plan import Container
from warmpod.linux import procfs, socket_tables, syscalls, unix_diag
from warmpod.linux.socket_tables import (
    CLOSE,
    CLOSE_WAIT,
    ESTABLISHED,
    LISTEN,
    SYN_SENT,
    Endpoint,
    IpAddress,
    SocketRow,
    far_end,
    plain,
)
from warmpod.shim.net.peers import Outbound
from warmpod.shim.survey import known
from warmpod.shim.survey.descriptors import HeldDescriptor, has_input
from warmpod.shim.survey.socket_options import Options
from warmpod.shim.workload import agents
from warmpod.snapshot.hazards import finding
from warmpod.snapshot.manifest import Finding, SocketOption, SocketOwner
from warmpod.snapshot.volumes import VolumeKind

# The near and the far end of each TCP socket that the container holds.
_Ends = set[tuple[Endpoint, Endpoint | None]]

_SO_ZEROCOPY, _UDP_CORK, _MPTCP = 60, 1, 262
_PEER = struct.Struct("iii")
_IP = (socket.AF_INET, socket.AF_INET6)


class _Tcp(NamedTuple):
    held: HeldDescriptor
    state: int
    near: Endpoint
    far: Endpoint | None
    # Bytes that it has not read. For a listener, whether it has a connection to accept.
    unread: int


class SocketSurvey:
    """Made and used by a thread that is in the pod's network namespace."""

    def __init__(self, init: int, container: Container, held: list[HeldDescriptor]) -> None:
        self._init, self._own = init, set(map(ipaddress.ip_address, container.addresses))
        persistent = (v for v in container.volumes if v.kind is VolumeKind.PERSISTENT)
        self._shared = tuple(f"{volume.destination}/" for volume in persistent)
        self._by_inode = {int(item.path.removeprefix("socket:[")[:-1]): item for item in held}
        self._options = Options(init)
        self._tcp: list[_Tcp] = []

    def survey(self) -> Iterator[Finding | SocketOption | SocketOwner | Outbound]:
        has_unix, zero_copy = False, []
        for held in self._by_inode.values():
            # Before the pause, a socket may close at any moment.
            with suppress(*procfs.GONE), _taken(held) as line:
                has_unix |= line.family == socket.AF_UNIX
                if obstacle := _obstacle(line):
                    what = f"{held.holder} holds {obstacle}, which CRIU cannot save."
                    yield finding("descriptor", what)
                    continue
                if line.family == socket.AF_UNIX:
                    yield from self._bound(held, line.getsockname())
                    yield from _owner(held, line)
                is_connected = False
                if line.type == socket.SOCK_STREAM and line.family in _IP:
                    self._tcp.append(_tcp(held, line))
                    is_connected = self._tcp[-1].state != LISTEN and self._tcp[-1].far is not None
                elif _loses_datagrams(line):
                    yield finding(
                        "lost-data", f"{held.holder} has a datagram that it has not read."
                    )
                yield from self._options.survey(held, line, is_connected)
                if line.family in _IP and line.getsockopt(socket.SOL_SOCKET, _SO_ZEROCOPY):
                    zero_copy.append(held)
        ends = {(item.near, item.far) for item in self._tcp}
        yield from self._zero_copy_senders(zero_copy, ends)
        yield from self._connections(ends)
        if has_unix:
            yield from self._unix_connections()

    def _bound(self, held: HeldDescriptor, name: str | bytes) -> Iterator[Finding]:
        if name and isinstance(name, str):
            path = os.path.normpath(os.path.join(os.readlink(f"/proc/{held.pid}/cwd"), name))
            if path.startswith(self._shared):
                what = f"{held.holder} has bound a socket to {quoted(path)}"
                yield finding("shared-socket", f"{what}, which other pods share.")

    def _zero_copy_senders(self, holders: list[HeldDescriptor], ends: _Ends) -> Iterator[Finding]:
        """The kernel numbers such sends, and would count from 0 again."""
        # Listeners, and connections that read as closed in a restored pod.
        silent = [item.held for item in self._tcp if (item.far, item.near) not in ends]
        for held in holders:
            if held not in silent:
                yield finding("unknown-state", f"{held.holder} may have sent with SO_ZEROCOPY.")

    def _is_local(self, address: IpAddress) -> bool:
        return address.is_loopback or address in self._own

    def _connections(self, ends: _Ends) -> Iterator[Finding | Outbound]:
        """A connection survives only if the container holds both of its ends."""
        listeners = {item.near[1]: item for item in self._tcp if item.state == LISTEN}
        for held, state, near, far, unread in self._tcp:
            if state == LISTEN:
                if unread and self._has_closed_caller(near[1]):
                    what = f"{held.holder} has not accepted a message for its port {near[1]}."
                    yield finding("lost-data", what)
            elif far is None or (far, near) in ends:
                continue
            elif not self._is_local(far[0]):
                if state == ESTABLISHED and near[1] not in listeners:
                    yield Outbound(held.holder, *far, near[1])
            elif state in (CLOSE, CLOSE_WAIT):
                if unread:
                    what = f"{held.holder} has not read the last {unread} bytes of a connection"
                    yield finding("lost-data", f"{what} within the pod.")
            elif far[1] in listeners and (state in (ESTABLISHED, SYN_SENT) or self._waits(near)):
                what = f"{listeners[far[1]].held.holder} has not accepted a connection"
                yield finding("lost-data", f"{what} that {held.holder} made to port {far[1]}.")
            elif state == ESTABLISHED and not listeners.keys() & {near[1], far[1]}:
                yield Outbound(held.holder, *far, near[1])

    def _waits(self, caller: Endpoint) -> bool:
        return any((row.far_address, row.far_port) == caller for row in self._closed_callers())

    def _has_closed_caller(self, port: int) -> bool:
        # The FIN counts as one byte.
        return any(
            row.near_port == port and self._is_local(row.far_address) and row.unread > 1
            for row in self._closed_callers()
        )

    def _closed_callers(self) -> list[SocketRow]:
        """The pod's connections that their client has closed before they were accepted."""
        rows = socket_tables.rows(self._init, "tcp")
        return [row for row in rows if not row.inode and row.state == CLOSE_WAIT]

    def _unix_connections(self) -> Iterator[Finding]:
        every = unix_diag.sockets()
        waiting = {inode for item in every.values() for inode in item.callers}
        accepted_here = {i for n in self._by_inode if n in every for i in every[n].callers}
        for inode, held in self._by_inode.items():
            if (item := every.get(inode)) is None or item.kind == socket.SOCK_DGRAM:
                continue
            is_outside = item.peer not in self._by_inode if item.peer else inode in waiting
            if is_outside and inode not in accepted_here:
                what = "a Unix connection to another container, or to the node"
            elif 0 in item.callers or (inode in waiting and item.unsent):
                what = "a Unix connection that was used before it was accepted"
            else:
                continue
            yield finding("descriptor", f"{held.holder} holds {what}, which CRIU cannot save.")


def _taken(held: HeldDescriptor) -> socket.socket:
    with syscalls.closing(syscalls.take_descriptor(held.pid, held.fd)) as fd:
        if os.readlink(syscalls.through(fd)) != held.path:
            raise FileNotFoundError(f"descriptor {held.fd} is another file by now")
        return socket.socket(fileno=os.dup(fd))


def _owner(held: HeldDescriptor, line: socket.socket) -> Iterator[SocketOwner | Finding]:
    _, uid, gid = _PEER.unpack(line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size))
    # A socket without a peer has -1 for both.
    if uid > 0 or gid > 0:
        backlog = None
        if line.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            # For a listener, the kernel gives it in place of the unsent bytes.
            backlog = unix_diag.sockets()[os.fstat(line.fileno()).st_ino].unsent
        elif line.getsockname() and not _is_told_of_owners(held.pid):
            what = f"{held.holder} has accepted a Unix connection from user {uid}"
            yield finding("unknown-state", f"{what}, and SO_PEERCRED would give root for it.")
        yield SocketOwner(held.inner, held.fd, uid, gid, backlog)


def _is_told_of_owners(pid: int) -> bool:
    """The agent gives Python the true owner, and the known programs do not ask."""
    return agents.has_agent(pid) or procfs.program(pid) in known.PROGRAMS


def _obstacle(line: socket.socket) -> str:
    if line.family == socket.AF_NETLINK:
        return "a netlink socket with unread messages" if has_input(line.fileno()) else ""
    if line.family == socket.AF_UNIX or (line.family in _IP and line.type == socket.SOCK_RAW):
        return ""
    if line.family not in _IP:
        return f"a socket of the family {getattr(line.family, 'name', line.family)}"
    if line.proto not in known.IP_PROTOCOLS:
        return (
            f"a socket of {'Multipath TCP' if line.proto == _MPTCP else f'protocol {line.proto}'}"
        )
    is_corked = line.proto == socket.IPPROTO_UDP and line.getsockopt(line.proto, _UDP_CORK)
    return "a UDP socket with UDP_CORK" if is_corked else ""


def _loses_datagrams(line: socket.socket) -> bool:
    """CRIU drops an IP socket's datagrams, and the sender's address of a Unix socket's."""
    if line.type == socket.SOCK_STREAM or not has_input(line.fileno()):
        return False
    if line.family != socket.AF_UNIX:
        return True
    with suppress(OSError):
        line.getpeername()
        return False
    with suppress(OSError):
        return bool(line.recvfrom(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)[1])
    return False


def _tcp(held: HeldDescriptor, line: socket.socket) -> _Tcp:
    state = line.getsockopt(socket.SOL_TCP, socket.TCP_INFO, 1)[0]
    host, port, *_ = line.getsockname()
    near = plain(ipaddress.ip_address(host.partition("%")[0])), port
    if state == LISTEN:
        return _Tcp(held, state, near, None, has_input(line.fileno()))
    far = None
    with suppress(OSError):
        far = far_end(line)
    (unread,) = struct.unpack("i", fcntl.ioctl(line, termios.FIONREAD, bytes(4)))
    return _Tcp(held, state, near, far, unread)
