"""A second node in the first one's cluster, for the tests that need two.

It starts with copies of some of the first one's folders, and has a disk of its own.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from integration.node import images, lifecycle, paths, pki, software

NAME = "second"
_FIRST = paths.CACHE / f"node{paths.SUFFIX}"
ENVIRONMENT = {**os.environ, paths.IS_SECOND: "1"}
_COPIED = ("etc/kubernetes", "etc/warmpod", "root")


def run(action):
    if action == "up" or (paths.CACHE / f"{NAME}{paths.SUFFIX}").exists():
        command = [sys.executable, "-m", "integration.node.second", action]
        subprocess.run(command, cwd=paths.REPO, env=ENVIRONMENT, check=True)


def load_image(archive):
    command = [sys.executable, "-m", "integration.node.second", "load", str(archive)]
    subprocess.run(command, cwd=paths.REPO, env=ENVIRONMENT, check=True)


def _ip(pid, commands):
    enter = ["nsenter", f"--net=/proc/{pid}/ns/net", *software.on_host("ip")]
    subprocess.run([*enter, "-batch", "-"], input=commands, text=True, check=True)


def _up():
    lifecycle.down()
    first = json.loads((_FIRST / "node.json").read_text())["pid"]
    shutil.copytree(_FIRST / "var/lib/wheel", paths.STATE / "var/lib/wheel")
    for folder in _COPIED:
        shutil.copytree(Path(f"/proc/{first}/root", folder), paths.STATE / "var/lib/seed" / folder)
    own = lifecycle.launch(software.SYSTEM, "integration.node.second_init")["pid"]
    ours, theirs = pki.SECOND_ADDRESS, pki.ADDRESS
    _ip(
        first,
        f"""link add {NAME} type veth peer name node0 netns {own}
        link set {NAME} up
        route add {ours} dev {NAME} src {theirs}
        route add 10.89.0.0/16 via {ours} src {theirs}""",
    )
    _ip(
        own,
        f"""link set lo up
        address add {ours} peer {theirs} dev node0
        link set node0 up""",
    )
    deadline = time.monotonic() + lifecycle.START_TIMEOUT
    while not Path(f"/proc/{own}/root/run/containerd/containerd.sock").exists():
        if time.monotonic() > deadline:
            sys.exit(f"The second node did not start:\n{(paths.LOGS / 'init.log').read_text()}")
        time.sleep(0.1)
    for archive in (images.pause(), images.python()):
        lifecycle.load_image(archive)


if __name__ == "__main__":
    actions = {"up": _up, "down": lifecycle.down, "load": lifecycle.load_image}
    actions[sys.argv[1]](*map(Path, sys.argv[2:]))
