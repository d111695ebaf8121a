"""An engine in vLLM's shape, through its adapter, on the fake driver."""

import os

import pytest

from integration import cluster, expect, sleeping
from integration.gpus import column, give_next, on_gpus
from integration.node import paths
from tests.engine_outlines import write_outlines

pytestmark = pytest.mark.usefixtures("driver_faults")

# In MiB. The cache is a quarter of the weights.
WEIGHTS, CACHE = 32, 8


@pytest.fixture
def engine(shared):
    inside, folder = shared
    write_outlines(folder / "engine/packages", "0.36.0")
    (folder / "engine/model").mkdir()
    (folder / "engine/model/weights.bin").write_bytes(os.urandom(WEIGHTS << 20))
    (folder / "faults").mkdir()
    places = {
        "/engine": f"{inside}/engine",
        "/faults": f"{inside}/faults",
        "/kit": f"{paths.INSIDE_REPO}/integration/gpu_kit/workload",
    }

    def template(annotations=cluster.AUTO):
        return on_gpus(
            program="gpu_engine",
            env={"PYTHONPATH": "/engine/packages", "PYTHONDONTWRITEBYTECODE": "1"},
            annotations={**annotations, "warmpod.io/ignore-paths": "/faults"},
            volumes=[(place, cluster.host_path(path)) for place, path in places.items()],
        )

    return template


def states(namespace):
    return [snapshot["state"] for snapshot in namespace.snapshots()]


def test_engine_is_checked_with_no_annotation_and_a_changed_byte_is_caught(
    namespace, driver_faults, engine
):
    donor, replica = expect.cloned(namespace, engine())

    assert "the test prompt for vLLM 0.36.0" in replica.event("SnapshotRestored")["message"]
    assert replica.logs().split() == ["checkpoint_restore", "generate"]
    assert donor.get("/has_nvml") and replica.get("/has_nvml")
    (driver_faults / "restore-corrupts").touch()
    cold = expect.fell_back(namespace.start(engine()), "AnswerDiffers", "logprobs[0] is -0.")
    assert cold.get("/logprob") == replica.get("/logprob") == donor.get("/logprob")
    assert states(namespace) == ["ready"]


@pytest.mark.slow
def test_restore_needs_room_for_the_cache_and_a_full_gpu_is_not_the_snapshots_fault(
    namespace, driver_faults, engine, shared
):
    give_next([4])
    expect.captured(namespace.start(engine()))
    gpu = cluster.warmpod_json("inspect", namespace.snapshots()[0]["id"])["gpu"]
    assert gpu["memory"] < (WEIGHTS + CACHE) << 20 == gpu["memory_by_gpu"][0]

    # The weights would fit.
    (driver_faults / "gpu-mebibytes").write_text(str(WEIGHTS + CACHE // 2))
    give_next([5])
    expect.fell_back(namespace.start(engine()), "GpuFull", "needs 40")
    (driver_faults / "gpu-mebibytes").unlink()

    # Another program fills the GPU after warmpod has looked.
    (hold := shared[1] / "faults/hold").touch()
    give_next([6])
    late = namespace.start(engine())
    cluster.wait_for((shared[1] / "faults/held").exists, late.story)
    (driver_faults / "full-gpu").write_text("6")
    hold.unlink()
    expect.fell_back(late, "GpuFull", "000000000006")

    assert states(namespace) == ["ready"]


@pytest.mark.slow
def test_engine_whose_front_process_has_nvml_open_sleeps_and_wakes(namespace, engine):
    pod = expect.cloned(namespace, engine(sleeping.annotations("1h", mode="auto")))[1]
    before = pod.get("/logprob")

    sleeping.put_to_sleep(pod)
    # /logprob goes around the engine's own entrance, so it would not wait for the cache.
    cluster.run("warmpod", "wake", pod)

    assert (pod.get("/logprob"), pod.get("/has_nvml")) == (before, True)
    assert pod.logs().split()[-2:] == ["checkpoint_prepare", "checkpoint_restore"]


@pytest.mark.slow
def test_neighbour_that_wakes_does_not_take_the_memory_of_a_paused_pod(
    namespace, driver_faults, slow_dumps
):
    """The GPU has room for one of the two."""
    (driver_faults / "gpu-mebibytes").write_text("24")
    env = {"MEBIBYTES": "16", "USES": "random"}
    give_next([0])
    sleeper = namespace.start(on_gpus(env=env, annotations=sleeping.annotations("1h"))).ready()
    before = column(sleeper, "bytes")
    sleeping.put_to_sleep(sleeper)
    give_next([0])
    source = namespace.start(on_gpus(env=env, annotations=sleeping.annotations("1h", mode="auto")))
    cluster.wait_for(slow_dumps.exists, source.story)

    assert column(sleeper, "bytes") == before

    assert expect.captured(source).restarts == sleeper.restarts == 0


@pytest.mark.slow
def test_restore_does_not_take_the_memory_of_a_paused_pod(namespace, driver_faults):
    pod = on_gpus(env={"MEBIBYTES": "16"})
    give_next([6])
    expect.captured(namespace.start(pod))
    (driver_faults / "gpu-mebibytes").write_text("24")
    with cluster.delayed("checkpoint", 5) as is_dumping:
        give_next([7])
        source = namespace.start(on_gpus(env={"MEBIBYTES": "14"}))
        cluster.wait_for(is_dumping.exists, source.story)
        give_next([7])

        expect.fell_back(namespace.start(pod), "GpuFull")

    expect.captured(source)
