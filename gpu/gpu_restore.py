"""Put a restored container's GPU state onto its own GPUs."""

from collections.abc import Iterable
from contextlib import ExitStack

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.api.units import format_size
from warmpod.gpu import device_files, devices, job_file, passes
from warmpod.gpu.client import Driver
from warmpod.gpu.messages import DriverCall, DriverRequest
from warmpod.lifecycle import steps
from warmpod.lifecycle.plan import Plan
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
        self._driver.ask(DriverRequest(DriverCall.INIT, is_deferred=True))

    def join_job(self, init: int) -> None:
        """CRIU has brought the job file back. The driver reads its name once, in a new helper."""
        if not self._saved.gpus:
            return
        if (job := self.enter_context(job_file.opened(self._plan.container, init))) is not None:
            self._driver = self._helper(job)
            self._driver.ask(DriverRequest(DriverCall.INIT, is_deferred=True))

    def finish(self, files: device_files.Change, cuda: Iterable[int]) -> None:
        pairs = devices.remap(self._saved.gpus, self._plan.container.gpus)
        with files.made():
            steps.begin(Step.RESTORE_GPU)
            passes.resume(self._driver, cuda, pairs)

    def _helper(self, job: int | None) -> Driver:
        size = max(self._saved.memory, sum(self._saved.memory_by_gpu))
        return self.enter_context(Driver(self._plan.settings, job, size))
