"""One table holds the fake driver to NVIDIA's own library, and to each record of a real GPU."""

import json

import pytest

from integration import cluster, gpus
from integration.conformance import table
from integration.node import paths
from integration.standin import build
from integration.standin.device_plugin import LIBRARY_FOLDER

pytestmark = pytest.mark.usefixtures("driver_faults")

RECORDS = sorted((paths.REPO / "integration/gpu_records").glob("*.json"))
# The real library, run as root, would replace the fake's /dev/nvidiactl with its own.
NO_NODES = "mount -t tmpfs tmpfs /dev && mknod -m 666 /dev/null c 1 3 && "


def conform(root, other, *options, has_gpus, matching=""):
    """The lines of the cases that ran, by name."""
    out = "/var/log/conformance.jsonl"
    cluster.path(out).write_text("")
    script = f'{"" if has_gpus else NO_NODES}cd {paths.INSIDE_REPO} && exec "$@"'
    command = ["python3", "-Bm", "integration.conformance", f"--out={out}", f"--driver-root={root}"]
    command += [f"--other-libcuda={other}{LIBRARY_FOLDER}/libcuda.so.1", *options]
    # There is no real GPU, so the cases that may hang a driver are named too.
    command += [f"--case={case.name}" for case in table.CASES if matching in case.name]
    done = cluster.run("unshare", "--mount", "sh", "-c", script, "sh", *command, check=False)
    lines = [json.loads(line) for line in cluster.path(out).read_text().splitlines()]
    assert lines, done.stderr
    assert done.returncode == any(line["verdict"] == "failed" for line in lines)
    print(done.stdout)
    return {line["case"]: line for line in lines if line["verdict"] != "skipped"}


def verdicts(lines):
    return {line["verdict"] for line in lines.values()}


def behaviour(line):
    return [(step["action"], step["result"], step.get("state")) for step in line["steps"]]


def differences(recorded, replayed):
    """The cases in which the fake gives other codes or states than a record has."""
    ran = (line for line in recorded if line["steps"] and line["case"] in replayed)
    return [
        line["case"]
        for line in ran
        if behaviour(line) != behaviour(replayed[line["case"]])[: len(line["steps"])]
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("release", "other_release"), [("575", "595"), ("595", "575")])
def test_fake_and_real_library_agree_without_a_gpu(release, other_release):
    (root, version), (other, other_version) = map(gpus.real_image, (release, other_release))

    real = conform(root, other, has_gpus=False)
    fake = conform(gpus.image(version), gpus.image(other_version), "--fake", has_gpus=False)

    assert verdicts(real) == verdicts(fake) == {"passed"}
    assert real.keys() == fake.keys() > {"cuInit without a GPU", "a caller with a newer libcuda"}
    assert differences(real.values(), fake) == []


@pytest.mark.slow
def test_fake_passes_every_case_that_needs_a_gpu_but_not_pytorch():
    old, new = gpus.image(), gpus.image(build.WITH_CUSTOM_STORAGE)

    lines = conform(old, new, "--fake", has_gpus=True)
    in_jobs = conform(new, old, "--fake", has_gpus=True, matching="job")
    in_jobs |= conform(new, old, "--fake", has_gpus=True, matching="custom")

    assert verdicts(lines) == verdicts(in_jobs) == {"passed"}
    wanted = {case.name for case in table.CASES if case.needs != table.NO_GPU}
    assert wanted - {*lines, *in_jobs} == {"PyTorch with a CUDA graph"}


def test_driver_that_differs_fails_the_table_and_the_comparison(driver_faults):
    (driver_faults / "restore-fails").touch()
    recorded = [{"case": "pinned memory", "steps": [{"action": "lock", "result": 801}]}]

    lines = conform(gpus.image(), gpus.image(), "--fake", has_gpus=True, matching="pinned")

    assert lines["pinned memory"]["verdict"] == "failed"
    assert differences(recorded, lines) == ["pinned memory"]


if RECORDS:

    @pytest.mark.parametrize("file", RECORDS, ids=lambda file: file.stem)
    def test_fake_reproduces_the_record_of_a_real_gpu(file):
        recorded = json.loads(file.read_text())["conformance"]
        (version,) = {line["driver"] for line in recorded if "driver" in line}
        other = build.VERSION if int(version[:3]) >= 590 else "595.45.04"

        replayed = conform(gpus.image(version), gpus.image(other), "--fake", has_gpus=True)

        assert differences(recorded, replayed) == []
