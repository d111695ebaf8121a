"""What the survey finds in real processes. They run in namespaces of their own, and in no pod."""

import os
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from integration.node import paths
from integration.workloads.features import COLD, RESTORES
from warmpod.api.errors import SnapshotError
from warmpod.linux import processes
from warmpod.shim.survey import container
from warmpod.snapshot import hazards
from warmpod.snapshot.volumes import Volume, VolumeKind

PROGRAM = """
import fcntl, socket, struct, sys, features
for place, kind in ((b"/dev", b"tmpfs"), (b"/dev/mqueue", b"mqueue"), (b"/tmp", b"tmpfs")):
    features.os.makedirs(place, exist_ok=True)
    assert features.libc.mount(kind, place, kind, 0, None) == 0
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x9))
for _ in range(2):
    print(flush=True)
    exec(input())
"""


@contextmanager
def surveyed(code, accept=(), volumes=()):
    """Yields a survey that began before the code ran."""
    command = ["unshare", "--net", "--ipc", "--pid", "--mount-proc", "--kill-child"]
    command += [sys.executable, "-Bc", PROGRAM]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=paths.REPO / "integration/workloads", **pipes) as child:
        try:
            assert child.stdout.readline(), child.stderr.read()
            own = SimpleNamespace(gpus=(), addresses=(), volumes=volumes)
            plan = SimpleNamespace(container=own, accept=accept)
            survey = container.Survey(plan, processes.tree(child.pid)[1])
            os.write(child.stdin.fileno(), f"{code}\n".encode())
            assert child.stdout.readline(), child.stderr.read()
            yield survey
        finally:
            child.kill()


@pytest.fixture(autouse=True)
def without_retries(monkeypatch):
    monkeypatch.setattr(container, "_RETRY_AFTER", ())


@pytest.mark.parametrize("name", COLD)
def test_state_that_would_not_survive_is_named_with_its_fix(name):
    _, kind, words = COLD[name]

    with (
        surveyed(f"features.{name}()") as survey,
        pytest.raises(SnapshotError) as refusal,
    ):
        survey.before_pause()

    assert words in refusal.value.detail
    assert hazards.KINDS[kind].fix.rstrip(".") in refusal.value.detail


def test_state_that_survives_raises_nothing():
    # These two need what a container's runtime sets up.
    names = sorted(RESTORES.keys() - {"terminal", "multipath_listener"})

    with surveyed(f"kept = [features.RESTORES[name]() for name in {names}]") as survey:
        survey.before_pause()
        findings, repairs = survey.when_frozen()

    assert findings == []
    assert len(repairs.socket_options) == 13


def test_no_pod_can_accept_what_cannot_be_saved():
    with (
        surveyed("features.userfaultfd()", accept=tuple(hazards.KINDS)) as survey,
        pytest.raises(SnapshotError, match="userfaultfd"),
    ):
        survey.before_pause()


def test_socket_file_on_a_persistent_volume_is_wrong():
    code = "features.os.chdir('/tmp'); features.datagrams(socket.AF_UNIX, 'api.sock')"

    with (
        surveyed(code, volumes=[Volume("/tmp", "", VolumeKind.PERSISTENT)]) as survey,
        pytest.raises(SnapshotError, match=r"'/tmp/api\.sock'.*shared-socket"),
    ):
        survey.before_pause()


def test_mount_of_the_containers_own_is_refused():
    code = "features.libc.mount(b'none', features.tempfile.mkdtemp().encode(), b'ramfs', 0, None)"

    with surveyed(code) as survey, pytest.raises(SnapshotError, match="mounted 'ramfs'"):
        survey.before_pause()
