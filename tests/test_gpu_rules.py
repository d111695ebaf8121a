import pytest

from gpu import devices, support
from gpu.messages import Device, Inventory
from warmpod.errors import Refusal
from warmpod.host import Gpu
from warmpod.settings import Settings, allowing_for

GPUS = [Gpu(f"GPU-{index}", minor, "H100") for index, minor in enumerate((2, 0, 10))]
INVENTORY = Inventory("580.1", tuple(Device(gpu, 0, 0) for gpu in GPUS))
CONTEXT = "205000000-205200000 rw-s 205000000 00:05 7      /dev/nvidia-uvm\n"
NCCL = "7f0000000000-7f0000100000 r-xp 00000000 08:01 9      /usr/lib/libnccl.so.2\n"


def test_gpus_are_those_with_a_device_node_in_the_order_of_the_bus():
    paths = ["/dev/nvidia0", "/dev/nvidia2", "/dev/nvidiactl", "/run/nvidia-container-devices/all"]

    assert [device.gpu for device in devices.assigned(paths, INVENTORY)] == GPUS[:2]
    with pytest.raises(Refusal, match="no GPU at /dev/nvidia5"):
        devices.assigned(["/dev/nvidia5"], INVENTORY)


def test_graphics_nodes_stay_in_the_key_of_a_container_without_an_nvidia_gpu():
    assert devices.gpu_paths(["/dev/dri/card0"]) == set()
    assert len(devices.gpu_paths(["/dev/dri/card0", "/dev/nvidia0", "/dev/nvidia-uvm"])) == 2


def test_remap_is_empty_unless_a_gpu_moves_and_then_covers_all():
    assert devices.remap(GPUS[:2], GPUS[1::-1]) == ()
    assert devices.remap(GPUS[:2], GPUS[::2]) == (("GPU-0", "GPU-0"), ("GPU-1", "GPU-2"))


@pytest.mark.parametrize(
    ("paths", "variables", "words"),
    [(["/dev/infiniband/uverbs0"], {}, "RDMA"), ([], {"CUDA_MPS_PIPE_DIRECTORY": "/mps"}, "MPS")],
)
def test_spec_that_shows_what_cannot_be_saved_is_refused(paths, variables, words):
    with pytest.raises(Refusal, match=words):
        support.require_devices("610.2", INVENTORY.devices, paths, variables)


@pytest.mark.parametrize(
    ("ranks", "gpus", "has_job", "variables"),
    [(1, 8, False, {}), (2, 1, False, {}), (2, 2, True, {}), (2, 2, 0, {"NCCL_P2P_DISABLE": "1"})],
)
def test_nccl_is_refused_only_where_it_shares_memory_without_a_job(ranks, gpus, has_job, variables):
    support.require_processes([8 * CONTEXT + NCCL] * ranks, gpus, has_job, variables)

    with pytest.raises(Refusal, match="NCCL shares"):
        support.require_processes([NCCL] * 2, 2, False, {})


def test_time_limits_let_a_terabyte_move_at_a_slow_disks_rate():
    seconds = (1 << 40) / 150e6

    assert allowing_for(1 << 40, Settings().gpu_timeout) > seconds
    assert allowing_for(1 << 20, 5) < 5.1
