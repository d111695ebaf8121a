"""The adapter for CRIU's image files: make a dump fit any pod, and then fit it to one."""

import ipaddress
import os
import re
import socket
import struct
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from warmpod.api.errors import SnapshotError, quoted
from warmpod.api.events import Reason
from warmpod.gpu.devices import REQUEST_MOUNT
from warmpod.linux import atomicfile
from warmpod.linux.socket_tables import CLOSE, ESTABLISHED, LISTEN, Endpoint, IpAddress, address_of
from warmpod.snapshot.manifest import Network

# pycriu would choose protobuf's pure Python parser, which is many times slower.
os.environ.setdefault("PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION", "upb")
try:
    from pycriu.images import pb as pb
except ImportError as error:
    raise SnapshotError(Reason.NODE_NOT_SET_UP, f"pycriu cannot be imported: {error}") from None

FILES = "files.img"
HEADER_BYTES = 8
_EXTERNAL = 1
_UNUSED_MOUNT_GROUPS = 1 << 30
# The kubelet keeps a volume's files in a folder named after the time, which ..data points to.
_DATED = re.compile(r"/\.\.\d{4}(_\d\d){5}\.\d+(?=/|$)")


def frames(file: BinaryIO) -> Iterator[bytes]:
    """After an image's header come messages that each follow their length."""
    while head := file.read(4):
        yield file.read(struct.unpack("I", head)[0])


def framed(message: Any) -> bytes:
    payload: bytes = message.SerializeToString()
    return struct.pack("I", len(payload)) + payload


def pages_path(folder: str, number: int) -> str:
    return os.path.join(folder, f"pages-{number}.img")


class Image:
    def __init__(self, path: str, kind: Any) -> None:
        with open(path, "rb") as file:
            self._header = file.read(HEADER_BYTES)
            self.entries = [kind.FromString(frame) for frame in frames(file)]

    def each(self, field: str) -> list[Any]:
        return [getattr(entry, field) for entry in self.entries if entry.HasField(field)]

    def write(self, path: str) -> None:
        atomicfile.write_bytes(path, self._header + b"".join(map(framed, self.entries)))


def generalise(
    folder: str, addresses: tuple[str, ...], may_differ: Callable[[str], bool]
) -> Network:
    """Take out of a fresh dump what ties it to the source pod, other than its addresses."""
    path = os.path.join(folder, FILES)
    image = Image(path, pb.file_entry)
    for file in image.each("reg"):
        if isinstance(file.name, str):
            file.name = _DATED.sub("/..data", file.name)
        if may_differ(os.fsdecode(file.name)):
            for field in ("size", "build_id"):
                file.ClearField(field)
    for watch in (watch for file in image.each("ify") for watch in file.wd):
        if not watch.f_handle.path:
            raise SnapshotError(
                Reason.DUMP_FAILED, "inotify watches a file that has no name any more"
            )
        watch.f_handle.path = _DATED.sub("/..data", watch.f_handle.path)
    for timer in image.each("tfd"):
        # A periodic timer that has fired shows no time left until it is read. CRIU would disarm it.
        if timer.ticks and not (timer.vsec or timer.vnsec):
            timer.vsec, timer.vnsec = timer.isec, timer.insec
    own = set(map(ipaddress.ip_address, addresses))
    sockets = image.each("isk")
    _close_outside_connections(folder, sockets)
    network = _network(sockets, addresses, own)
    image.write(path)
    _generalise_mounts(folder)
    return network


def readdress(source: str, target: str, old: tuple[str, ...], new: tuple[str, ...]) -> None:
    """Fill `target` with links to the images, and a copy of the one that names addresses."""
    image = Image(os.path.join(source, FILES), pb.file_entry)
    successors = {address.version: address for address in map(ipaddress.ip_address, new)}
    former = set(map(ipaddress.ip_address, old))
    for words in (words for item in image.each("isk") for words in (item.src_addr, item.dst_addr)):
        if (address := address_of(words)) in former:
            if address.version not in successors:
                detail = (
                    f"the source pod used an IPv{address.version} address, and this pod has none"
                )
                raise SnapshotError(Reason.HOST_DIFFERS, detail)
            packed = successors[address.version].packed
            words[-len(packed) // 4 :] = struct.unpack(f"{len(packed) // 4}I", packed)
    os.mkdir(target, 0o700)
    image.write(os.path.join(target, FILES))
    for name in set(os.listdir(source)) - {FILES}:
        # CRIU opens some after it has changed its root, where a symbolic link would lead nowhere.
        os.link(os.path.join(source, name), os.path.join(target, name))


def _generalise_mounts(folder: str) -> None:
    for name in (name for name in os.listdir(folder) if name.startswith("mountpoints-")):
        image = Image(path := os.path.join(folder, name), pb.mnt_entry)
        # A restored pod asks for its GPUs with other mounts, and CRIU would miss these.
        image.entries = [
            e for e in image.entries if not REQUEST_MOUNT.fullmatch(os.fsdecode(e.mountpoint))
        ]
        # CRIU copies one volume's link to the node to all that had the same master, which fails
        # unless that volume contains the others.
        for entry in image.entries:
            if entry.ext_key and entry.master_id and not entry.shared_id:
                entry.master_id = _UNUSED_MOUNT_GROUPS + entry.mnt_id
        image.write(path)


def reaches_outside(folder: str) -> bool:
    """Whether a socket names one of the pod's interfaces, or another container's Unix socket."""
    image = Image(os.path.join(folder, FILES), pb.file_entry)
    devices = (item.ifname or item.opts.so_bound_dev for item in image.each("isk"))
    return any(devices) or any(item.uflags & _EXTERNAL for item in image.each("usk"))


def second_names(folder: str) -> dict[str, str]:
    """The hard links that CRIU made to files whose name is gone, and those names."""
    if not os.path.exists(path := os.path.join(folder, "remap-fpath.img")):
        return {}
    remaps = Image(path, pb.remap_file_path_entry).entries
    files = Image(os.path.join(folder, FILES), pb.file_entry)
    names = {file.id: os.path.join("/", os.fsdecode(file.name)) for file in files.each("reg")}
    return {names[r.remap_id]: names[r.orig_id] for r in remaps if r.remap_type == pb.LINKED}


def _ends(item: Any) -> tuple[Endpoint, Endpoint]:
    return (address_of(item.src_addr), item.src_port), (address_of(item.dst_addr), item.dst_port)


def _close_outside_connections(folder: str, sockets: list[Any]) -> None:
    """A connection goes on only if both ends are in the dump. The rest read as closed."""
    connected = [item for item in sockets if item.proto == socket.IPPROTO_TCP and item.dst_port]
    present = {_ends(item) for item in connected}
    for item in connected:
        near, far = _ends(item)
        if (far, near) in present:
            continue
        item.state, item.shutdown, item.src_port, item.dst_port = CLOSE, pb.BOTH, 0, 0
        for words in (item.src_addr, item.dst_addr):
            words[:] = [0] * len(words)
        # It holds what was queued to be sent or read.
        atomicfile.remove(os.path.join(folder, f"tcp-stream-{item.ino:x}.img"))


def _network(sockets: list[Any], addresses: tuple[str, ...], own: set[IpAddress]) -> Network:
    used = {address for item in sockets for address, _ in _ends(item)}
    for address in {address_of(item.src_addr) for item in sockets} - own:
        if not (address.is_unspecified or address.is_loopback or address.is_multicast):
            detail = f"a socket is bound to {quoted(str(address))}, which is not the pod's address"
            raise SnapshotError(Reason.DUMP_FAILED, detail)
    udp = {item.src_port for item in sockets if item.proto == socket.IPPROTO_UDP}
    connected = (item for item in sockets if item.proto == socket.IPPROTO_TCP and item.dst_port)
    closing = [item for item in connected if item.state != ESTABLISHED]
    return Network(
        addresses,
        uses_addresses=bool(used & own),
        tcp_ports=tuple(sorted({item.src_port for item in sockets if item.state == LISTEN})),
        udp_ports=tuple(sorted(udp - {0})),
        closing_ports=tuple({port for item in closing for _, port in _ends(item)}),
    )
