"""The process that carries out a trial restore. It reads one Order from its standard input.

It has PID, mount and network namespaces of its own, and writes only to overlays in RAM. So however
it ends, it leaves no process, mount or file behind.
"""

import ctypes
import fcntl
import ipaddress
import os
import signal
import socket
import struct
import sys

import msgspec

from warmpod.lifecycle.plan import Container
from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux import cgroups, syscalls
from warmpod.linux.oci import Spec
from warmpod.shim.fs import changes
from warmpod.shim.fs.overlay import Overlay
from warmpod.shim.oci import criu, spec
from warmpod.shim.oci.runc import Launch, Runc, RuncError
from warmpod.snapshot.ondisk import Layout

REFUSED = 3

_NAME = "warmpod-trial"
_NEW_MOUNTS, _NEW_UTS, _NEW_IPC, _NEW_PIDS, _NEW_NETWORK = (
    1 << 17,
    1 << 26,
    1 << 27,
    1 << 29,
    1 << 30,
)
_RECURSIVE_SLAVE = 1 << 14 | 1 << 19
_SET_FLAGS, _SET_ADDRESS, _UP, _LOOPBACK = 0x8914, 0x8916, 1, 1
_JOINED = {"network": "net", "ipc": "ipc", "uts": "uts"}


class TrialOrder(msgspec.Struct, frozen=True):
    launch: Launch
    config: Spec
    container: Container
    snapshot: str
    # An empty folder.
    place: str
    # The volumes whose changes the snapshot holds, in the order of their archives.
    scratch: tuple[str, ...]


def main() -> int:
    syscalls.signal_when_parent_dies(signal.SIGKILL)
    order = msgspec.json.decode(sys.stdin.readline(), type=TrialOrder)
    syscalls.call("unshare", _NEW_PIDS)
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    syscalls.signal_when_parent_dies(signal.SIGKILL)
    syscalls.call("unshare", _NEW_MOUNTS | _NEW_NETWORK | _NEW_IPC | _NEW_UTS)
    syscalls.call("mount", None, b"/", None, ctypes.c_ulong(_RECURSIVE_SLAVE), None)
    _mount("proc", "/proc")
    _add_addresses(order.container.addresses)
    _mount("tmpfs", order.place, "mode=700")
    return _restore(order, StateDir(order.place))


def _restore(order: TrialOrder, folder: StateDir) -> int:
    config = _isolated(order, folder)
    spec.write(folder.path, cgroups.with_own_mounts(config))
    paths = ("--root", folder.at("state"), "--bundle", folder.path, "--pid-file", folder.at("pid"))
    arguments = (*paths, *order.launch.switches("--no-pivot"), _NAME)
    runc = Runc(folder, Launch(order.launch.binary, arguments), stdio=(0, 1, 2))
    criu.configure_restore(folder)
    try:
        runc.restore(Layout(order.snapshot).images, spec.cgroups_mode(config))
        return 0
    except RuncError as error:
        print(criu.explain(folder, "restore", error), end="", flush=True)
        return REFUSED
    finally:
        # The restored processes are this one's children now, and runc waits until they are gone.
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        runc.delete()


def _isolated(order: TrialOrder, folder: StateDir) -> Spec:
    """The container's spec, with overlays that have the snapshot's files, and none of its pod."""
    config, layout = order.config, Layout(order.snapshot)
    source = Overlay.at(spec.rootfs(config, order.launch.bundle))
    # With many layers, containerd names them relative to the folder that holds them all.
    os.chdir(os.path.dirname(os.path.dirname(source.upper)))
    lower = [option for option in source.options if option.startswith("lowerdir")]
    _put(layout.rootfs_changes, root := _overlay(source.rootfs, lower, folder.at("root")))
    places = {}
    for index, volume in enumerate(order.container.volumes):
        if os.path.isdir(volume.source) and not volume.read_only:
            # Through a descriptor, because overlayfs gives a comma or a colon in a path a meaning.
            lower = [f"lowerdir={syscalls.through(os.open(volume.source, os.O_PATH))}"]
            places[volume.destination] = _overlay(
                volume.source, lower, folder.at(f"volume-{index}")
            )
    for index, destination in enumerate(order.scratch):
        _put(layout.volume_changes(index), places[destination])
    mounts = [
        {**mount, "source": places[mount["destination"]]}
        if mount["destination"] in places
        else mount
        for mount in config["mounts"]
    ]
    namespaces = [
        {**entry, "path": f"/proc/1/ns/{_JOINED[entry['type']]}"} if entry.get("path") else entry
        for entry in config["linux"]["namespaces"]
    ]
    # No limits. But runc adds no rule for a device that the spec lists, as a privileged one does.
    rules = {"devices": (config["linux"].get("resources") or {}).get("devices") or []}
    linux = {"cgroupsPath": f"/{_NAME}", "namespaces": namespaces, "resources": rules}
    return {
        **config,
        "root": {**config["root"], "path": root},
        "mounts": mounts,
        "hooks": {},
        "annotations": {"org.criu.config": folder.criu_config},
        "linux": config["linux"] | linux,
    }


def _overlay(original: str, lower: list[str], place: str) -> str:
    for path in (place, upper := f"{place}.upper", work := f"{place}.work"):
        os.mkdir(path)
    # The top directory of an overlay is the upper one, and CRIU compares its mode.
    os.chmod(upper, os.stat(original).st_mode)
    _mount("overlay", place, ",".join((*lower, f"upperdir={upper}", f"workdir={work}")))
    return place


def _put(archive: str, place: str) -> None:
    """CRIU checks a file's size, and a program's build id. Other content would only fill RAM."""
    entries = changes.listing(archive)
    empty = {entry for entry in entries if entry.size and not changes.is_program(archive, entry)}
    with syscalls.closing(os.open(place, os.O_PATH)) as root:
        changes.apply(archive, entries, root, empty)


def _mount(kind: str, place: str, options: str = "") -> None:
    names = (kind.encode(), os.fsencode(place), kind.encode())
    syscalls.call("mount", *names, ctypes.c_ulong(0), os.fsencode(options))


def _add_addresses(addresses: tuple[str, ...]) -> None:
    with socket.socket(type=socket.SOCK_DGRAM) as line:
        fcntl.ioctl(line, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    for address in map(ipaddress.ip_address, addresses):
        family, request = socket.AF_INET6, struct.pack("16sIi", address.packed, 128, _LOOPBACK)
        if address.version == 4:
            family = socket.AF_INET
            request = struct.pack("16sH2x4s16x", b"lo:1", family, address.packed)
        with socket.socket(family, socket.SOCK_DGRAM) as line:
            fcntl.ioctl(line, _SET_ADDRESS, request)


if __name__ == "__main__":
    sys.exit(main())
