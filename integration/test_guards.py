"""A pod gains nothing through warmpod: no path, option, device, command or host of the node's."""

import json
import socket
import subprocess

import pytest

from integration import cluster, expect, gpus
from integration.cluster import AUTO, template
from integration.node import pki

SCRATCH = [("/scratch", {"emptyDir": {}})]


def after(script, program="plain", **more):
    return template(
        program, command=["sh", "-c", f"{script}; exec python3 -B /app/{program}.py"], **more
    )


@pytest.fixture
def bystander():
    """A port of the node. It yields the port, and what has come in so far."""
    with cluster.in_network():
        listener = socket.create_server(("", 0))
    listener.setblocking(False)

    def heard():
        requests = []
        while True:
            try:
                with listener.accept()[0] as line:
                    requests.append(line.recv(1000))
            except BlockingIOError:
                return requests

    with listener:
        yield listener.getsockname()[1], heard


def test_only_root_can_reach_the_socket():
    connect = "import socket; socket.socket(socket.AF_UNIX).connect('/run/warmpod/cri.sock')"
    as_nobody = ["setpriv", "--reuid=65534", "--regid=0", "--clear-groups"]

    cluster.run("/usr/bin/python3", "-c", connect)
    assert (
        "PermissionError"
        in cluster.run(*as_nobody, "/usr/bin/python3", "-c", connect, check=False).stderr
    )


def test_annotation_gives_criu_no_option(namespace, shared):
    (shared[1] / "criu.conf").write_text("no-such-option\n")
    pod = template("plain", annotations={**AUTO, "org.criu.config": f"{shared[0]}/criu.conf"})

    for container in expect.cloned(namespace, pod):
        spec = cluster.path(f"/run/warmpod/containers/{container.container_id}/config.json")
        assert json.loads(spec.read_text())["annotations"]["org.criu.config"].startswith(shared[0])


def test_annotation_names_no_path_or_host(namespace, bystander):
    port, heard = bystander
    expect.captured(namespace.start(template("plain")))
    (path,) = (found["path"] for found in namespace.snapshots())
    asked = [
        ({"warmpod.io/from": path}, "BadAnnotation"),
        ({"warmpod.io/from": f"../../../../../..{path}"}, "BadAnnotation"),
        ({"warmpod.io/from": f"127.0.0.1:{port}/snapshots:v1"}, "store.registries"),
        ({**AUTO, "warmpod.io/warmup": f"GET http://{pki.ADDRESS}:{port}/"}, "BadAnnotation"),
        ({**AUTO, "warmpod.io/ready": f"http://:8000@{pki.ADDRESS}:{port}/"}, "BadAnnotation"),
    ]

    pods = namespace.start_all([template("plain", annotations=wish) for wish, _ in asked])

    for pod, (_, word) in zip(pods, asked, strict=True):
        expect.missed(pod, word)
    assert heard() == []


def test_hooks_and_probes_reach_only_the_pod(namespace, bystander):
    port, heard = bystander
    elsewhere = {"httpGet": {"host": pki.ADDRESS, "port": port}, "initialDelaySeconds": 600}
    redirect = f"GET http://:8000/redirect?to=http://{pki.ADDRESS}:{port}/"

    on_loopback, redirected, probed = namespace.start_all(
        [
            template(
                "plain", annotations={**AUTO, "warmpod.io/warmup": f"http://localhost:{port}/"}
            ),
            template("plain", annotations={**AUTO, "warmpod.io/warmup": redirect}),
            template("plain", readinessProbe=elsewhere),
        ]
    )

    expect.not_captured(on_loopback, "HookFailed", "nothing listens")
    expect.captured(redirected)
    assert "NoReadySignal" in probed.event("SnapshotNotCaptured")["message"]
    assert heard() == []


def test_command_hook_has_only_the_containers_rights(namespace, shared):
    def hooked(command):
        annotations = {**AUTO, "warmpod.io/warmup": f"exec {command}"}
        return template("plain", annotations=annotations, securityContext={"runAsUser": 1000})

    inside, with_flag, with_shell = namespace.start_all(
        [
            hooked(f"sh -c 'id -u > /tmp/user; touch {shared[0]}/made; true'"),
            hooked("--user=0 true"),
            hooked(f"true; touch {shared[0]}/made $(touch {shared[0]}/made)"),
        ]
    )

    assert expect.captured(inside).get("/read?path=/tmp/user") == "1000\n"
    expect.not_captured(with_flag, "HookFailed")
    expect.not_captured(with_shell, "HookFailed")
    assert list(shared[1].iterdir()) == []


def test_control_directory_leads_nowhere_on_the_node(namespace, shared):
    (shared[1] / "victim").write_text("untouched")
    plant = (
        f'cd "$SNAPSHOT_CONTROL_DIR"; ln -s {shared[0]}/made restore-complete;'
        f" ln -s {shared[0]}/victim cuda-checkpoint-job; touch ready-for-snapshot; cd /"
    )
    # They say that they are ready before their Python has started, and so before it has an agent.
    annotations = {**AUTO, "warmpod.io/ready": "control-dir", "warmpod.io/accept": "random-state"}
    gpus.offer()
    one_gpu = {"limits": {"nvidia.com/gpu": 1}}

    linked, named = namespace.start_all(
        [
            after(plant, annotations=annotations, resources=one_gpu),
            after(
                f"touch {shared[0]}/ready-for-snapshot",
                annotations=annotations,
                env={"SNAPSHOT_CONTROL_DIR": shared[0]},
            ),
        ]
    )

    expect.captured(linked)
    assert "restore-complete" in expect.captured(named).execute("ls", shared[0])
    assert {file.name: file.read_text() for file in shared[1].iterdir()} == {"victim": "untouched"}


def test_links_that_a_pod_plants_neither_read_nor_write_the_nodes_files(namespace, shared):
    inside, folder = shared
    (folder / "secret").write_text(secret := f"the node's own, in {namespace.name}")
    links = "; ".join(
        f"ln -s {inside} {top}/out; ln -s {inside}/secret {top}/peek"
        for top in ("/tmp", "/scratch")
    )
    script = (
        f"{links}; rm -f /scratch/cache; mkdir /scratch/cache; echo pod > /scratch/cache/secret"
    )
    planter = {
        "name": "plant",
        "image": cluster.images.PYTHON,
        "imagePullPolicy": "Never",
        "command": ["ln", "-s", inside, "/scratch/cache"],
        "volumeMounts": [{"name": "v1", "mountPath": "/scratch"}],
    }
    donor = expect.captured(namespace.start(after(script, volumes=SCRATCH)))

    replica = expect.restored(
        namespace.start(after(script, volumes=SCRATCH, pod={"initContainers": [planter]}))
    )

    assert replica.get("/birth") == donor.get("/birth")
    assert (
        replica.execute("readlink", "/scratch/peek", "/tmp/out") == f"{inside}/secret\n{inside}\n"
    )
    assert replica.get("/read?path=/scratch/cache/secret") == "pod\n"
    assert {file.name: file.read_text() for file in folder.iterdir()} == {"secret": secret}
    stored = cluster.path(namespace.snapshots()[0]["path"])
    assert subprocess.run(["grep", "-rqF", secret, stored]).returncode == 1


def test_pod_gets_no_device_by_asking_or_by_making_its_node(namespace, driver_faults):
    annotations = {**AUTO, "cdi.k8s.io/mine": "nvidia.com/gpu=all"}
    pod = after(
        "mknod /dev/own-gpu c 120 3", annotations=annotations, env={"NVIDIA_VISIBLE_DEVICES": "all"}
    )

    _, replica = expect.cloned(namespace, pod)

    assert "nvidia" not in replica.execute("ls", "/dev")
    with pytest.raises(RuntimeError, match="PermissionError"):
        replica.get("/write?path=/dev/own-gpu&text=x")
