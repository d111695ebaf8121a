"""The node keeps its contract, and leaves its host alone."""

import os
import subprocess
import sys
from pathlib import Path

from integration import cluster
from integration.node import boot, cgroups, enter, paths


def test_node_exec_passes_on_stdin_stdout_and_the_exit_status():
    done = cluster.run("sh", "-c", "tr a-z A-Z; exit 7", stdin="hello", check=False)

    assert (done.stdout, done.returncode) == ("HELLO", 7)


def test_starting_it_again_does_nothing():
    before = enter.read_record()

    subprocess.run([sys.executable, "-m", "integration.node", "up"], cwd=paths.REPO, check=True)

    assert enter.read_record() == before


def test_every_process_is_in_the_nodes_namespaces_and_under_its_memory_cap(namespace):
    namespace.start(cluster.template("plain")).ready()
    record = enter.read_record()
    (top,) = (Path(f) for f in record["cgroups"] if any(Path(f).glob("memory.*max*")))
    cap = top / ("memory.max" if cgroups.is_v2() else "memory.limit_in_bytes")
    capped = {pid for file in top.rglob("cgroup.procs") for pid in file.read_text().split()}
    commands = " ".join(
        Path(f"/proc/{pid}/comm").read_text() for pid in capped if enter.start_time(pid)
    )

    assert int(cap.read_text()) == cgroups.MEMORY_CAP
    assert {"kubelet", "containerd", "warmpod", "busybox", "etcd"} <= set(commands.split())
    for kind in ("mnt", "net", "pid", "uts", "ipc", "cgroup"):
        assert os.readlink(f"/proc/{record['pid']}/ns/{kind}") != os.readlink(
            f"/proc/self/ns/{kind}"
        )


def test_kubelets_settings_go_to_private_files():
    for name in boot.KUBELET_SYSCTLS:
        assert cluster.path(f"/proc/sys/{name}").samefile(
            paths.STATE / f"sysctl.{name.replace('/', '.')}"
        )
