"""Put a restored container's GPU state onto its own GPUs."""

from collections.abc import Iterable
from contextlib import ExitStack

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.api.units import format_size
from warmpod.gpu import device_files, devices, job_file, passes
from warmpod.gpu.client import Driver
from warmpod.gpu.messages import DriverCall, DriverRequest, Storage
from warmpod.lifecycle import steps
from warmpod.lifecycle.plan import Plan, RestorePlan
from warmpod.lifecycle.steps import Step
from warmpod.snapshot.manifest import GpuState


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
        inventory = self._driver.inventory()
        gpus = devices.counterparts(saved.gpus, self._plan.container.gpus)
        even_shares = [saved.memory // len(gpus)] * len(gpus)
        for gpu, needed in zip(gpus, saved.memory_by_gpu or even_shares, strict=True):
            if (free := inventory.device(gpu).free) < needed:
                raise SnapshotError(
                    Reason.GPU_FULL,
                    f"the snapshot needs {format_size(needed)} on {gpu.uuid},"
                    f" and {format_size(free)} is free",
                )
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
