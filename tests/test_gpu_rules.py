import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmpod.api.errors import SnapshotError
from warmpod.api.settings import Settings, allowing_for
from warmpod.gpu import devices, sharing, support
from warmpod.gpu.messages import Device, Inventory
from warmpod.gpu.sharing import EngineReport, Setting
from warmpod.gpu.users import User
from warmpod.linux.procfs import Mapping
from warmpod.snapshot.host import Gpu, GpuSharing

GPUS = [Gpu(f"GPU-{index}", minor, "H100") for index, minor in enumerate((2, 0, 10))]
INVENTORY = Inventory("580.1", tuple(Device(gpu, 0, 0) for gpu in GPUS))
NCCL = [Mapping(0, 4096, "r-xp", 0, "/usr/lib/libnccl.so.2")]
PIDS = (os.getpid(), os.getppid())
WITHOUT_EXPORTS = {"NCCL_CUMEM_ENABLE": "0", "NCCL_NVLS_ENABLE": "0"}
CHECKED = EngineReport(frozenset(PIDS))


def test_gpus_are_those_with_a_device_node_in_the_order_of_the_bus():
    paths = ["/dev/nvidia0", "/dev/nvidia2", "/dev/nvidiactl", "/run/nvidia-container-devices/all"]

    assert [device.gpu for device in devices.assigned(paths, INVENTORY)] == GPUS[:2]
    with pytest.raises(SnapshotError, match="no GPU at /dev/nvidia5"):
        devices.assigned(["/dev/nvidia5"], INVENTORY)


def test_graphics_nodes_stay_in_the_key_of_a_container_without_an_nvidia_gpu():
    assert devices.gpu_paths(["/dev/dri/card0"]) == set()
    assert len(devices.gpu_paths(["/dev/dri/card0", "/dev/nvidia0", "/dev/nvidia-uvm"])) == 2


@given(st.permutations(range(8)), st.permutations(range(8)), st.integers(1, 8))
def test_map_covers_all_gpus_and_leaves_shared_ones_in_place(first, second, count):
    old, new = ([Gpu(f"GPU-{n}", n, "H100") for n in order[:count]] for order in (first, second))

    moves = dict(devices.remap(old, new))

    if set(old) == set(new):
        assert moves == {}
    else:
        assert list(moves) == [gpu.uuid for gpu in old]
        assert sorted(moves.values()) == sorted(gpu.uuid for gpu in new)
        assert all(moves[gpu.uuid] == gpu.uuid for gpu in set(old) & set(new))


def test_process_that_nvml_does_not_list_holds_nothing_unless_it_lists_none():
    inventory = Inventory("580.1", (Device(GPUS[0], 0, 900, {7: 100, 99: 800}),))

    assert devices.memory_of([7, 8], GPUS[:1], inventory) == (100,)
    assert devices.memory_of([], GPUS[:1], inventory) == (0,)
    assert devices.memory_of([8], GPUS[:1], inventory) == (900,)


@pytest.mark.parametrize(
    ("driver", "paths", "variables", "words"),
    [
        ("610.2", ["/dev/infiniband/uverbs0"], {}, "RDMA"),
        ("610.2", [], {"CUDA_MPS_PIPE_DIRECTORY": "/mps"}, "MPS"),
        ("575.57.08", [], {}, "575.57.08 is too old"),
    ],
)
def test_spec_that_shows_what_cannot_be_saved_is_refused(driver, paths, variables, words):
    with pytest.raises(SnapshotError, match=words):
        support.require_devices(driver, INVENTORY.devices, paths, variables)


def objection(contexts=(1, 1), maps=NCCL, engine=EngineReport(), **known):  # noqa: B008
    users = [User(pid, frozenset(), maps, n) for pid, n in zip(PIDS, contexts, strict=False)]
    setting = Setting(2, True, None, {}, ())._replace(**known)
    try:
        if engine is None:
            sharing.require_for_checkpoint(users, setting)
        else:
            sharing.require_for_capture(users, setting, engine)
    except SnapshotError as refusal:
        return refusal.detail
    return None


@pytest.mark.parametrize(
    "case",
    [
        {"contexts": (1, 0)},
        {"contexts": (2,), "maps": []},
        {"declared": GpuSharing.NONE, "has_job": False},
        {"declared": GpuSharing.IPC, "maps": []},
        {"declared": GpuSharing.IPC, "variables": WITHOUT_EXPORTS},
        {"engine": CHECKED},
        {
            "engine": CHECKED,
            "has_job": False,
            "variables": {"NCCL_P2P_DISABLE": "1"},
            "command": ["sh", "-c", "vllm serve --disable_custom_all_reduce"],
        },
        {"engine": None},
        {"engine": None, "has_job": False, "maps": []},
    ],
)
def test_sharing_that_is_ruled_out_or_known_to_be_saved_is_allowed(case):
    assert objection(**case) is None


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ({"maps": []}, "cannot tell"),
        ({"maps": [], "gpu_count": 1}, "cannot tell"),
        ({"contexts": (2,)}, "cannot tell"),
        ({"engine": EngineReport(frozenset(PIDS[:1]))}, "cannot tell"),
        ({"declared": GpuSharing.IPC}, "NCCL_CUMEM_ENABLE=0"),
        ({"declared": GpuSharing.IPC, "has_job": False}, "driver 610"),
        ({"engine": CHECKED, "has_job": False}, "driver 610"),
        ({"engine": CHECKED, "has_job": False, "gpu_count": 1}, "gpu-sharing to none"),
        ({"engine": CHECKED, "has_job": False, "variables": {"NCCL_P2P_DISABLE": "1"}}, "custom"),
        ({"engine": EngineReport(objection="X is on"), "declared": GpuSharing.NONE}, "X is on"),
        ({"engine": EngineReport(objection="X is on"), "contexts": (1,)}, "X is on"),
        ({"engine": None, "has_job": False}, "NCCL shares"),
    ],
)
def test_any_other_sharing_is_refused(case, words):
    assert words in objection(**case)


def test_time_limits_let_a_terabyte_move_at_a_slow_disks_rate():
    seconds = (1 << 40) / 150e6

    assert allowing_for(1 << 40, Settings().gpu.timeout) > seconds
    assert allowing_for(1 << 20, 5) < 5.1
