"""A loan under cgroup v2, whose files are plain ones here."""

import subprocess
from types import SimpleNamespace

import pytest

from warmpod.api.settings import Settings
from warmpod.gpu import loan
from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux import cgroups, memory_limits

UID = "0123456789abcdef0123456789abcdef"
MAX, HIGH, USED = 400 << 20, 360 << 20, 300 << 20


@pytest.fixture
def init():
    with subprocess.Popen(["sleep", "600"]) as child:
        yield child.pid
        child.kill()


def test_loan_raises_memory_high_with_the_limits_and_puts_all_back(tmp_path, monkeypatch, init):
    container = tmp_path / f"kubepods/pod{UID}/container"
    container.mkdir(parents=True)
    folders = [container, container.parent, container.parent.parent]
    for cgroup, values in zip(folders, [(MAX, HIGH), (MAX, "max"), ("max", "max")], strict=True):
        (cgroup / "memory.stat").write_text(f"anon {USED}\nshmem 0\n")
        (cgroup / "memory.max").write_text(f"{values[0]}\n")
        (cgroup / "memory.high").write_text(f"{values[1]}\n")
    paths = list(map(str, folders))
    monkeypatch.setattr(cgroups, "memory_folders", lambda _: paths)
    settings = Settings(run_dir=str(tmp_path))
    folder = StateDir.of(settings, "c" * 64)
    (tmp_path / folder.path).mkdir(parents=True)
    pod = SimpleNamespace(uid=UID)
    plan = SimpleNamespace(settings=settings, container=SimpleNamespace(pod=pod))

    # The copy fits below memory.max, but the kernel would throttle it at memory.high.
    loan.take(folder, plan, init, 16 << 20)

    size = folder.read_state().loan.size
    assert list(memory_limits.read(paths).values()) == [MAX + size, HIGH + size, MAX + size]
    loan.repay(folder, settings)
    assert list(memory_limits.read(paths).values()) == [MAX, HIGH, MAX]
