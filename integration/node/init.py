"""PID 1 of the node: set it up, keep its services running, and reap orphans.

A service that exits is started again, unless /run/services/NAME.hold exists. Its pid is in
/run/services/NAME.pid and its output in /var/log/NAME.log. If /run/services/warmpod.activated
exists when the proxy starts, this process holds its socket, as systemd does on a real node.
"""

import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

from integration.node import pki
from integration.node.paths import INSIDE_SOFTWARE

RUN = Path("/run/services")
K = pki.FOLDER
SERVICES = {
    "etcd": "etcd --data-dir=/run/etcd --unsafe-no-fsync --log-level=warn",
    "containerd": "containerd",
    "warmpod": "warmpod serve",
    "kube-apiserver": f"""kube-apiserver --etcd-servers=http://127.0.0.1:2379
        --feature-gates=ImageVolume=true,MutatingAdmissionPolicy=true
        --runtime-config=admissionregistration.k8s.io/v1beta1=true
        --advertise-address={pki.ADDRESS} --service-cluster-ip-range=10.96.0.0/16
        --tls-cert-file={K}/server.crt --tls-private-key-file={K}/server.key
        --client-ca-file={K}/ca.crt --authorization-mode=Node,RBAC --token-auth-file={K}/tokens.csv
        --enable-admission-plugins=NodeRestriction --allow-privileged
        --service-account-issuer=https://node --service-account-key-file={K}/server.crt
        --service-account-signing-key-file={K}/server.key
        --kubelet-client-certificate={K}/admin.crt --kubelet-client-key={K}/admin.key
        --kubelet-preferred-address-types=InternalIP""",
    "kube-controller-manager": f"""kube-controller-manager --kubeconfig={K}/admin.conf
        --leader-elect=false --secure-port=0 --root-ca-file={K}/ca.crt
        --service-account-private-key-file={K}/server.key""",
    "kube-scheduler": f"""kube-scheduler --kubeconfig={K}/admin.conf
        --leader-elect=false --secure-port=0""",
    "kubelet": f"""kubelet --config={K}/kubelet.yaml --kubeconfig={K}/kubelet.conf
        --node-ip={pki.ADDRESS}""",
}
# These back off for many seconds if they start before the API server answers.
AFTER_API = {"kube-controller-manager", "kube-scheduler", "kubelet"}
# The last one that `warmpod serve` writes. containerd asks it what it can do when it starts.
WRAPPER = Path("/var/lib/warmpod/bin/nvidia-container-runtime")
SOCKET = Path("/run/warmpod/cri.sock")
_held = []


def install():
    """What any node of the cluster needs."""
    shutil.copytree(Path(__file__).with_name("etc"), "/etc", dirs_exist_ok=True)
    Path("/etc/hosts").write_text(f"127.0.0.1 localhost\n::1 localhost\n{pki.ADDRESS} node\n")
    Path("/etc/resolv.conf").write_text("")
    for program in Path(INSIDE_SOFTWARE, "kubernetes/bin").glob("kube*"):
        Path("/usr/local/bin", program.name).symlink_to(program)
    # containerd asks each runtime what it can do when it starts.
    shutil.copy(Path(__file__).parents[1] / "standin/nvidia-container-runtime", "/usr/local/bin")
    # Duplicate address detection would add a second to the start of every pod.
    Path("/proc/sys/net/ipv6/conf/default/accept_dad").write_text("0")
    (K / "manifests").mkdir()
    (wheel,) = Path("/var/lib/wheel").iterdir()
    subprocess.run(["pip", "install", "--quiet", "--no-index", "--no-deps", wheel], check=True)


def set_up():
    install()
    links = f"""link set lo up
        link add node0 type bridge
        address add {pki.ADDRESS}/32 dev node0
        link set node0 up"""
    subprocess.run(["ip", "-batch", "-"], input=links, text=True, check=True)
    pki.create()
    RUN.mkdir()


def activation_socket():
    if not (RUN / "warmpod.activated").exists():
        while _held:
            _held.pop().close()
    elif not _held:
        SOCKET.unlink(missing_ok=True)
        _held.append(socket.create_server(str(SOCKET), family=socket.AF_UNIX, backlog=4096))
        SOCKET.chmod(0o600)
    return _held[0] if _held else None


def start(name, command):
    argv = command.split()
    log = (os.POSIX_SPAWN_OPEN, 1, f"/var/log/{name}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    actions = [(*log, 0o600), (os.POSIX_SPAWN_DUP2, 1, 2)]
    if name == "warmpod" and (listener := activation_socket()):
        actions.append((os.POSIX_SPAWN_DUP2, listener.fileno(), 3))
        argv = ["sh", "-c", f"LISTEN_PID=$$ LISTEN_FDS=1 exec {command}"]
    pid = os.posix_spawnp(argv[0], argv, os.environ, file_actions=actions, setsid=True)
    (staged := RUN / f"{name}.new").write_text(str(pid))
    staged.replace(RUN / f"{name}.pid")
    return pid


def api_is_ready():
    return subprocess.run(["kubectl", "get", "--raw=/readyz"], capture_output=True).returncode == 0


def supervise(services):
    os.chdir("/")
    running = {}
    api_was_ready = False
    while True:
        api_was_ready = api_was_ready or (bool(running) and api_is_ready())
        waiting = set() if api_was_ready else set(AFTER_API)
        if not WRAPPER.exists():
            waiting.add("containerd")
        for name in services.keys() - running.values() - waiting:
            if not (RUN / f"{name}.hold").exists():
                running[start(name, services[name])] = name
        # With every service up there is nothing to do until a child exits.
        pid, _ = os.waitpid(-1, 0 if len(running) == len(services) else os.WNOHANG)
        if not pid or running.pop(pid, None):
            time.sleep(0.2)


if __name__ == "__main__":
    set_up()
    supervise(SERVICES)
