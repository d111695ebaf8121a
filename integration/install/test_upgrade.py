"""An upgrade from the last release, with pods running and captures under way."""

import subprocess
from contextlib import suppress

from integration import cluster, expect, sleeping
from integration.machine import packages, state
from integration.node import paths, software

RELEASE = "98618b7"
PLAIN = cluster.template("plain")


def install_release():
    with open(cluster.path("/srv/history"), "wb") as bundle:
        command = ["git", "-C", paths.REPO, "bundle", "create", "-q", "-", "HEAD"]
        subprocess.run(command, stdout=bundle, check=True)
    cluster.run("git", "clone", "-q", "/srv/history", "/srv/git")
    packages.pipx_install(f"git+file://localhost/srv/git@{RELEASE}", release=RELEASE)


def install_beside_the_release(folder):
    software.build_package(folder, "sdist")
    (sdist,) = folder.iterdir()
    cluster.path(f"/srv/{sdist.name}").write_bytes(sdist.read_bytes())
    packages.pipx_install(f"/srv/{sdist.name}", "--suffix=-new")


def top_level_names(environment):
    packages_folder = f"/opt/pipx/venvs/{environment}/lib/python3*/site-packages"
    listed = cluster.run("sh", "-c", f"ls {packages_folder}").stdout.split()
    return set(listed) & {"warmpod", "cli"}


def waiting_for_its_capture(namespace, name):
    """It is not ready until `release` is called."""
    script = "until [ -e /tmp/go ]; do sleep 0.1; done; echo started; exec python3 /app/plain.py"
    pod = namespace.start(cluster.template("plain", name=name, command=["sh", "-c", script]))
    assert "A snapshot will be captured" in pod.event("SnapshotMiss")["message"]
    cluster.wait_for(lambda: "running" in pod.container().get("state", {}), f"{pod} to run")
    return pod


def release(pod):
    cluster.wait_until_kubelet_reconnects(pod)
    pod.execute("touch", "/tmp/go")

    def serves():
        with suppress(ConnectionRefusedError):
            return pod.get("/hostname") == pod.name

    # The status alone will not do: just after the kubelet has restarted, it can say ready too soon.
    cluster.wait_for(serves, f"{pod} to serve")
    pod.ready()


def restart_services():
    for unit in ("warmpod", "containerd", "kubelet"):
        cluster.run("systemctl", "restart", unit)
    cluster.wait_for(lambda: not cluster.run("warmpod", "status", check=False).returncode, "health")


def test_upgrade_disturbs_no_pod_and_keeps_the_snapshots(chart_image, namespace, tmp_path):
    packages.prepare(chart_image)
    install_release()
    assert top_level_names("warmpod") == {"warmpod", "cli"}
    original = state.files()
    cluster.run("warmpod", "install")
    donor = expect.captured(namespace.start(PLAIN))
    birth = donor.get("/birth")
    (old,) = namespace.snapshots()
    replicas = [expect.restored(pod) for pod in namespace.start_many(PLAIN, 4)]
    early, late = (waiting_for_its_capture(namespace, name) for name in ("early", "late"))
    sleeper = namespace.start(sleeping.template(depth="disk")).ready()
    digests = sleeper.get("/digest")
    sleeping.asleep(sleeper)
    running = [donor, early, late, *replicas]
    containers = {pod: pod.container_id for pod in running}

    def require_undisturbed():
        for pod in running:
            cluster.wait_until_kubelet_reconnects(pod)
            assert (pod.container_id, pod.restarts) == (containers[pod], 0), pod.story()
        assert early.logs() == "started\n"
        running.remove(leaving := replicas.pop())
        leaving.delete()
        tasks = cluster.run("ctr", "-n", "k8s.io", "tasks", "ls").stdout
        assert containers[leaving] not in tasks

    def require_restore():
        named = cluster.template("plain", annotations={"warmpod.io/from": old["id"]})
        assert expect.restored(namespace.start(named)).get("/birth") == birth

    # The changelog's first step. The old proxy and its captures go on.
    install_beside_the_release(tmp_path)

    assert top_level_names("warmpod-new") == {"warmpod"}
    release(early)
    expect.captured(early)
    assert namespace.start(PLAIN).ready().restarts == 0
    require_undisturbed()
    assert not late.container()["ready"]

    cluster.run("ln", "-sf", "/opt/pipx/venvs/warmpod-new/bin/warmpod", "/usr/local/bin/")
    cluster.run("warmpod", "install")

    release(late)
    require_undisturbed()
    require_restore()
    # Nothing that the node starts may need the release any more.
    cluster.run("mv", "/opt/pipx/venvs/warmpod", "/opt/pipx/replaced")
    restart_services()
    require_undisturbed()
    require_restore()
    assert (sleeper.get("/digest"), sleeper.restarts) == (digests, 0)
    expect.cloned(namespace, cluster.template("plain", name="new"))

    cluster.run("warmpod", "uninstall")

    assert state.files() == original
