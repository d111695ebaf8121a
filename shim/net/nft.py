"""The one adapter for nftables.

Each table belongs to the netlink socket that made it. The kernel removes the table when that
socket closes, so no crash can leave a pod cut off.
"""

import ctypes
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from warmpod.api.errors import SnapshotError, printable
from warmpod.api.events import Reason
from warmpod.linux import syscalls
from warmpod.shim.net import mesh
from warmpod.snapshot.manifest import Network

# CRIU marks the packets that it sends to restore a connection's state.
_CRIUS_MARK = 0xC114


class Table:
    def __init__(self, network: str, purpose: str = "") -> None:
        try:
            self._library = ctypes.CDLL("libnftables.so.1")
        except OSError:
            raise SnapshotError(Reason.NODE_NOT_SET_UP, "libnftables is not installed") from None
        self._library.nft_ctx_new.restype = ctypes.c_void_p
        self._library.nft_ctx_get_output_buffer.restype = ctypes.c_char_p
        self._library.nft_ctx_get_error_buffer.restype = ctypes.c_char_p
        with syscalls.inside("net", network):
            self._context = ctypes.c_void_p(self._library.nft_ctx_new(0))
        self._library.nft_ctx_buffer_output(self._context)
        self._library.nft_ctx_buffer_error(self._context)
        self.name = f"inet warmpod_{os.getpid()}{purpose}"

    def create(self, body: str) -> None:
        self.run(f"table {self.name} {{\nflags owner\n{body}\n}}")

    def run(self, commands: str) -> str:
        if self._library.nft_run_cmd_from_buffer(self._context, commands.encode()):
            error = self._library.nft_ctx_get_error_buffer(self._context).decode().split("\n")[0]
            raise SnapshotError(Reason.NODE_NOT_SET_UP, f"nftables: {printable(error)}")
        return str(self._library.nft_ctx_get_output_buffer(self._context).decode())

    def ports(self, name: str) -> set[int]:
        """The elements of a set."""
        listing = self.run(f"list set {self.name} {name}").partition("elements")[2]
        return set(map(int, re.findall(r"[{,]\s*(\d+)", listing)))

    def close(self) -> None:
        self._library.nft_ctx_free(self._context)


def family(address: str) -> str:
    return "ip6" if ":" in address else "ip"


def ports(numbers: Iterable[int]) -> str:
    """Port 0 stands in for an empty set, which nftables does not allow."""
    return "{ " + (", ".join(str(int(number)) for number in numbers) or "0") + " }"


@contextmanager
def holding_closing_connections(network: str, saved: Network) -> Iterator[None]:
    """CRIU replays a FIN to one end before the other is back, and the answer would draw a reset.

    It also cuts that packet's window to 16 bits, so 64 KiB becomes 0 and the next send would stall.
    """
    if not saved.closing_ports:
        yield
        return
    table, both = Table(network, "closing"), ports(saved.closing_ports)
    try:
        table.create(f"""chain input {{
            type filter hook input priority -20
            meta mark {_CRIUS_MARK} tcp window set 65535 accept
            meta iiftype loopback tcp sport {both} tcp dport {both} drop
        }}""")
        yield
    finally:
        table.close()


@contextmanager
def refusing(network: str, saved: Network) -> Iterator[None]:
    """Keep a snapshot's ports looking closed from outside, as they would early in a cold start."""
    if not saved.tcp_ports and not saved.udp_ports:
        yield
        return
    table = Table(network)
    # A service mesh would pass these on over loopback.
    redirected = f"ct status dnat meta l4proto 6 ct original proto-dst {ports(saved.tcp_ports)}"
    try:
        table.create(f"""chain input {{
            type filter hook input priority -10
            meta iiftype loopback accept
            tcp dport {ports((*saved.tcp_ports, mesh.TUNNEL))} reject with tcp reset
            {redirected} reject with tcp reset
            udp dport {ports(saved.udp_ports)} drop
        }}""")
        yield
    finally:
        table.close()
