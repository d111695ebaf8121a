"""The manual's recipes, taken out of its pages and run on the node as they are written."""

import json
import re
import shutil
import subprocess
import tarfile

import pytest
import yaml

from integration import cluster, expect
from integration.gpus import QUICK_INIT, on_gpus
from integration.node import images, paths
from integration.standin.build import VERSION
from integration.standin.device_plugin import DRIVER_ROOT, LIBRARY_FOLDER
from integration.test_ctr import ctr, devices, is_serving, remove

pytestmark = pytest.mark.usefixtures("driver_faults")

# What the ctr recipe expects its reader to have.
IMAGE = "registry.example/llm-server:1.0"
LIBCUDA = "/usr/lib64/libcuda.so.595.58.03"
APP = "/srv/app"
SERVER = f"""import os
os.execvpe("python3", ["python3", "-B", "/app/gpu_user.py", "1"], os.environ | {QUICK_INIT!r})
"""
# The node's images are unpacked in this namespace, and the recipe names none.
SHELL = ("env", "CONTAINERD_NAMESPACE=k8s.io", "sh", "-ec")


def blocks(page, heading, language):
    """The fenced code blocks between that heading and the next second-level one."""
    text = (paths.REPO / page).read_text()
    section = text.partition(f"{heading}\n")[2].partition("\n## ")[0]
    return re.findall(rf"^```{language}\n(.*?)^```", section, re.MULTILINE | re.DOTALL)


def image_names():
    return set(ctr("images", "ls", "-q").stdout.split())


def running_tasks():
    rows = map(str.split, ctr("task", "ls").stdout.splitlines())
    return {row[0] for row in rows if row[2] == "RUNNING"}


@pytest.fixture
def ctr_prerequisites(driver_faults):
    """The image, the server and the driver's library, under the names that the recipe uses."""
    before, library = image_names(), cluster.path(LIBCUDA)
    shutil.copytree(paths.REPO / "integration/workloads", cluster.path(APP), dirs_exist_ok=True)
    cluster.path(f"{APP}/server.py").write_text(SERVER)
    ctr("images", "tag", "--force", images.PYTHON, IMAGE)
    library.parent.mkdir(exist_ok=True)
    library.touch()
    cluster.run("mount", "--bind", f"{DRIVER_ROOT}{LIBRARY_FOLDER}/libcuda.so.{VERSION}", LIBCUDA)
    yield
    for name in ("llm", "llm-2"):
        remove(name)
    ctr("images", "rm", *(image_names() - before), check=False)
    cluster.run("umount", "--lazy", LIBCUDA)
    library.unlink()
    shutil.rmtree(cluster.path(APP))


def test_pod_with_the_readmes_annotation_is_captured_and_restored(namespace):
    (fragment,) = blocks("README.md", "# warmpod", "yaml")

    source, restored = expect.cloned(namespace, on_gpus() | yaml.safe_load(fragment))

    assert restored.get("/devices")[0]["bytes"] == source.get("/devices")[0]["bytes"]


def without_what_varies(output):
    """Ids, pods' names, times and sizes differ in each run, and so may the order."""
    # A phase that rounds to nothing is left out.
    output = re.sub(r"Phases:.*?s\.$", "Phases", output, flags=re.DOTALL | re.MULTILINE)
    output = re.sub(r"llm-\w+-\w+|[\w.:-]*\d[\w.:-]*|\b[a-f]{12}\b", "N", output)
    # A node can report a snapshot a moment before it reports its use.
    output = re.sub(r"  no$", "  yes", output, flags=re.MULTILINE)
    return sorted(re.findall(r"\w+", re.sub(r"N m?s\b", "N", output)))


def test_quick_start_prints_what_its_page_shows():
    page = (paths.REPO / "docs/quickstart.md").read_text().partition("## 5. Clean up")[0]
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    shown = [text for language, text in fenced if not language]
    script = "".join(f"{text}echo ===\n" for language, text in fenced if language)

    try:
        command = ["timeout", "180", "sh", "-exc", script]
        done = subprocess.run(command, cwd=paths.REPO, capture_output=True, text=True)
    finally:
        cluster.kubectl("delete", "namespace", "quickstart", "--ignore-not-found")
        cluster.run("warmpod", "rm", "--namespace", "quickstart")

    assert done.returncode == 0, done.stdout + done.stderr
    _, _, listed, _, explained, _ = done.stdout.split("===\n")
    assert [*map(without_what_varies, (listed, explained))] == [*map(without_what_varies, shown)]


def test_checkpoint_api_recipe_writes_and_shows_an_archive_with_gpu_state(namespace):
    (recipe,) = blocks("docs/details/checkpoints.md", "## The kubelet's checkpoint API", "sh")
    pod = expect.captured(namespace.start(on_gpus()))
    before = pod.get("/devices")
    names = {"NODE": paths.NAME, "NAMESPACE": pod.namespace, "POD": pod.name, "CONTAINER": "main"}

    shown = cluster.run(*SHELL, re.sub("|".join(names), lambda found: names[found[0]], recipe))

    (archive,) = cluster.path("/var/lib/kubelet/checkpoints").glob(f"*_{pod.namespace}-*.tar")
    with tarfile.open(archive) as tar:
        gpu = json.load(tar.extractfile("warmpod.json"))["gpu"]
    archive.unlink()
    assert pod.container_id[:12] in shown.stdout
    assert len(gpu["pids"]) == 1
    assert (pod.get("/devices"), pod.restarts) == (before, 0)


def test_ctr_recipe_restores_a_copy_with_the_gpu_state(ctr_prerequisites):
    start, checkpoint, restore = blocks("docs/details/checkpoints.md", "## ctr", "sh")
    cluster.run(*SHELL, start)
    cluster.wait_for(is_serving, "the container")
    before = devices()

    cluster.run(*SHELL, checkpoint)

    assert "llm" in running_tasks()
    assert devices() == before

    # The recipe's last command stays to wait for the task.
    log = "/var/log/ctr-recipe.log"
    cluster.run("sh", "-c", f'setsid "$@" </dev/null >{log} 2>&1 &', "sh", *SHELL, restore)

    cluster.wait_for(
        lambda: "llm-2" in running_tasks() and is_serving(), cluster.path(log).read_text
    )
    assert "llm" not in running_tasks()
    assert devices() == before
