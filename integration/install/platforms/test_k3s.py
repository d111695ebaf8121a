"""As on k3s: one service generates containerd's config and runs both, with busybox first."""

import pytest

from integration import cluster
from integration.machine import platforms
from integration.node import pki

DATA = "/var/lib/rancher/k3s"
SOCKET = "/run/k3s/containerd/containerd.sock"
K3S = f"""#!/bin/sh
export PATH={DATA}/data/current/bin:$PATH
cd {DATA}/agent/etc/containerd
cp base config.toml
[ ! -e config.toml.tmpl ] ||
    sed -e '/template "base"/{{r base' -e 'd}}' config.toml.tmpl >config.toml
containerd -c $PWD/config.toml -a {SOCKET} &
containerd=$!
until ctr -a {SOCKET} version; do sleep 0.2; done
given=$(grep -ho 'unix://[^"]*' /etc/rancher/k3s/config.yaml.d/*.yaml)
kubelet --config=/var/lib/kubelet/config.yaml --node-ip={pki.ADDRESS} \\
    --kubeconfig={DATA}/agent/kubelet.kubeconfig \\
    --container-runtime-endpoint=${{given:-unix://{SOCKET}}} &
trap "kill $containerd $!; wait" TERM
wait
"""
UNIT = "[Service]\nExecStart=/usr/local/bin/k3s\nKillMode=process\nDelegate=yes\n"


@pytest.mark.usefixtures("program")
def test_k3s(namespace):
    cluster.run("systemctl", "disable", "--now", "kubelet", "containerd")
    base = cluster.path("/etc/containerd/conf.d/cri.toml").read_text()
    platforms.write(f"{DATA}/agent/etc/containerd/base", base)
    cluster.run("mv", f"{pki.FOLDER}/kubelet.conf", f"{DATA}/agent/kubelet.kubeconfig")
    cluster.path(programs := f"{DATA}/data/current/bin").mkdir(parents=True)
    cluster.run("busybox", "--install", "-s", programs)
    platforms.write("/usr/local/bin/k3s", K3S, 0o755)
    platforms.write("/etc/systemd/system/k3s.service", UNIT)
    cluster.run("systemctl", "start", "k3s")
    namespace.start(cluster.template("plain", annotations={})).ready()

    assert "Found a k3s node" in cluster.run("warmpod", "install").stdout

    platforms.main_job(namespace)
    assert "uninstalled" in cluster.run("warmpod", "uninstall").stdout
    namespace.start(cluster.template("plain", annotations={})).ready()
