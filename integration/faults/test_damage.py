"""A flipped bit or a truncation in any file of a snapshot gives a cold start.

By default one file of each kind is tried. With WARMPOD_FAULTS, every file is, in both ways.
"""

import os
import re
import shutil

import pytest

from integration import cluster, expect
from integration.cluster import template

THOROUGH = bool(os.environ.get("WARMPOD_FAULTS"))
AT_ONCE = 8


def flip(data):
    return data[:-1] + bytes([data[-1] ^ 1])


def truncate(data):
    return data[:-1]


@pytest.mark.slow
def test_no_damaged_snapshot_runs(namespace):
    def pod(annotations):
        return template("mortal", annotations=annotations, volumes=[("/scratch", {"emptyDir": {}})])

    donor = expect.captured(namespace.start(pod(cluster.AUTO)))
    original = cluster.path(namespace.snapshots()[0]["path"])
    names = sorted(
        str(p.relative_to(original))
        for p in original.rglob("*")
        if p.is_file() and p.stat().st_size
    )
    cases = [(name, damage) for name in names for damage in (flip, truncate)]
    if not THOROUGH:
        kinds = {
            re.sub(r"(?<=checkpoint/)(?!pages).*|\d+|(?<=memory/).*", "", name): name
            for name in names
        }
        cases = [(name, (flip, truncate)[n % 2]) for n, name in enumerate(kinds.values())]
    assert {"manifest.xxh128", "memory.map", "rootfs-diff.tar"} < {name for name, _ in cases}

    for start in range(0, len(cases), AT_ONCE):
        copies = {
            f"{number:012x}": cases[number] for number in range(len(cases))[start : start + AT_ONCE]
        }
        for copy, (name, damage) in copies.items():
            shutil.copytree(original, original.with_name(copy))
            file = original.with_name(copy) / name
            file.write_bytes(damage(file.read_bytes()))

        pods = namespace.start_all([pod({"warmpod.io/from": copy}) for copy in copies])

        for cold, (name, _) in zip(pods, copies.values(), strict=True):
            assert "SnapshotDamaged" in cold.event(*expect.STARTED)["message"], name
            assert (cold.ready().restarts, cold.get("/birth") == donor.get("/birth")) == (0, False)
        states = {found["id"]: found["state"] for found in namespace.snapshots()}
        assert {states[copy] for copy in copies} <= {"set-aside", "damaged"}
        pods[0].kubectl("delete", "pod", "--wait=false", *(cold.name for cold in pods))
        cluster.run("warmpod", "rm", *copies)

    expect.restored(namespace.start(pod(cluster.AUTO)))
