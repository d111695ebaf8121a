"""What a node must leave as it found it. The node fixture compares it before and after."""

import os
import re
import socket
from pathlib import Path

from integration.node import boot, cgroups, enter
from warmpod.linux import mounts

SYSCTLS = [
    *boot.KUBELET_SYSCTLS,
    "net/ipv4/ip_forward",
    "net/ipv6/conf/all/forwarding",
    "kernel/core_pattern",
]
OURS = ("warmpod", "kubepods", "containerd", "k8s.io", "cni")
NODES_CGROUP = re.compile("/warmpod-(node|second)")
# The kubelet and containerd mount and unmount below these as pods come and go. The fake GPU
# driver stays installed from one test to the next.
CHANGING = re.compile(
    r"/var/lib/kubelet/pods/|/run/netns/|/var/lib/containerd/tmpmounts/"
    r"|/run/containerd/.*/(rootfs|shm|pinned-namespaces/\w+)$|/run/nvidia/driver$"
    r"|/run/containerd/.*/image-volumes/"
)


def state():
    def ours(names):
        return sorted(name for name in names if any(word in name for word in OURS))

    settings = (Path("/proc/sys", name) for name in SYSCTLS)
    tops = [*cgroups.ROOT.glob("*"), *cgroups.ROOT.glob("*/*")]
    return {
        "hostname": socket.gethostname(),
        "sysctls": {str(file): file.read_text() for file in settings if file.exists()},
        "interfaces": socket.if_nameindex(),
        "routes": Path("/proc/net/route").read_text(),
        "mounts": ours(Path("/proc/self/mounts").read_text().splitlines()),
        "files": ours(
            f"{top}/{name}" for top in ("/run", "/var/lib", "/etc") for name in os.listdir(top)
        ),
        "cgroups": ours(str(top) for top in tops if not NODES_CGROUP.search(str(top))),
    }


def node_mounts():
    """No test may leave them changed: that would be a mount lost or leaked by warmpod."""
    if not enter.is_running(record := enter.read_record()):
        return []
    table = mounts.newest_first(f"/proc/{record['pid']}/mountinfo")
    return sorted((m.path, m.filesystem, m.flags) for m in table if not CHANGING.match(m.path))


def leftovers(record):
    """Of a node that has been taken down."""
    return [
        path
        for path in (*record["cgroups"], f"/proc/{record['pid']}/ns/net")
        if os.path.exists(path)
    ]
