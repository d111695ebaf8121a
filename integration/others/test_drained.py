"""Other people's programs, unedited, drained from one node to the other."""

import pytest

from integration import cluster, model, resuming, servers, sharing
from integration.node import images, packaged, second
from integration.others.test_asleep import RUN_CELL
from integration.others.test_others import JUPYTER, SLOW, server
from integration.resuming import RESUME, next_pod, resumed

CELL = """
import os, time

while not os.path.exists("/tmp/enough"):
    time.sleep(0.1)
print("the cell finished with", kept, file=open("/proc/1/fd/1", "w"), flush=True)
"""


@pytest.fixture
def two_nodes(namespace, tmp_path):
    with (
        sharing.s3(tmp_path),
        cluster.with_store(shared=f"s3://{servers.BUCKET}/drained"),
        sharing.second_node(namespace),
    ):
        yield


def last_line(pod, start):
    def found():
        lines = cluster.run("kubectl", "-n", pod.namespace, "logs", pod.name, check=False).stdout
        return [line for line in lines.splitlines() if line.startswith(start)]

    return cluster.wait_for(found, pod.story, SLOW, pause=0.5)[-1]


def test_training_job_that_is_drained_twice_ends_with_the_same_weights(namespace, two_nodes):
    def training(pause, **more):
        env, shm = (
            {"EPOCHS": "40", "PAUSE": pause},
            [("/dev/shm", {"emptyDir": {"medium": "Memory"}})],
        )
        about = {"image": images.MODEL_SERVER, "readinessProbe": None, "volumes": shm}
        return resuming.with_grace(cluster.template("training", env=env, **about, **more), 60)

    model.load()
    second.load_image(images.model_server())
    undisturbed = namespace.start(training("0", annotations={}, pod={"restartPolicy": "Never"}))
    right = last_line(undisturbed, "weights")
    policy = {"podFailurePolicy": resuming.IGNORING_DISRUPTIONS, "backoffLimit": 0}
    resuming.job(namespace, training("0.02", annotations=RESUME), **policy)
    pods = [next_pod(namespace)]

    for _ in range(2):
        last_line(pods[-1], "epoch")
        pods.append(resumed(resuming.drain(namespace, pods[-1], *pods[:-1])))

    assert last_line(pods[-1], "weights") == right
    assert "epoch 0\n" not in pods[-1].logs()
    cluster.kubectl("-n", namespace.name, "wait", "--for=condition=Complete", "job/job")


def test_jupyterlab_keeps_its_variables_and_finishes_a_running_cell(namespace, two_nodes):
    lab = server("jupyterlab", JUPYTER, "/api", env={"JUPYTER_TOKEN": "given"}, annotations=RESUME)
    second.load_image(packaged.image("jupyterlab"))
    resuming.stateful_set(namespace, resuming.with_grace(lab, 60))
    first = next_pod(namespace).ready(timeout=SLOW)
    with pytest.raises(RuntimeError, match="gave 201"):
        first.get("/api/kernels?token=given", document={})
    first.execute("python3", "-c", RUN_CELL, "kept = 42")
    first.execute("python3", "-c", RUN_CELL, CELL)
    (kernel,) = first.get("/api/kernels?token=given")

    moved = resumed(resuming.drain(namespace, first)).ready()

    assert [found["id"] for found in moved.get("/api/kernels?token=given")] == [kernel["id"]]
    moved.execute("touch", "/tmp/enough")
    assert last_line(moved, "the cell") == "the cell finished with 42"
    moved.execute(
        "python3", "-c", RUN_CELL, "print('later', kept + 1, file=open('/proc/1/fd/1', 'w'))"
    )
    assert last_line(moved, "later") == "later 43"
