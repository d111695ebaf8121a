"""Finds the supervisor of a container, and makes one for each container that starts."""

import gc
import os
import shutil

from warmpod.api.settings import Settings
from warmpod.cri_proxy.forward import failing_open
from warmpod.cri_proxy.planning.create_record import CreateRecord
from warmpod.cri_proxy.supervision.services import Services
from warmpod.cri_proxy.supervision.supervisor import Supervisor
from warmpod.lifecycle.state import Phase
from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux import atomicfile

# A supervisor's parts refer to each other, and live long. Only a full garbage collection frees
# them, and Python starts one so rarely that a thousand may be waiting.
REMOVALS_PER_COLLECTION = 25


class Supervisors:
    def __init__(self, settings: Settings, services: Services) -> None:
        self._settings, self._services = settings, services
        self.by_id: dict[str, Supervisor] = {}
        self._removals = 0

    def adopt_all(self) -> None:
        """Before any call is served, so that a paused container's probes are answered at once."""
        for folder in StateDir.all(self._settings):
            with failing_open("taking over a container"):
                if folder.read_state().phase is not Phase.CREATED:
                    self._add(folder).adopt()

    async def forget_removed(self) -> None:
        """Those that containerd removed while no proxy was running."""
        for folder in StateDir.all(self._settings):
            if not await self._services.containerd.has_container(folder.container_id):
                self.forget(folder.container_id)
        self._services.scores.sweep()

    def note_created(self, container_id: str, record: CreateRecord) -> None:
        folder = StateDir.of(self._settings, container_id)
        os.makedirs(folder.path, mode=0o700)
        atomicfile.write(folder.create_record, record)

    async def for_start(self, container_id: str) -> Supervisor | None:
        """None unless this is the first start of a container in an annotated pod."""
        folder = self._folder(container_id)
        if folder is None or container_id in self.by_id:
            return None
        record = atomicfile.read(folder.create_record, CreateRecord)
        for earlier in self.earlier(record):
            await earlier.restarted()
        return None if container_id in self.by_id else self._add(folder)

    def earlier(self, record: CreateRecord) -> list[Supervisor]:
        """Those of the same container's earlier runs in this pod."""
        same = record.pod.uid, record.name
        every = self.by_id.values() if record.attempt else ()
        return [one for one in every if (one.record.pod.uid, one.record.name) == same]

    def locked_sandboxes(self) -> set[str]:
        """Those whose shim a restore may have locked."""
        return {one.record.pod.sandbox for one in self.by_id.values() if one.may_lock_shim}

    def sleeping_in(self, name: str) -> list[Supervisor]:
        """Those that may sleep, of the container or the sandbox with this id."""
        every = (one for one in self.by_id.values() if one.may_sleep)
        return [one for one in every if name in (one.folder.container_id, one.record.pod.sandbox)]

    def for_exec(self, container_id: str) -> list[Supervisor]:
        """The container's own supervisor, and those of its pod's captures and sleeps."""
        found = [own] if (own := self.by_id.get(container_id)) else []
        capturing = [
            other for other in self.by_id.values() if other.is_capturing or other.may_sleep
        ]
        if capturing and (folder := self._folder(container_id)):
            sandbox = atomicfile.read(folder.create_record, CreateRecord).pod.sandbox
            found += [s for s in capturing if s is not own and s.record.pod.sandbox == sandbox]
        return found

    def forget(self, container_id: str) -> None:
        if supervisor := self.by_id.get(container_id):
            supervisor.remove().add_done_callback(lambda _: self._delete(supervisor.folder))
        elif folder := self._folder(container_id):
            self._delete(folder)

    def forget_sandbox(self, sandbox: str) -> None:
        for folder in StateDir.all(self._settings):
            record = atomicfile.read_if_sound(folder.create_record, CreateRecord)
            if record and record.pod.sandbox == sandbox:
                self.forget(folder.container_id)

    def _delete(self, folder: StateDir) -> None:
        self.by_id.pop(folder.container_id, None)
        shutil.rmtree(folder.path, ignore_errors=True)
        self._removals += 1
        if self._removals % REMOVALS_PER_COLLECTION == 0:
            gc.collect()

    def _add(self, folder: StateDir) -> Supervisor:
        record = atomicfile.read(folder.create_record, CreateRecord)
        supervisor = self.by_id[folder.container_id] = Supervisor(self._services, folder, record)
        return supervisor

    def _folder(self, container_id: str) -> StateDir | None:
        try:
            folder = StateDir.of(self._settings, container_id)
        except ValueError:
            return None
        return folder if os.path.isdir(folder.path) else None
