"""What the driver could not do is found out before it is asked."""

import pytest

from integration import expect
from integration.gpus import column, give_next, on_gpus

pytestmark = pytest.mark.usefixtures("driver_faults")


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [("driver", "565", "570 or later"), ("mig-is-on", "", "MIG"), ("mps-is-on", "", "MPS")],
)
def test_gpu_that_cannot_be_saved_starts_cold(namespace, driver_faults, file, content, words):
    (driver_faults / file).write_text(content)

    assert expect.missed(namespace.start(on_gpus()), "GpuUnsupported", words).get("/devices")


@pytest.mark.parametrize(
    ("uses", "words"), [("managed", "128.0 MiB of managed"), ("nccl ipc", "NCCL_P2P_DISABLE=1")]
)
def test_memory_that_cannot_be_saved_skips_the_capture(namespace, uses, words):
    pod = namespace.start(on_gpus(2, 2, env={"USES": uses}))

    assert expect.not_captured(pod, "GpuUnsupported", words).get("/devices")


def test_driver_that_cannot_move_a_process_keeps_a_snapshot_for_each_gpu(namespace, driver_faults):
    (driver_faults / "driver").write_text("575")
    give_next([1])
    donor = expect.captured(namespace.start(on_gpus()))

    give_next([2])
    expect.captured(expect.missed(namespace.start(on_gpus()), "driver 580 can change GPUs"))
    give_next([1])

    assert column(expect.restored(namespace.start(on_gpus())), "bytes") == column(donor, "bytes")


def test_one_full_gpu_or_another_driver_starts_cold_and_keeps_the_snapshot(
    namespace, driver_faults
):
    expect.captured(namespace.start(on_gpus(2)))
    give_next([12, 13])

    (driver_faults / "full-gpu").write_text("13")
    expect.fell_back(namespace.start(on_gpus(2)), "GpuFull", "00000000000d")
    (driver_faults / "driver").write_text("581")
    expect.captured(expect.missed(namespace.start(on_gpus(2)), "HostDiffers", "driver is 581"))

    assert [snapshot["state"] for snapshot in namespace.snapshots()] == ["ready", "ready"]


@pytest.mark.parametrize("whose", ["container", "pod"])
def test_capture_that_would_pass_a_memory_limit_is_skipped(namespace, whose):
    limit = {"memory": "200Mi"}
    where = {"container": {"limits": limit}, "pod": {"pod": {"resources": {"limits": limit}}}}
    pod = on_gpus(env={"MEBIBYTES": "300"}, **where[whose])

    assert expect.not_captured(namespace.start(pod), "MemoryLimit", "Raise").get("/devices")
