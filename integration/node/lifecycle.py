"""Start and stop the node, from the host."""

import contextlib
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from integration.node import cgroups, images, paths, software
from integration.node.cache import say
from integration.node.enter import is_running, read_record, start_time

NODE_EXEC = paths.REPO / "integration/node-exec"
# Multiplies every wait of the node and the tests, for slow machines.
PATIENCE = float(os.environ.get("WARMPOD_TEST_PATIENCE", "1"))
START_TIMEOUT = 180 * PATIENCE
_OWN_INIT = "integration.node.init"
_CLUSTER_OBJECTS = f"{paths.INSIDE_REPO}/configs/chart/files/cluster.yaml"


@contextlib.contextmanager
def exclusive():
    if os.geteuid() != 0:
        sys.exit("The node is made of namespaces and cgroups, so this needs root. Use sudo.")
    paths.CACHE.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(paths.CACHE / f"lock{paths.SUFFIX}", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def up(system=software.SYSTEM, init=_OWN_INIT):
    """`system` names a root filesystem in the cache, and `init` the module that becomes PID 1."""
    record = read_record()
    if is_running(record) and record.get("ready"):
        say("already running")
        return
    down()
    software.root_filesystem()
    software.kubernetes()
    archives = [images.pause(), images.python()]
    software.build_package(paths.STATE / "var/lib/wheel")
    start(system, init, archives)


def start(system, init, archives=()):
    """On whatever the node's disk holds."""
    say("starting")
    record = launch(system, init)
    try:
        _wait_for("containerd", "ctr", "--connect-timeout=1s", "version")
        for archive in archives:
            load_image(archive)
        _wait_for("kube-apiserver", "kubectl", "get", "--raw=/readyz")
        if init == _OWN_INIT:
            _wait_for("kube-apiserver", "kubectl", "apply", "-f", _CLUSTER_OBJECTS)
        _wait_for("kube-controller-manager", "kubectl", "get", "serviceaccount/default")
        _wait_for(
            "kubelet", "kubectl", "wait", "--for=condition=Ready", "node/node", "--timeout=5s"
        )
        untainted = 'taints=$(kubectl get node -o jsonpath={..taints}) && [ -z "$taints" ]'
        _wait_for("kube-controller-manager", "sh", "-c", untainted)
    except BaseException:
        down()
        raise
    paths.RECORD.write_text(json.dumps({**record, "ready": True}))
    say("ready. Try: integration/node-exec kubectl get nodes")


def load_image(archive):
    command = [NODE_EXEC, "ctr", "-n", "k8s.io", "images", "import", "--local", "-"]
    with open(archive, "rb") as file:
        subprocess.run(command, stdin=file, stdout=subprocess.DEVNULL, check=True)


def launch(system, init):
    folders = {name: str(folder) for name, folder in cgroups.create().items()}
    record = {"cgroups": list(folders.values())}
    paths.RECORD.write_text(json.dumps(record))
    paths.LOGS.mkdir(parents=True, exist_ok=True)
    unshare = ["unshare", "--mount", "--net", "--pid", "--uts", "--ipc", "--fork"]
    boot = [sys.executable, "-m", "integration.node.boot", json.dumps(folders), system, init]
    with open(paths.LOGS / "init.log", "w") as log:
        parent = subprocess.Popen(
            [*unshare, *boot],
            cwd=paths.REPO,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    while parent.poll() is None:
        if children := Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text():
            record.update(pid=int(children), started=start_time(int(children)))
            paths.RECORD.write_text(json.dumps(record))
            # Until the pivot, a command that entered the node would see the host's files.
            if Path(f"/proc/{record['pid']}/root/run/services").exists():
                break
        time.sleep(0.05)
    return record


def _wait_for(service, *command):
    deadline = time.monotonic() + START_TIMEOUT
    while subprocess.run([NODE_EXEC, *command], capture_output=True).returncode:
        if time.monotonic() > deadline or not is_running(read_record()):
            logs = (paths.LOGS / f"{name}.log" for name in ("init", "warmpod", service))
            tails = (f"--- {log.name}\n{log.read_text()[-3000:]}" for log in logs if log.exists())
            sys.exit("\n".join([*tails, f"The node did not start: {service} never became ready."]))
        time.sleep(0.2)


def cut_power():
    """Ending PID 1 ends every process of the node, and with them its mounts and networks."""
    if record := read_record():
        if is_running(record):
            os.kill(record["pid"], signal.SIGKILL)
        cgroups.thaw(record["cgroups"])
        cgroups.remove(record["cgroups"])


def down():
    cut_power()
    if paths.STATE.exists():
        shutil.rmtree(paths.STATE)
