"""A QEMU guest to install warmpod in, and to reboot.

It has its own kernel, cgroup v2, systemd, containerd 2 and a kubelet with the systemd driver.
It has no API server and no network, so that it is bearable without KVM. Its pods are static.
"""

import base64
import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

from integration import cluster, vm
from integration.machine import layout
from integration.machine import software as machine_software
from integration.node import images, paths, software

WORK = paths.CACHE / "guest"
PATIENCE = 600
CONTAINERD = """# The operator's comment.
version = 3

[plugins."io.containerd.cri.v1.images".pinned_images]
sandbox = "warmpod.test/pause:latest"

[plugins."io.containerd.cri.v1.runtime".cni]
bin_dirs = ["/usr/lib/cni"]

[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.runc.options]
SystemdCgroup = true
"""


def _disk():
    root = WORK / "root"
    # Hard links, so nothing that exists may be written to.
    subprocess.run(["cp", "-al", machine_software.guest(), root], check=True)
    # The node's virtual environment, made as the install page says, on the same release of Debian.
    subprocess.run(
        ["cp", "-al", software.root_filesystem() / "opt/warmpod", root / "opt"], check=True
    )
    os.link((software.kubernetes() / "bin/kubelet").resolve(), root / "usr/local/bin/kubelet")
    os.link(images.pause(), root / "srv/pause.tar")
    os.link(images.python(), root / "srv/python.tar")
    software.build_package(root / "srv")
    shutil.copytree(paths.REPO / "integration/workloads", f"{root}{cluster.WORKLOADS}")
    layout.kubelet(root, "", "systemd", dropping=("tls", "authentication", "x509", "clientCAFile"))
    with open(root / "var/lib/kubelet/config.yaml", "a") as config:
        config.write("enableServer: false\nauthorization: {mode: AlwaysAllow}\n")
        config.write("authentication: {webhook: {enabled: false}}\n")
    shutil.rmtree(root / "etc/containerd")
    layout.write(root, "/etc/containerd/config.toml", CONTAINERD)
    layout.write(root, "/etc/machine-id", f"{os.urandom(16).hex()}\n")
    # A shutdown would wait 90 s for the pause containers, which ignore SIGTERM.
    layout.write(root, "/etc/systemd/system.conf", "[Manager]\nDefaultTimeoutStopSec=15s\n")
    layout.write(root, "/etc/hostname", "guest\n")
    subprocess.run(["mke2fs", "-q", "-t", "ext4", "-d", root, WORK / "disk", "8G"], check=True)
    return root


class Guest:
    """Commands reach it through QEMU's guest agent."""

    def __init__(self, line):
        self._line, self._replies = line, line.makefile("rb")

    def _ask(self, name, **arguments):
        self._line.sendall(json.dumps({"execute": name, "arguments": arguments}).encode() + b"\n")
        reply = json.loads(self._replies.readline())
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply["return"]

    def run(self, script, stdin="", check=True):
        options = {
            "capture-output": "merged",
            "input-data": base64.b64encode(stdin.encode()).decode(),
        }
        pid = self._ask("guest-exec", path="/bin/sh", arg=["-ec", script], **options)["pid"]
        deadline = time.monotonic() + PATIENCE
        while not (ended := self._ask("guest-exec-status", pid=pid))["exited"]:
            if time.monotonic() > deadline:
                raise TimeoutError(script)
            time.sleep(0.5)
        output = base64.b64decode(ended.get("out-data", "")).decode()
        if check and ended.get("exitcode") != 0:
            raise RuntimeError(f"{script} failed:\n{output}")
        return output


@contextmanager
def prepared():
    shutil.rmtree(WORK, ignore_errors=True)
    WORK.mkdir(parents=True)
    try:
        yield _disk()
    finally:
        shutil.rmtree(WORK)


@contextmanager
def booted(root):
    """It is shut down properly at the end of the block."""
    ours, theirs = socket.socketpair()
    (log := paths.REPO / "build/guest.log").parent.mkdir(exist_ok=True)
    # Two emulated cores can race over code that this kernel patches, and it then panics.
    cores = int(os.environ.get("WARMPOD_GUEST_CORES", 2))
    command = vm.qemu(root, WORK / "disk", "", cores)
    command += ["-chardev", f"file,id=log,path={log},append=on", "-serial", "chardev:log"]
    command += ["-device", "virtio-serial"]
    command += ["-chardev", f"socket,id=agent,fd={theirs.fileno()}"]
    command += ["-device", "virtserialport,chardev=agent,name=org.qemu.guest_agent.0"]
    with ours, subprocess.Popen(command, pass_fds=[theirs.fileno()]) as qemu:
        try:
            theirs.close()
            ours.settimeout(PATIENCE)
            guest = Guest(ours)
            guest.run("systemctl is-system-running --wait", check=False)
            yield guest
            guest.run("systemd-run --on-active=1 systemctl reboot")
            qemu.wait(PATIENCE)
        finally:
            qemu.kill()
