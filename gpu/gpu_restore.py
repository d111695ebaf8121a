"""Put a restored container's GPU state onto its own GPUs."""

import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.api.units import format_size
from warmpod.gpu import device_files, devices, job_file, passes, room
from warmpod.gpu.client import Driver
from warmpod.gpu.messages import DriverCall, DriverRequest, Storage
from warmpod.lifecycle import steps
from warmpod.lifecycle.plan import Plan, RestorePlan
from warmpod.lifecycle.steps import Step
from warmpod.linux import processes, procfs
from warmpod.snapshot.host import Gpu
from warmpod.snapshot.manifest import GpuState

# Seconds to wait for a capture on the same GPU, and for NVML after a failure.
_CAPTURE_WAIT, _LAST_LOOK = 60, 3
# The steps that fail for these reasons allocate GPU memory.
_ALLOCATING = (Reason.GPU_FAILED, Reason.ENGINE_FAILED, Reason.HOOK_FAILED)


class GpuRestore(ExitStack):
    """The GPU side of one restore. Any cuInit runs while CRIU and the loader do their work."""

    def __init__(self, plan: Plan, saved: GpuState) -> None:
        super().__init__()
        self._plan, self._saved = plan, saved
        self._driver = self._helper(None)

    def begin(self) -> None:
        """Before CRIU, because a failed GPU restore is final for the process."""
        if not (saved := self._saved).gpus:
            return
        plan, patience = self._plan, float(_CAPTURE_WAIT)
        began = time.monotonic()
        if isinstance(plan, RestorePlan):
            patience = min(patience, (plan.deadline - began) / 2)

        def require_time(what: str) -> None:
            if time.monotonic() - began > patience:
                raise SnapshotError(Reason.GPU_FULL, what)

        needs = room.needs(saved, plan.container.gpus)
        free = room.free(plan, self._driver, needs, require_time)
        for gpu, needed in needs.items():
            if free[gpu] < needed:
                raise _full(gpu, needed, free[gpu])
        # A job gets a helper of its own, and this one's contexts would only take GPU memory.
        if not (saved.has_map and self._plan.container.has_cuda_job):
            self._driver.ask(
                DriverRequest(DriverCall.INIT, is_deferred=True, storage=self._storage())
            )

    def join_job(self, init: int) -> None:
        """CRIU has brought the job file back. The driver reads its name once, in a new helper."""
        if not self._saved.gpus:
            return
        if (job := self.enter_context(job_file.opened(self._plan.container, init))) is not None:
            self._driver = self._helper(job)
            self._driver.ask(
                DriverRequest(DriverCall.INIT, is_deferred=True, storage=self._storage())
            )

    @property
    def takes_parents_first(self) -> bool:
        """Whether the driver must get the processes in the order of their checkpoint."""
        return self._driver.is_in_job or self._saved.has_map

    def finish(self, files: device_files.Change, cuda: Iterable[int]) -> None:
        pairs = devices.remap(self._saved.gpus, self._plan.container.gpus)
        with files.made():
            steps.begin(Step.RESTORE_GPU)
            passes.resume(self._driver, cuda, pairs, self._storage())

    @contextmanager
    def blaming_a_full_gpu(self, init: int) -> Iterator[None]:
        """A program that warmpod does not handle can take the room at any time after `begin`."""
        try:
            yield
        except SnapshotError as failure:
            shortage = self._shortage(init) if failure.reason in _ALLOCATING else None
            if shortage:
                raise SnapshotError(
                    Reason.GPU_FULL, f"{shortage.detail}, so {failure.detail}"
                ) from None
            raise

    def _shortage(self, init: int) -> SnapshotError | None:
        if not self._saved.gpus:
            return None
        # If NVML does not answer, the first failure is the better explanation.
        with suppress(SnapshotError), Driver(self._plan.settings) as driver:
            driver.timeout = _LAST_LOOK
            inventory, pids = driver.inventory(), processes.tree(init)
            for gpu, needed in room.needs(self._saved, self._plan.container.gpus).items():
                device = inventory.device(gpu)
                # NVML may number processes otherwise. Our own use could then pass for another's.
                if device.processes and not any(map(procfs.is_alive, device.processes)):
                    continue
                available = device.free + sum(device.processes.get(pid, 0) for pid in pids)
                if available < needed:
                    return _full(gpu, needed, available)
        return None

    def _storage(self) -> Storage | None:
        if not (self._saved.has_map and isinstance(plan := self._plan, RestorePlan)):
            return None
        gpus = tuple(
            gpu.uuid for gpu in devices.counterparts(self._saved.gpus, plan.container.gpus)
        )
        fetch = plan.incoming, plan.settings.store.timeout, plan.fetch_until
        return Storage(gpus, plan.snapshot, self._saved.pids, *fetch)

    def _helper(self, job: int | None) -> Driver:
        size = max(self._saved.memory, sum(self._saved.memory_by_gpu))
        return self.enter_context(Driver(self._plan.settings, job, size))


def _full(gpu: Gpu, needed: int, free: float) -> SnapshotError:
    detail = (
        f"the snapshot needs {format_size(needed)} on {gpu.uuid}, and {format_size(free)} is free"
    )
    return SnapshotError(Reason.GPU_FULL, detail)
