"""A bare runc checkpoint and restore of a running container. Runs inside the node.

`dump ID` saves it. `restore URL` brings up a copy, prints the seconds until that has answered, and
ends it. `restore URL lazy` does so with CRIU's lazy pages.
"""

import http.client
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from warmpod.linux import syscalls

WORK = Path("/var/lib/stock")
NETWORK = "/run/stock-network"
OPTIONS = ["--image-path", WORK / "images", "--work-path", WORK / "work", "--tcp-established"]
OPTIONS += ["--file-locks", "--ext-unix-sk", "--manage-cgroups-mode", "ignore"]


def dump(container):
    shutil.rmtree(WORK, ignore_errors=True)
    WORK.mkdir()
    runc = ["runc", "--root", "/run/containerd/runc/k8s.io"]
    bundle = Path("/run/containerd/io.containerd.runtime.v2.task/k8s.io", container)
    # A probe's connection in the dump would be bound to an address that the copy does not have.
    config = Path("/etc/criu/runc.conf")
    config.parent.mkdir(exist_ok=True)
    config.write_text("tcp-close\nskip-in-flight\nnetwork-lock skip\n")
    try:
        subprocess.run([*runc, "checkpoint", "--leave-running", *OPTIONS, container], check=True)
    finally:
        shutil.move(config, WORK / "criu.conf")
    spec = json.loads((bundle / "config.json").read_text())
    spec["root"]["path"] = str(bundle / "rootfs")
    spec["annotations"]["org.criu.config"] = str(WORK / "criu.conf")
    spec["linux"]["cgroupsPath"] = "/stock"
    next(ns for ns in spec["linux"]["namespaces"] if ns["type"] == "network")["path"] = NETWORK
    (WORK / "config.json").write_text(json.dumps(spec))
    if not os.path.exists(NETWORK):
        # `ip netns add` would mount over /run/netns, and the running pods could never be deleted.
        Path(NETWORK).touch()
        subprocess.run(["unshare", f"--net={NETWORK}", "ip", "link", "set", "lo", "up"], check=True)
    os.sync()


def restore(url, lazy=""):
    _, output = os.pipe()
    command = ["runc", "restore", "--detach", "--bundle", WORK, *OPTIONS, "stock"]
    if lazy:
        command.insert(2, "--lazy-pages")
        daemon = ["criu", "lazy-pages", "-D", WORK / "images", "-W", WORK / "work", "--daemon"]
        subprocess.run(daemon, stdout=output, stderr=output, check=True)
    started = time.perf_counter()
    subprocess.run(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, check=True)
    with syscalls.inside("net", NETWORK):
        client = http.client.HTTPConnection("127.0.0.1", 8000)
        client.request("GET", url)
        assert client.getresponse().status == 200
    print(time.perf_counter() - started)
    subprocess.run(["runc", "delete", "--force", "stock"], check=True)


{"dump": dump, "restore": restore}[sys.argv[1]](*sys.argv[2:])
