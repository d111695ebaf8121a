"""One node for the whole run, and a namespace for each test."""

import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

from integration import cluster, host
from integration.node import enter, paths
from integration.standin import build, device_plugin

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


@pytest.fixture
def stand_in_driver():
    if not cluster.path("/usr/lib/libcuda.so.1").exists():
        build.build(cluster.path("/usr/lib"))
    # A kubelet that starts removes the sockets of the plugins, which must then register again.
    if not cluster.path(f"{device_plugin.FOLDER}/stand-in.sock").exists():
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


@contextmanager
def _delayed(verb, seconds):
    """The real runc, but one of its commands begins late. Yields a file that appears meanwhile."""
    script, sign = cluster.path("/usr/local/bin/runc"), cluster.path("/run/delayed")
    delay = f'case " $* " in *" {verb} "*) touch /run/delayed; sleep {seconds};; esac'
    script.write_text(f'#!/bin/sh\n{delay}\nexec /usr/sbin/runc "$@"\n')
    script.chmod(0o755)
    yield sign
    script.unlink()
    sign.unlink(missing_ok=True)


@contextmanager
def _configured(service, file, addition):
    config = cluster.path(file)
    usual = config.read_text()
    config.write_text(f"{usual}\n{addition}\n")
    cluster.restart(service)
    yield
    config.write_text(usual)
    cluster.restart(service)


@pytest.fixture
def slow_dumps():
    """The container is frozen for five seconds longer."""
    with _delayed("checkpoint", 5) as sign:
        yield sign


@pytest.fixture
def restores_outlast_the_kubelet():
    impatient = _configured("kubelet", "/etc/kubernetes/kubelet.yaml", "runtimeRequestTimeout: 16s")
    with impatient, _delayed("restore", 600):
        yield


@pytest.fixture
def no_api_server():
    """As far as warmpod knows."""
    with _configured("warmpod", "/etc/warmpod/config.toml", '[kubernetes]\nkubeconfig = ""'):
        yield
