"""One node for the whole run, and a namespace for each test."""

import shutil
import subprocess
import sys

import pytest

from integration import cluster, downloads, gpus, host
from integration.node import cache, enter, paths

pytest.register_assert_rewrite("integration.expect")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        if item.get_closest_marker("slow_after_first"):
            if item.function in seen:
                item.add_marker("slow")
            seen.add(item.function)


@pytest.fixture(scope="session")
def fetched(request):
    """The tests in these folders fetch much of their own, and only those that are run."""
    if any(
        item.path.parent.name in ("engines", "clouds", "others") for item in request.session.items
    ):
        yield
        return
    downloads.fetch()
    with cache.nothing_new():
        yield


@pytest.fixture(scope="session", autouse=True)
def node(request, fetched):
    """A node that was up already stays up. One that cannot start fails every test."""
    was_running = enter.is_running(enter.read_record())
    untouched = host.state()
    _node("up")
    record = enter.read_record()
    yield
    assert host.state() == untouched, "the running node has changed its host"
    if request.session.testsfailed:
        kept = paths.REPO / f"build/node-logs{paths.SUFFIX}"
        shutil.rmtree(kept, ignore_errors=True)
        shutil.copytree(paths.LOGS, kept, ignore=shutil.ignore_patterns("pods", "containers"))
    if not was_running:
        _node("down")
        assert host.state() == untouched
        assert host.leftovers(record) == []


@pytest.fixture(autouse=True)
def same_mounts(node):
    before = host.node_mounts()
    yield
    assert host.node_mounts() == before, "the node's mounts have changed"


def _node(action):
    subprocess.run([sys.executable, "-m", "integration.node", action], cwd=paths.REPO, check=True)


@pytest.fixture
def namespace():
    made = cluster.Namespace()
    log = paths.LOGS / "warmpod.log"
    before = log.stat().st_size
    yield made
    print(log.read_bytes()[before:].decode(errors="replace"))
    made.delete()


@pytest.fixture
def shared(namespace):
    """A folder of the node to mount as a persistent volume: its path there, and on the host."""
    inside = f"/var/lib/shared/{namespace.name}"
    cluster.path(inside).mkdir(parents=True)
    cluster.path(inside).chmod(0o777)
    return inside, cluster.path(inside)


@pytest.fixture
def mount_below(shared):
    """Mounts something below the shared folder. It must still be there when the test ends."""
    made = []

    def mount(name, *what):
        place = f"{shared[0]}/{name}"
        cluster.run("mount", "--mkdir", *(what or ("-t", "tmpfs", "tmpfs")), place)
        made.append(place)
        return shared[1] / name

    yield mount
    for place in reversed(made):
        cluster.run("umount", "--lazy", place)


@pytest.fixture
def driver_faults():
    """The folder in which a file such as checkpoint-fails makes the fake driver misbehave."""
    gpus.offer()
    yield cluster.path(gpus.SETTINGS)
    shutil.rmtree(cluster.path(gpus.SETTINGS))


@pytest.fixture
def slow_dumps():
    """The container is frozen for five seconds longer."""
    with cluster.delayed("checkpoint", 5) as sign:
        yield sign


@pytest.fixture
def impatient_kubelet():
    with cluster.configured("kubelet", runtimeRequestTimeout="10s"):
        yield


@pytest.fixture
def no_api_server():
    """As far as warmpod knows."""
    with cluster.configured("warmpod", kubernetes={"kubeconfig": ""}):
        yield
