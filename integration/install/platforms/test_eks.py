"""As on EKS: a plugin gives a token, and nodeadm writes both configs at every boot.

warmpod is in the node's image, and no command is run on the node itself.
"""

import pytest

from integration import cluster, expect
from integration.machine import lifecycle, platforms, state
from integration.node import pki

FILES = ("/etc/containerd/config.toml", *state.KUBELETS)
NODEADM = f"""[Unit]
Before=containerd.service kubelet.service
[Service]
Type=oneshot
ExecStart=sh -c 'for file in {" ".join(FILES)}; do cp $$file.nodeadm $$file; done'
[Install]
WantedBy=multi-user.target
"""


@pytest.mark.usefixtures("program")
def test_eks(namespace):
    platforms.log_in_by_plugin("/etc/eks/kubeconfig", "v1beta1", {"token": pki.TOKEN})
    cluster.run("mv", "/etc/containerd/conf.d/cri.toml", FILES[0])
    for file in FILES:
        cluster.run("cp", file, f"{file}.nodeadm")
    platforms.write("/etc/systemd/system/nodeadm-config.service", NODEADM)
    cluster.run("systemctl", "enable", "nodeadm-config")
    running = state.pids("containerd", "kubelet")

    cluster.run("warmpod", "install", "--offline")

    assert state.pids("containerd", "kubelet", "warmpod") == [*running, "0"]
    lifecycle.reboot()
    birth = platforms.main_job(namespace)[0].get("/birth")
    lifecycle.reboot()
    assert expect.restored(namespace.start(cluster.template("plain"))).get("/birth") == birth
