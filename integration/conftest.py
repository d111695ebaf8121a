"""One node for the whole run, and a namespace for each test."""

import shutil
import subprocess
import sys

import pytest

from integration import cluster, host
from integration.node import enter, paths
from integration.standin import build

pytest.register_assert_rewrite("integration.expect")


@pytest.fixture(scope="session", autouse=True)
def node(request):
    """A node that was up already stays up. One that cannot start fails every test."""
    was_running = enter.is_running(enter.read_record())
    untouched = host.state()
    _node("up")
    record = enter.read_record()
    yield
    assert host.state() == untouched, "the running node has changed its host"
    if request.session.testsfailed:
        kept = paths.REPO / "build/node-logs"
        shutil.rmtree(kept, ignore_errors=True)
        shutil.copytree(paths.LOGS, kept, ignore=shutil.ignore_patterns("pods", "containers"))
    if not was_running:
        _node("down")
        assert host.state() == untouched
        assert host.leftovers(record) == []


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


@pytest.fixture(scope="session")
def stand_in_driver(node):
    build.build(cluster.path("/usr/lib"))
    plugin = f"{paths.INSIDE_REPO}/integration/standin/device_plugin.py"
    cluster.run("sh", "-c", f"setsid python3 {plugin} >>/var/log/device-plugin.log 2>&1 &")
    count = "jsonpath={.status.allocatable.nvidia\\.com/gpu}"
    cluster.wait_for(lambda: cluster.kubectl("get", "node/node", "-o", count) == "8", "the GPUs")


@pytest.fixture
def driver_faults(stand_in_driver):
    """The folder in which a file such as checkpoint-fails makes the stand-in misbehave."""
    folder = cluster.path("/run/stand-in")
    folder.mkdir(exist_ok=True)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def slow_dumps():
    """The real CRIU, but a dump begins only after five seconds with the container frozen."""
    script = cluster.path("/usr/local/bin/runc")
    script.write_text(
        '#!/bin/sh\ncase " $* " in *" checkpoint "*) touch /run/dumping; sleep 5;; esac\n'
        'exec /usr/sbin/runc "$@"\n'
    )
    script.chmod(0o755)
    yield cluster.path("/run/dumping")
    script.unlink()
    cluster.path("/run/dumping").unlink(missing_ok=True)


@pytest.fixture
def no_api_server():
    """As far as warmpod knows."""
    config = cluster.path("/etc/warmpod/config.toml")
    usual = config.read_text()
    config.write_text(f'{usual}\n[kubernetes]\nkubeconfig = ""\n')
    cluster.restart("warmpod")
    yield
    config.write_text(usual)
    cluster.restart("warmpod")
