"""warmpod install and uninstall under systemd, from a pipx install of a git URL."""

import json
from contextlib import contextmanager

import pytest

from integration import cluster, expect, sleeping
from integration.machine import lifecycle, state
from integration.machine.packages import CONFIG, CRIU

SERVICES = ("warmpod", "containerd", "kubelet")


pytestmark = pytest.mark.usefixtures("program")


def warmpod(*arguments, check=True):
    return cluster.run("warmpod", *arguments, check=check)


def is_healthy():
    return warmpod("status", check=False).returncode == 0


@contextmanager
def gated(unit, script):
    """Once the unit's config names warmpod, it runs `script` before it starts."""
    files = "/etc/containerd" if unit == "containerd" else state.KUBELETS[1]
    file = cluster.path(f"/run/systemd/system/{unit}.service.d/gate.conf")
    file.parent.mkdir(exist_ok=True)
    file.write_text(
        f"[Service]\nExecStartPre=sh -c 'grep -rq /warmpod/ {files} || exit 0; {script}'"
    )
    cluster.run("systemctl", "daemon-reload")
    try:
        yield
    finally:
        file.unlink()
        cluster.run("systemctl", "daemon-reload")


def test_dry_run_shows_the_diff_and_changes_nothing():
    before = state.files(), state.pids(*SERVICES)

    diff = warmpod("install", "--dry-run").stdout

    assert "+++ /etc/containerd/conf.d/zz-warmpod.toml" in diff
    assert '+KUBELET_KUBEADM_ARGS="--container-runtime-endpoint=unix:///run/warmpod/cri' in diff
    assert (state.files(), state.pids(*SERVICES)) == before


def test_node_without_criu_is_told_the_fix_and_left_alone():
    before = state.files()
    hidden = cluster.path(CRIU).rename(cluster.path(f"{CRIU}.hidden"))
    try:
        done = warmpod("install", check=False)
    finally:
        hidden.rename(cluster.path(CRIU))

    assert done.returncode == 1
    assert "Fix: Install CRIU 4.2" in done.stdout
    assert state.files() == before


@pytest.mark.parametrize(
    ("unit", "script", "cause"),
    [
        ("containerd", "exit 1", "`systemctl restart containerd.service` failed"),
        ("kubelet", "exit 1", "`systemctl restart kubelet.service` failed"),
        ("kubelet", "xargs kill -HUP </run/installer.pid", "SIGHUP"),
    ],
    ids=["containerd-fails", "kubelet-fails", "terminal-is-lost"],
)
def test_failed_install_is_taken_back(namespace, unit, script, cause):
    before = state.files()
    bystander = namespace.start(cluster.template("plain", annotations={})).ready()
    birth = bystander.get("/birth")

    with gated(unit, script):
        install = "echo $$ >/run/installer.pid; exec warmpod install --skip-checks"
        done = cluster.run("sh", "-c", install, check=False)

    assert done.returncode == 1
    assert "was taken back" in done.stderr
    assert cause in done.stderr
    assert (state.files(), state.pids("warmpod")) == (before, ["0"])
    namespace.start(cluster.template("plain", annotations={})).ready()
    assert (bystander.get("/birth"), bystander.restarts) == (birth, 0)


def test_install_serves_and_uninstall_gives_the_files_back(namespace):
    original = state.files()
    bystander = namespace.start(cluster.template("plain", annotations={})).ready()
    birth = bystander.get("/birth")

    warmpod("install")

    installed = state.files(), state.pids(*SERVICES)
    assert "No file needed to change" in warmpod("install", "--skip-checks").stdout
    assert (state.files(), state.pids(*SERVICES)) == installed
    findings = {item["check"]: item for item in json.loads(warmpod("doctor", "--json").stdout)}
    assert findings["containerd"]["detail"].startswith("1.7")
    assert cluster.path("/run/warmpod/cri.sock").stat().st_mode & 0o777 == 0o600
    donor, replica = expect.cloned(namespace, cluster.template("plain"))
    assert "warmpod_agent.py" in replica.execute("ls", "/.warmpod/python")

    sleeper = namespace.start(sleeping.template(depth="disk")).ready()
    digests = sleeper.get("/digest")
    sleeping.asleep(sleeper)

    assert f"{donor}, {replica}" in warmpod("uninstall").stdout

    assert (sleeping.phase(sleeper), sleeper.get("/digest")) == ("Running", digests)
    assert (state.files(), state.pids("warmpod")) == (original, ["0"])
    assert replica.execute("echo", "here") == "here\n"
    cluster.run("systemctl", "restart", "containerd")
    cluster.wait_until_kubelet_reconnects(replica)
    assert replica.execute("echo", "still here") == "still here\n"
    container = replica.container_id
    replica.delete()
    assert container not in cluster.run("ctr", "-n", "k8s.io", "tasks", "ls").stdout
    assert (bystander.get("/birth"), bystander.restarts) == (birth, 0)
    assert "has changed nothing" in warmpod("uninstall").stdout


def test_node_survives_a_crash_of_the_proxy_and_a_reboot_with_a_wrong_config(namespace):
    warmpod("install", "--skip-checks")
    donor = expect.captured(namespace.start(cluster.template("plain")))
    birth, kubelet, (proxy,) = donor.get("/birth"), state.pids("kubelet"), state.pids("warmpod")

    cluster.run("kill", "-KILL", proxy)

    assert is_healthy()
    assert state.pids("kubelet") == kubelet
    good = cluster.path(CONFIG).read_text()
    cluster.path(CONFIG).write_text("lisen = 1")

    lifecycle.reboot()

    assert expect.restored(namespace.start(cluster.template("plain"))).get("/birth") == birth
    assert "unknown key 'lisen'" in cluster.run("journalctl", "-u", "warmpod").stdout
    cluster.run("systemctl", "stop", "kubelet", "warmpod.socket", "warmpod")
    warmpod("uninstall")
    assert cluster.path(CONFIG).read_text() == "lisen = 1"
    namespace.start(cluster.template("plain", annotations={})).ready()
    cluster.path(CONFIG).write_text(good)
