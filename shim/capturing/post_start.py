"""Whether a snapshot can stand in for the container's postStart hook.

It can if the hook did the same as it would in any pod, and only to this container.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from warmpod.api.errors import quoted
from warmpod.lifecycle.plan import CapturePlan
from warmpod.lifecycle.state import PostStart
from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux import processes, syscalls, trees
from warmpod.shim.fs import usage
from warmpod.shim.fs.overlay import Overlay
from warmpod.shim.fs.watcher import Watcher
from warmpod.shim.net import nft, prober
from warmpod.shim.net.pod_network import PodNetwork
from warmpod.shim.net.prober import Failure
from warmpod.shim.workload import agents
from warmpod.snapshot import hazards
from warmpod.snapshot.manifest import Finding
from warmpod.snapshot.volumes import VolumeKind

_HOSTNAME = ("hostname", "gethostname", "uname", "nodename", "HOSTNAME")
_PATH = re.compile(r"[\w./@+-]*[./][\w./@+-]+")
# Scripts and what they write are searched up to these limits.
_MAX_BYTES, _MAX_FILES = 256 << 10, 1000
_DNS = 53


class PostStartWatch:
    """Made before the container starts."""

    def __init__(
        self, folder: StateDir, plan: CapturePlan, init: int, pod: PodNetwork, watcher: Watcher
    ) -> None:
        self._folder, self._plan, self._init, self._pod = folder, plan, init, pod
        self._watcher = watcher
        watcher.notes_visitors = True
        # The local ports of the container's own sockets, and the ports of each call that was made.
        self._own: set[int] = set()
        self._calls: list[tuple[int, int]] | None = None
        self._table = nft.Table(pod.namespace, "hook")
        pairs = "type inet_service . inet_service; flags dynamic; size 65535;"
        self._table.create(f"""
            set local {{ {pairs} }}
            set remote {{ {pairs} }}
            chain first {{
                meta oiftype loopback add @local {{ th sport . th dport }} accept
                add @remote {{ th sport . th dport }}
            }}
            chain output {{
                type filter hook output priority -5
                meta mark {prober.MARK} accept
                tcp flags & (syn | ack) == syn jump first
                udp dport != {_DNS} jump first
            }}""")

    def check(self) -> Failure | None:
        """Call often, because a connection is known to be the container's only while it is open."""
        if self._calls is not None:
            return None
        self._own |= self._pod.ports_of(processes.socket_inodes(processes.tree(self._init)))
        if self._folder.read_state().post_start is not PostStart.DONE:
            return Failure("its postStart hook has not ended", unheard=True)
        # A hook may ask its own server before that listens. `findings` knows the server's ports.
        self._calls = [(port, -to) for port, to in self._pairs("remote")] + self._pairs("local")
        self._table.close()
        return None

    def may_have_made(self, own_port: int) -> bool:
        """Whether a call from that port may have been the hook's."""
        return own_port not in self._own and any(port == own_port for port, _ in self._calls or ())

    def findings(self, usages: list[usage.FileUse], rootfs: str) -> list[Finding]:
        """The container is frozen, and the watcher has stopped."""
        with syscalls.closing(processes.root(self._init)) as root:
            deeds = [
                *self._named(root),
                *self._visits(usages),
                *self._kept(root, Overlay.at(rootfs)),
                *self._callees(),
            ]
        return [hazards.finding(hazards.POST_START, f"the postStart hook {d}.") for d in deeds]

    def _named(self, root: int) -> Iterator[str]:
        """In its command, or in a script that the command names."""
        capture, text = self._plan.capture, " ".join(self._plan.container.post_start)
        for path in sorted(set(_PATH.findall(text)))[:_MAX_FILES]:
            script = _content(root, os.path.join(os.readlink(f"/proc/{self._init}/cwd"), path))
            text += " " + os.fsdecode(script) if b"\0" not in script else ""
        for name in dict.fromkeys((*capture.downward_env, *capture.recurring_env, *_HOSTNAME)):
            if re.search(rf"\b{re.escape(name)}\b", text):
                yield f"uses {quoted(name)}"

    def _visits(self, usages: list[usage.FileUse]) -> Iterator[str]:
        own_files = {*self._plan.capture.per_pod_files, "/etc/hostname"}
        for path, is_written in self._watcher.visited.items():
            found = usage.locate(usages, path)
            if not found or found[0].ignores(found[1]):
                continue
            if is_written and found[0].volume.kind is VolumeKind.PERSISTENT:
                yield f"wrote {quoted(path)}, on a persistent volume"
            # The kubelet's files are links into a dated folder.
            elif re.sub(r"/\.\.[^/]+", "", path) in own_files:
                yield f"read {quoted(path)}"

    def _kept(self, root: int, overlay: Overlay) -> Iterator[str]:
        """It may have got the pod's name in a way that its text does not show."""
        paths = [path for path, is_written in self._watcher.visited.items() if is_written]
        with syscalls.closing(os.open(overlay.upper, os.O_PATH)) as upper, suppress(trees.TooLarge):
            paths += (f"/{path}" for path, _ in trees.walk(upper, ".", _MAX_FILES))
        pod = self._plan.container.pod
        values = {*agents.telling_values(self._plan).values(), *self._plan.container.addresses}
        wanted = "|".join(map(re.escape, (*values, pod.uid)))
        for path in paths[: 2 * _MAX_FILES]:
            is_kubelets = path in ("/etc/hosts", "/etc/hostname", "/etc/resolv.conf")
            if not is_kubelets and re.search(rf"({wanted})\b", os.fsdecode(_content(root, path))):
                yield f"may have put the pod's name or address in {quoted(path)}"

    def _callees(self) -> Iterator[str]:
        own = self._own | self._pod.ports_of(processes.socket_inodes(processes.tree(self._init)))
        for to in sorted({to for port, to in self._calls or () if not {port, to} & own}):
            yield f"may have called port {abs(to)} of another {'host' if to < 0 else 'container'}"

    def _pairs(self, name: str) -> list[tuple[int, int]]:
        listing = self._table.run(f"list set {self._table.name} {name}").partition("elements")[2]
        return [(int(port), int(to)) for port, to in re.findall(r"(\d+) \. (\d+)", listing)]


def _content(root: int, path: str) -> bytes:
    return trees.small_file(root, path, _MAX_BYTES)
