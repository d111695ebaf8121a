"""In a filesystem that was built as an image, equal inodes and times do not mean equal content."""

import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from integration import cluster, expect
from integration.cluster import host_path, template
from integration.node import images


@contextmanager
def mounted(shared, content):
    """As reproducible builds make it: every time is fixed."""
    inside, folder = shared
    image = folder / f"{content[:2].decode()}.erofs"
    with tempfile.TemporaryDirectory() as files:
        Path(files, "weights").write_bytes(content)
        os.utime(f"{files}/weights", ns=(10**18 + 1, 10**18 + 1))
        subprocess.run(["mkfs.erofs", "--quiet", image, files], check=True)
    cluster.run("mount", "--mkdir", "-t", "erofs", f"{inside}/{image.name}", f"{inside}/model")
    try:
        yield cluster.run("stat", "-c", "%i %s %y %z", f"{inside}/model/weights").stdout
    finally:
        cluster.run("umount", "--lazy", f"{inside}/model")


@pytest.mark.parametrize("size", [1, pytest.param(1 << 20, marks=pytest.mark.slow)])
def test_other_model_with_the_same_inode_and_times_is_a_miss(namespace, shared, size):
    pod = template("clones", "weights", volumes=[("/model", host_path(f"{shared[0]}/model"))])
    with mounted(shared, b"v1" * size) as first:
        expect.cloned(namespace, pod)

    with mounted(shared, b"v2" * size) as second:
        later = expect.missed(namespace.start(pod), "FilesChanged", "/model/weights")

    assert (second, later.get("/answer")) == (first, "v2")


@pytest.mark.slow
def test_image_volume_is_known_by_its_digest(namespace, shared):
    inside, folder = shared
    tag = f"warmpod.test/{namespace.name}:latest"
    pod = template(
        "clones",
        "weights",
        volumes=[("/model", {"image": {"reference": tag, "pullPolicy": "Never"}})],
    )

    def publish(content):
        (folder / "files").mkdir(exist_ok=True)
        (folder / "files/weights").write_text(content)
        images.write(folder / "image.tar", tag, [folder / "files"], ["none"])
        cluster.run("ctr", "-n", "k8s.io", "images", "import", f"{inside}/image.tar")

    publish("v1")
    expect.cloned(namespace, pod)

    publish("v2")

    later = expect.missed(namespace.start(pod), "FilesChanged", "'/model' is another image")
    assert later.get("/answer") == "v2"
