"""Finding the node's driver, naming one that will not do, and letting an operator upgrade it."""

import json
import os
import re
from contextlib import ExitStack, suppress

import pytest

from integration import cluster, expect, gpus
from integration.gpus import column, give_next, on_gpus
from integration.standin import build
from integration.standin.device_plugin import LIBRARY_FOLDER

pytestmark = pytest.mark.usefixtures("driver_faults")

GKE_ROOT = "/home/kubernetes/bin/nvidia"


def doctors_line():
    code = (
        "import msgspec; from warmpod.installer.doctor import findings, machine"
        "\nfrom warmpod.api import config"
        "\ncheck = findings.Check('GPUs', lambda: machine.gpus(config.load()))"
        "\nprint(msgspec.json.encode(check.run()).decode())"
    )
    return json.loads(cluster.run("python3", "-Ic", code).stdout)


def holders():
    """The node's own processes that have a library or a device file of the driver."""
    found, own = [], cluster.path("/proc/1/ns/mnt").readlink()
    for process in cluster.path("/proc").glob("[0-9]*"):
        # A process may exit, or close a descriptor, at any time.
        with suppress(FileNotFoundError, ProcessLookupError):
            if (process / "ns/mnt").readlink() == own:
                held = [(process / "maps").read_text(), *map(os.readlink, process.glob("fd/*"))]
                if re.search("libcuda|libnvidia-ml|/dev/nvidia", " ".join(held)):
                    found.append((process / "cmdline").read_text().replace("\0", " "))
    return "".join(found)


def helpers():
    return cluster.run("pgrep", "-f", "warmpod.gpu.helper").stdout.split()


def own_devices(namespace):
    """A pod that gets its device nodes from the kubelet, and needs no driver on the node."""
    return namespace.start(cluster.template("plain", securityContext={"privileged": True}))


@pytest.mark.slow
def test_driver_is_let_go_at_once_and_its_upgrade_is_noticed(namespace, driver_faults):
    (driver_faults / "persistence-is-off").touch()
    give_next([0], "cdi-cri")
    old = expect.cloned(namespace, on_gpus())

    cluster.wait_for(lambda: not holders(), holders, timeout=5)
    assert len(helpers()) == 1, "the resident one"
    for pod in old:
        pod.delete()
    gpus.install_driver("580.173.02")

    words = f"driver is 580.173.02, not {build.VERSION}"
    donor = expect.captured(expect.missed(namespace.start(on_gpus()), "HostDiffers", words))
    assert column(expect.restored(namespace.start(on_gpus())), "bytes") == column(donor, "bytes")
    assert [snapshot["state"] for snapshot in namespace.snapshots()] == ["ready", "ready"]


@pytest.mark.slow
@pytest.mark.parametrize("version", [build.VERSION, build.WITH_JOBS])
@pytest.mark.parametrize("is_persistent", [True, False])
def test_cuinit_is_called_only_without_persistence_mode_and_before_criu(
    namespace, driver_faults, version, is_persistent
):
    gpus.install_driver(version)
    if not is_persistent:
        (driver_faults / "persistence-is-off").touch()
    (driver_faults / "init-milliseconds").write_text("300")
    expect.captured(namespace.start(on_gpus()))

    def has_called_cuinit():
        tasks = [cluster.path(f"/proc/{pid}/task") for pid in helpers()]
        return any(file.read_text()[:5] == "cuda0" for t in tasks for file in t.glob("*/comm"))

    with cluster.delayed("restore", 3) as is_before_criu:
        pod = namespace.start(on_gpus())
        cluster.wait_for(is_before_criu.exists, "the restore")
        cluster.wait_for(lambda: is_persistent or has_called_cuinit(), "cuInit", timeout=2)
        assert has_called_cuinit() != is_persistent
        expect.restored(pod)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "setting"),
    [(f"{GKE_ROOT}/lib64", ""), ("/usr/lib64/nvidia", "ldconfig"), ("/srv/driver", "config")],
)
def test_driver_is_found_in_other_places(namespace, place, setting):
    gpus.remove_driver()
    cluster.run("mount", "--mkdir", "--bind", gpus.image() + LIBRARY_FOLDER, place)
    with ExitStack() as stack:
        stack.callback(cluster.run, "umount", place)
        if setting == "ldconfig":
            stack.callback(cluster.run, "ldconfig")
            cluster.run("ldconfig", "-X", place)
        if setting == "config":
            assert doctors_line()["verdict"] == "fail"
            stack.enter_context(cluster.configured("warmpod", gpu={"driver_root": place}))
        pod = cluster.template(
            "gpu_user",
            "1",
            env={**gpus.QUICK_INIT, "LIBCUDA": "/driver/libcuda.so.1", "USES": "first-gpu"},
            volumes=[("/driver", cluster.host_path(gpus.image() + LIBRARY_FOLDER))],
            securityContext={"privileged": True},
        )

        donor, replica = expect.cloned(namespace, pod)

        assert column(replica, "bytes") == column(donor, "bytes")
        line = doctors_line()
        assert (line["verdict"], line["detail"].rpartition(" in ")[2]) == ("ok", place)
        for started in (donor, replica):
            started.delete()


def _mix_versions():
    root = f"{gpus.image()}-mixed"
    if not cluster.path(root).exists():
        cluster.run("cp", "-a", gpus.image(), root)
        build.libraries(folder := cluster.path(root + LIBRARY_FOLDER), "595.45.04")
        (folder / "libnvidia-ml.so.1").unlink()
        (folder / "libnvidia-ml.so.1").symlink_to(f"libnvidia-ml.so.{build.VERSION}")
    gpus.install_driver(root=root)


def _set(fault):
    return lambda: cluster.path(f"{gpus.SETTINGS}/{fault}").touch()


BAD_DRIVERS = {
    "missing": (gpus.remove_driver, "driver was not found", "gpu.driver_root"),
    "too-old": (lambda: gpus.install_driver("575.57.08"), "575.57.08 is too old", "install 580"),
    "mixed": (_mix_versions, "libraries do not match", "install the driver again"),
    "other-module": (_set("module-is-another"), "module has another version", "reboot"),
    "no-module": (_set("module-is-unloaded"), "module is not loaded", "load it"),
}


@pytest.mark.parametrize("kind", BAD_DRIVERS)
def test_bad_driver_gives_a_cold_pod_an_event_and_a_failing_doctor(namespace, kind):
    spoil, problem, fix = BAD_DRIVERS[kind]
    spoil()

    assert expect.missed(own_devices(namespace), problem, fix).get("/health")

    line = doctors_line()
    assert line["verdict"] == "fail"
    assert problem in line["detail"] and fix in line["fix"]
