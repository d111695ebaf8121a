"""The mount table, as the kernel writes it."""

import os

import pytest

from warmpod.api.errors import SnapshotError
from warmpod.linux import cgroups, mounts
from warmpod.shim.fs.overlay import Overlay
from warmpod.snapshot import inputs
from warmpod.snapshot.inputs import VolumeInputs
from warmpod.snapshot.volumes import Volume, VolumeKind

TABLE = b"""\
20 1 8:1 / / rw,relatime shared:1 master:2 - ext4 /dev/sda1 rw
21 20 0:5 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct
22 20 0:6 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory
23 20 0:7 / /pod/a\\040-\\040b rw,nosuid - overlay overlay rw,lowerdir=/l,upperdir=/u\\054p
24 23 0:8 / /pod/a\\040-\\040b/caf\xe9\x0b\xc2\xa0\\134040 ro - tmpfs  ro,size=4k
25 20 0:9 / /pod/covered rw - overlay overlay rw,lowerdir=/l,upperdir=/u
26 25 0:10 / /pod/covered rw - tmpfs tmpfs rw
"""
ODD_PATH = b"/pod/a - b/caf\xe9\x0b\xc2\xa0\\040"


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    (tmp_path / "mountinfo").write_bytes(TABLE)
    read = mounts.newest_first
    monkeypatch.setattr(mounts, "newest_first", lambda: read(f"{tmp_path}/mountinfo"))


def test_odd_path_and_empty_source_do_not_shift_the_fields():
    (odd,) = (mount for mount in mounts.newest_first() if mount.path == os.fsdecode(ODD_PATH))

    assert (odd.filesystem, odd.flags, odd.options) == ("tmpfs", ["ro"], ["ro", "size=4k"])


def test_overlay_is_found_with_its_flags_and_upper_layer():
    overlay = Overlay.at("/pod/a - b")

    assert (overlay.flags, overlay.upper) == (os.ST_NOSUID, "/u,p")


@pytest.mark.parametrize("path", ["/pod/covered", "/pod/absent"])
def test_path_that_shows_no_overlay_is_refused(path):
    with pytest.raises(SnapshotError, match="not from the overlayfs snapshotter"):
        Overlay.at(path)


def test_mounts_below_a_folder_leave_out_its_own_and_its_neighbours(tmp_path):
    found = mounts.below(["/pod/a - b", "/pod/a", "/sys/fs"], f"{tmp_path}/mountinfo")

    assert found == {
        "/pod/a - b": {os.path.basename(os.fsdecode(ODD_PATH)): "ro"},
        "/pod/a": {},
        "/sys/fs": {"cgroup/cpu,cpuacct": "rw", "cgroup/memory": "rw"},
    }


def test_each_cgroup_v1_hierarchy_is_bound_in_the_order_of_the_table(monkeypatch):
    monkeypatch.setattr(os.path, "exists", lambda _: False)
    spec = {
        "linux": {"namespaces": [], "cgroupsPath": "/pod"},
        "mounts": [{"destination": "/sys/fs/cgroup", "type": "cgroup"}],
    }

    sources = [mount["source"] for mount in cgroups.with_own_mounts(spec)["mounts"]]

    assert sources == ["tmpfs", "/sys/fs/cgroup/cpu,cpuacct/pod", "/sys/fs/cgroup/memory/pod"]


@pytest.mark.parametrize(
    ("now", "change"),
    [({"disk": "rw", "new": "rw"}, False), ({"disk": "ro"}, True), ({}, True)],
)
def test_mount_below_a_volume_must_still_be_there_with_its_flags(
    tmp_path, monkeypatch, now, change
):
    monkeypatch.setattr(mounts, "below", lambda folders: dict.fromkeys(folders, now))
    volume = Volume("/model", str(tmp_path), VolumeKind.PERSISTENT)

    found = inputs.first_change({"/model": VolumeInputs(mounts={b"disk": "rw"})}, [volume], ())

    assert found == ("'/model/disk' is not mounted as it was" if change else None)
