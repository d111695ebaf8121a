"""A replica has the rights, limits and life of an ordinary container."""

import pytest

from integration import cluster, expect
from integration.cluster import template

RIGHTS = ("Uid", "Gid", "Groups", "CapPrm", "CapEff", "CapBnd", "NoNewPrivs", "Seccomp")


def ended(pod):
    return cluster.wait_for(lambda: pod.container()["state"].get("terminated"), f"{pod} to end")


def test_confined_container_restores_with_just_its_rights(namespace):
    context = {
        "runAsUser": 1000,
        "runAsGroup": 2000,
        "readOnlyRootFilesystem": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    cold = namespace.start(template("plain", securityContext=context, annotations={}))

    _, replica = expect.cloned(namespace, template("plain", securityContext=context))

    def rights(pod):
        lines = pod.get("/read?path=/proc/self/status").splitlines()
        return [line for line in lines if line.partition(":")[0] in RIGHTS]

    assert rights(replica) == rights(cold.ready())
    assert "CapBnd:\t0000000000000000" in rights(replica)
    root = next(m for m in replica.get("/read?path=/proc/mounts").splitlines() if " / " in m)
    assert " ro," in root
    replica.get("/say?text=allowed")
    cluster.wait_for(lambda: "ALLOWED" in replica.logs(), "what it wrote to /dev/stderr")


def test_replica_sees_its_own_cgroup_and_is_held_to_its_limit(namespace):
    limited = {"limits": {"memory": "128Mi"}}
    pod = template("mortal", resources=limited, pod={"restartPolicy": "Never"})
    donor, replica = expect.cloned(namespace, pod)
    folder, limit, usage = (
        ("", "memory.max", "memory.current")
        if cluster.path("/sys/fs/cgroup/cgroup.controllers").exists()
        else ("memory/", "memory.limit_in_bytes", "memory.usage_in_bytes")
    )

    def read(pod, name):
        return int(pod.get(f"/read?path=/sys/fs/cgroup/{folder}{name}"))

    replica.get("/allocate?mebibytes=64")
    assert read(replica, limit) == 128 << 20
    assert read(replica, usage) > 64 << 20 > read(donor, usage)
    assert donor.container_id not in replica.get("/read?path=/proc/self/cgroup")
    cluster.run("curl", f"{replica.addresses[0]}:8000/allocate?mebibytes=200", check=False)
    assert ended(replica)["exitCode"] == 137


@pytest.mark.slow
def test_shell_script_restores_and_passes_on_signals_and_its_exit_code(namespace):
    script = "trap 'echo terminated; exit 42' TERM; python3 -B /app/plain.py & wait"
    more = {"restartPolicy": "Never", "terminationGracePeriodSeconds": 10}
    env = {"POD_IP": cluster.field("status.podIP")}
    pod = template("plain", command=["bash", "-c", script], pod=more, env=env)
    _, replica = expect.cloned(namespace, pod)
    (snapshot,) = namespace.snapshots()

    replica.kubectl("patch", "pod", replica.name, "-p", '{"spec": {"activeDeadlineSeconds": 1}}')

    assert ended(replica)["exitCode"] == 42
    assert "terminated" in replica.logs()
    assert cluster.warmpod_json("inspect", snapshot["id"])["audit"] == []


@pytest.mark.slow
def test_crashed_container_restores_again_in_the_same_pod(namespace):
    donor, replica = expect.cloned(
        namespace, template("mortal", volumes=[("/scratch", {"emptyDir": {}})])
    )
    replica.execute("sh", "-c", "echo served >> /scratch/log")

    replica.get("/crash")

    assert replica.event(*expect.STARTED, nth=1)["reason"] == "SnapshotRestored"
    assert replica.ready(restarts=1).get("/birth") == donor.get("/birth")
    assert replica.get("/read?path=/scratch/log") == "started\nserved\n"


def test_restart_keeps_data_that_the_last_run_left_in_an_empty_dir(namespace):
    donor = expect.captured(
        namespace.start(template("mortal", volumes=[("/scratch", {"emptyDir": {}})]))
    )
    birth = donor.get("/birth")
    donor.get("/write?path=/scratch/database&text=precious")

    donor.get("/crash")

    assert "/scratch/database" in donor.event("SnapshotFallback")["message"]
    assert donor.ready(restarts=1).get("/birth") != birth
    assert donor.get("/read?path=/scratch/database") == "precious"
    assert namespace.snapshots()[0]["state"] == "ready"
