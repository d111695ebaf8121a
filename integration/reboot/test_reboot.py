"""What most nodes run: cgroup v2, the systemd driver, AppArmor and containerd 2, with a reboot."""

import json

import pytest

from integration import cluster, expect
from integration.machine import guest as qemu

FILES = """
md5sum /etc/containerd/config.toml /var/lib/kubelet/*.yaml
find /etc/systemd/system ! -type d | sort
"""
SET_UP = """
/opt/warmpod/bin/pip install --quiet --no-index --no-deps /srv/*.whl
ln -s /opt/warmpod/bin/warmpod /usr/local/bin/
for image in /srv/*.tar; do ctr -n k8s.io images import --local "$image"; done
"""
ANNOTATED = cluster.AUTO | {"warmpod.io/ready": f"http://:{cluster.PORT}/health"}
CTR = "ctr -n k8s.io"


@pytest.fixture(scope="session", autouse=True)
def node():
    """In place of the throwaway node."""
    with qemu.prepared() as root:
        yield root


def start(guest, name, annotations=ANNOTATED):
    template = cluster.template("plain", annotations=annotations, readinessProbe=None)
    pod = {"apiVersion": "v1", "kind": "Pod", **template}
    pod["metadata"]["name"] = name
    guest.run(f"cat >/run/pod; mv /run/pod /etc/kubernetes/manifests/{name}.json", json.dumps(pod))


def outcome(guest, name, events):
    def log():
        return guest.run("journalctl --boot --unit warmpod --output cat")

    def found():
        lines = (line for line in log().splitlines() if f"default/{name}-guest" in line)
        return next((line for line in lines if any(event in line for event in events)), None)

    return cluster.wait_for(found, log, qemu.PATIENCE, 3)


def container(guest, name):
    labels = {"io.kubernetes.pod.name": f"{name}-guest", "io.kubernetes.container.name": "main"}
    wanted = ",".join(f'labels."{label}"=={value}' for label, value in labels.items())
    running = set(guest.run(f"{CTR} tasks ls -q").split())
    return running & set(guest.run(f"{CTR} containers ls -q '{wanted}'").split())


def birth(guest, name):
    """Asked through an exec, which needs the wrapper."""
    (found,) = container(guest, name)
    url = f"http://127.0.0.1:{cluster.PORT}/birth"
    client = f"import urllib.request as r; print(r.urlopen('{url}').read())"
    return guest.run(f'{CTR} tasks exec --exec-id birth {found} python3 -c "{client}"')


def test_install_restore_reboot_restore_and_uninstall(node):
    with qemu.booted(node) as guest:
        assert guest.run("stat -fc %T /sys/fs/cgroup") == "cgroup2fs\n"
        print(guest.run("uname -r; systemctl --version | head -1; containerd --version"))
        guest.run(SET_UP)
        original, first_boot = guest.run(FILES), guest.run("cat /proc/sys/kernel/random/boot_id")
        start(guest, "bystander", {})
        running = cluster.wait_for(lambda: container(guest, "bystander"), "it", qemu.PATIENCE, 3)

        print(said := guest.run("warmpod install --timeout 5m"))
        assert "under AppArmor's cri-containerd.apparmor.d" in said

        start(guest, "donor")
        assert "SnapshotCaptured" in outcome(guest, "donor", expect.CAPTURE_ENDED)
        start(guest, "replica")
        assert "SnapshotRestored" in outcome(guest, "replica", expect.STARTED)
        born = birth(guest, "donor")
        assert birth(guest, "replica") == born
        (restored,) = container(guest, "replica")
        scope = f"cri-containerd-{restored}.scope"
        assert "plain.py" in guest.run(f"systemctl status --full {scope}")
        label = "cat /proc/$(pgrep -nf '[/]app/plain.py')/attr/apparmor/current"
        assert guest.run(label) == "cri-containerd.apparmor.d (enforce)\n"
        assert container(guest, "bystander") == running
        guest.run("cd /etc/kubernetes/manifests; rm donor.json bystander.json")

    with qemu.booted(node) as guest:
        assert guest.run("cat /proc/sys/kernel/random/boot_id") != first_boot
        assert "SnapshotRestored" in outcome(guest, "replica", expect.STARTED)
        assert birth(guest, "replica") == born
        print(guest.run("warmpod status"))

        print(guest.run("warmpod uninstall --timeout 5m"))

        assert guest.run(FILES) == original
        guest.run("systemctl restart containerd")
        assert birth(guest, "replica") == born
        guest.run("rm /etc/kubernetes/manifests/replica.json")
        cluster.wait_for(lambda: not container(guest, "replica"), "it to stop", qemu.PATIENCE, 3)
