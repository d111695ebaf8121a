"""The messages between the CUDA helper and its clients."""

from enum import Enum, IntEnum

import msgspec

from warmpod.api.events import Reason
from warmpod.snapshot.host import Gpu

JOB_VARIABLE = "CUDA_CHECKPOINT_JOB_FILE"


class DriverCall(Enum):
    INVENTORY = "inventory"
    # For each process that has just used a GPU: the percentage of the time.
    UTILISATION = "nvmlDeviceGetProcessUtilization"
    # Waits for the deferred requests, and gives all of their results.
    COLLECT = "a call of cuCheckpointProcessRestore"
    # Makes the helper able to restore. With persistence mode it has nothing to do.
    INIT = "cuInit"
    FIND = "cuCheckpointProcessGetRestoreThreadId"
    STATE = "cuCheckpointProcessGetState"
    LOCK = "cuCheckpointProcessLock"
    CHECKPOINT = "cuCheckpointProcessCheckpoint"
    RESTORE = "cuCheckpointProcessRestore"
    UNLOCK = "cuCheckpointProcessUnlock"


class ProcessState(IntEnum):
    RUNNING = 0
    LOCKED = 1
    CHECKPOINTED = 2
    FAILED = 3


class Device(msgspec.Struct, frozen=True):
    gpu: Gpu
    free: int
    used: int
    # Bytes by host pid, for the processes that NVML knows of.
    processes: dict[int, int] = {}
    is_mig: bool = False
    is_mps: bool = False
    is_persistent: bool = False


class Inventory(msgspec.Struct, frozen=True):
    driver: str = ""
    # In NVML's order, which is that of the PCI bus.
    devices: tuple[Device, ...] = ()
    # The path of the node's own library.
    libcuda: str = ""

    def device(self, gpu: Gpu) -> Device:
        """A GPU that has fallen off the bus is returned with no memory."""
        return next((device for device in self.devices if device.gpu == gpu), Device(gpu, 0, 0))


class Setup(msgspec.Struct, frozen=True):
    """A client's first message."""

    driver_root: str = ""
    # The path of the job file, if the processes have one.
    job: str = ""


class Storage(msgspec.Struct, frozen=True):
    """The packs that hold GPU memory, in place of the processes' own RAM."""

    # The UUID of the GPU that stands for each of the snapshot's.
    gpus: tuple[str, ...]
    # The snapshot's directory.
    path: str = ""
    # The container's number for each of the request's processes.
    inner_pids: tuple[int, ...] = ()
    # For a snapshot that is being fetched: where it is meanwhile, and how long to wait for a pack.
    incoming: str = ""
    stall: float = 0
    fetch_until: float | None = None


class DriverRequest(msgspec.Struct, frozen=True):
    call: DriverCall
    pids: tuple[int, ...] = ()
    lock_timeout: float = 0
    # Old and new UUID.
    pairs: tuple[tuple[str, str], ...] = ()
    is_deferred: bool = False
    storage: Storage | None = None
    # The client fills it in.
    timeout: float = 0


class DriverResult(msgspec.Struct, frozen=True):
    code: int = 0
    value: int = 0


class DriverReply(msgspec.Struct, frozen=True):
    results: dict[int, DriverResult] = {}
    inventory: Inventory = Inventory()
    error: str = ""
    # Given if `error` is a whole message for a person.
    reason: Reason | None = None
