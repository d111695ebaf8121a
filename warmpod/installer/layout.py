"""Find out how this node runs its kubelet and its containerd."""

import glob
import os
import re
import shutil
import subprocess
from contextlib import suppress
from typing import NamedTuple

from warmpod.api.errors import WarmpodError
from warmpod.installer import edits, kubelet_config, systemd
from warmpod.linux import command_line
from warmpod.linux.command_line import CommandLine

SEARCH_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_RANCHER_UNITS = {"k3s": "k3s", "k3s-agent": "k3s", "rke2-server": "rke2", "rke2-agent": "rke2"}
_DROP_INS = ("", "/conf.d", "/config.toml.d", "/config-v3.toml.d")
_RANCHER_CONFIG = "/etc/rancher/{}/config.yaml"
_RANCHER_SOCKET = "/run/k3s/containerd/containerd.sock"


class NodeLayout(NamedTuple):
    # kubeadm stands for every node with a kubelet.service and a containerd.service.
    name: str
    kubelet_unit: str
    containerd_unit: str
    # The socket that the kubelet calls now.
    socket: str
    containerd_config: str
    # Where containerd finds a runtime that has no absolute path.
    search_path: str
    kubelet: CommandLine = CommandLine()
    kubelet_unit_files: tuple[str, ...] = ()
    # For k3s and RKE2: the file that passes a flag on to the kubelet.
    drop_in: str = ""
    # containerd's own program, if it is known.
    containerd_program: str = ""

    @property
    def watched(self) -> list[str]:
        """All the usual folders of containerd's config, so that the unit need not change."""
        own = [os.path.dirname(self.containerd_config)] if self.containerd_config else []
        rancher = [f"/var/lib/rancher/{name}/agent/etc/containerd" for name in ("k3s", "rke2")]
        tops = dict.fromkeys(("/etc/containerd", *rancher, *own))
        return [f"{top}{below}" for top in tops for below in _DROP_INS]


# For a node image, whose services do not run yet.
UNKNOWN = NodeLayout("new", "kubelet.service", "containerd.service", "", "", SEARCH_PATH)


def find() -> NodeLayout:
    if not systemd.is_init():
        raise WarmpodError(
            "systemd is not running here", "Run this on the node itself, not in a container."
        )
    for name, product in _RANCHER_UNITS.items():
        if (unit := systemd.unit(f"{name}.service")).is_active:
            return _rancher(product, _safe_to_restart(unit))
    kubelet, containerd = systemd.unit("kubelet.service"), systemd.unit("containerd.service")
    for unit in (kubelet, containerd):
        if not unit.is_active:
            raise WarmpodError(
                f"{unit.name} is not running, and neither is k3s or RKE2",
                "Bring the node up first: warmpod learns from the running programs what to change.",
            )
    runtime = command_line.of(_safe_to_restart(containerd).pid)
    return _kubeadm(kubelet, command_line.of(kubelet.pid), runtime)


def from_units() -> NodeLayout:
    """As the services will be started next, whether or not they run."""
    for name, product in _RANCHER_UNITS.items():
        if systemd.is_wanted(f"{name}.service"):
            return _rancher(product, systemd.unit(f"{name}.service"))
    kubelet, runtime = systemd.unit("kubelet.service"), systemd.command("containerd.service")
    found = _kubeadm(kubelet, systemd.command(kubelet.name), runtime)
    return found._replace(containerd_program=runtime.words[0] if runtime.words else "")


def is_modern(node: NodeLayout) -> bool:
    """Whether containerd is version 2 or later, without asking the running one."""
    program = node.containerd_program or shutil.which("containerd", path=node.search_path)
    with suppress(OSError, subprocess.SubprocessError):
        said = subprocess.check_output(
            [program or "containerd", "--version"], text=True, timeout=10
        )
        if version := re.search(r"\bv?(\d+)\.\d+\.\d+", said):
            return int(version[1]) >= 2
    # The program is a script, or is not unpacked yet. Only containerd 2 reads config version 3.
    return bool(re.search(rb"(?m)^version *= *[3-9]", edits.read(node.containerd_config) or b""))


def _kubeadm(kubelet: systemd.Unit, caller: CommandLine, runtime: CommandLine) -> NodeLayout:
    return NodeLayout(
        name="kubeadm",
        kubelet_unit=kubelet.name,
        containerd_unit="containerd.service",
        socket=kubelet_config.socket_of(caller),
        containerd_config=runtime.path("--config", "-config", "-c")
        or "/etc/containerd/config.toml",
        search_path=runtime.search_path or SEARCH_PATH,
        kubelet=caller,
        kubelet_unit_files=kubelet.files,
    )


def _safe_to_restart(unit: systemd.Unit) -> systemd.Unit:
    if unit.kill_mode not in ("process", "none"):
        raise WarmpodError(
            f"A restart of {unit.name} would kill the node's pods",
            f"Give it KillMode=process with `systemctl edit {unit.name}`.",
        )
    return unit


def _rancher(product: str, unit: systemd.Unit) -> NodeLayout:
    main = _RANCHER_CONFIG.format(product)
    given: dict[str, str] = {}
    for path in (main, *sorted(glob.glob(f"{main}.d/*.y*ml"))):
        given |= kubelet_config.document(path, edits.read(path))
    # These programs overwrite their command line, so it is read from the unit.
    words = " ".join(edits.text(edits.read(path)) for path in unit.files).split()
    command = CommandLine(tuple(word.strip("'\"") for word in words if word != "\\"))
    if command.flag("--container-runtime-endpoint") or given.get("container-runtime-endpoint"):
        raise WarmpodError(
            f"{product} is set to use a runtime other than its own containerd",
            "Follow the steps by hand on the installer page of the manual.",
        )
    data = command.flag("--data-dir", "-d") or given.get("data-dir")
    data = data or f"/var/lib/rancher/{product}"
    # Both are links that follow an upgrade.
    programs = os.path.join(data, "data/current/bin" if product == "k3s" else "bin")
    return NodeLayout(
        name=product,
        kubelet_unit=unit.name,
        containerd_unit=unit.name,
        socket=_RANCHER_SOCKET,
        containerd_config=os.path.join(data, "agent/etc/containerd/config.toml"),
        search_path=f"{programs}:{SEARCH_PATH}",
        drop_in=f"{main}.d/zz-warmpod.yaml",
    )
