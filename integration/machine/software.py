"""The programs of the machines that warmpod is installed on."""

import subprocess

from integration.node import debian, software
from integration.node.cache import cached
from integration.node.paths import REPO
from warmpod.api import toml

COMMON = [
    "containerd",
    "containernetworking-plugins",
    "curl",
    "dbus",
    "iproute2",
    "iptables",
    "procps",
    "python3",
    "runc",
    "systemd-sysv",
]
# Its CRIU is too old, so it has none: the chart's image must bring one.
TRIXIE = [*COMMON, "busybox-static", "etcd-server", "git", "nftables", "openssl", "pipx"]
GUEST = [
    *COMMON,
    "apparmor",
    "criu",
    "linux-image-cloud-amd64",
    "nftables",
    "python3-pycriu",
    "python3-venv",
    "qemu-guest-agent",
]


def _debian(name, suite, packages, variant="apt"):
    def build(folder):
        debian.bootstrap(folder, suite, variant, packages, debian.current_keyring())

    return cached(name, packages, build)


def trixie():
    """With containerd 1.7, and the last systemd that runs on cgroup v1."""
    return _debian("trixie", "trixie", TRIXIE)


def guest():
    return _debian("guest", "forky", GUEST)


def wheels(release=None):
    """What pip would download on the trixie machine, which has no network."""
    if release:
        command = ["git", "-C", REPO, "show", f"{release}:pyproject.toml"]
        project = toml.loads(subprocess.check_output(command, text=True))
    else:
        project = toml.loads((REPO / "pyproject.toml").read_text())
    wanted = [*project["project"]["dependencies"], *project["build-system"]["requires"], "pip"]
    name = f"trixie-wheels-{release}" if release else "trixie-wheels"
    return cached(name, wanted, lambda to: debian.pip("download", "3.13", "--dest", to, *wanted))


def helm():
    return software.from_conda("helm", ["kubernetes-helm"]) / "bin/helm"


def promtool():
    return _debian("promtool", "trixie", ["promtool"], "extract") / "usr/bin/promtool"


def libcriu():
    """crun calls CRIU through it. It is unpacked, with what it needs, and not installed."""
    return _debian("libcriu", "forky", ["libcriu2"], "extract")
