"""What an install may touch on the machine, for comparing before and after."""

import re

from integration import cluster

PLACES = ("/etc/containerd", "/etc/systemd", "/etc/warmpod", "/etc/default", "/usr/local/sbin")
KUBELETS = ("/var/lib/kubelet/config.yaml", "/var/lib/kubelet/kubeadm-flags.env")


def files():
    """Each one's name, mode, owner and checksum."""
    script = 'find "$@" ! -type d -printf "%p %m %U\\n" -type f -exec md5sum {} +'
    listing = cluster.run("sh", "-c", script, "sh", *PLACES, *KUBELETS, check=False).stdout
    # Some of the places need not exist, so find's exit status says nothing.
    assert re.search(rf"^[0-9a-f]{{32}}  {KUBELETS[0]}$", listing, re.MULTILINE)
    return sorted(listing.splitlines())


def pids(*units):
    return cluster.run("systemctl", "show", "--value", "--property=MainPID", *units).stdout.split()
