"""Save a frozen container's files, and record the ones that it depends on."""

import os
import time
from contextlib import ExitStack

import msgspec

from warmpod.api.errors import SnapshotError, quoted
from warmpod.api.events import Reason
from warmpod.lifecycle.plan import Plan
from warmpod.linux import processes
from warmpod.linux.syscalls import closing
from warmpod.shim.fs import changes, dependencies, usage
from warmpod.shim.fs.changes import Writer
from warmpod.shim.fs.overlay import Overlay
from warmpod.shim.fs.scratch import Scratch
from warmpod.shim.fs.usage import Usage
from warmpod.shim.fs.watcher import Watcher
from warmpod.snapshot import inputs
from warmpod.snapshot.inputs import Inputs, VolumeInputs
from warmpod.snapshot.ondisk import Layout
from warmpod.snapshot.volumes import VolumeKind, is_ignored


def save_writable_layer(overlay: Overlay, writer: Writer) -> None:
    for path, replaces in overlay.changes():
        (writer.add_tree if replaces else writer.add)(path)


class Files:
    """`settle` and `save` need the container frozen.

    Made before it starts, unless `earlier` is given: what is known of the files it has read.
    """

    def __init__(self, plan: Plan, init: int, rootfs: str, earlier: Inputs | None = None) -> None:
        self._earlier = earlier or {}
        self._plan, self._init, self._started = plan, init, time.time_ns()
        self._overlay = Overlay.at(rootfs)
        volumes = plan.container.volumes
        self._scratch = [
            Scratch(volume, is_fresh=earlier is None)
            for volume in volumes
            if volume.is_scratch and os.path.isdir(volume.source)
        ]
        self.watcher = Watcher(init, volumes)
        self._open: list[processes.OpenFile] = []
        self._inputs: Inputs = {}
        self.usages: list[Usage] = []

    @property
    def scratch(self) -> tuple[str, ...]:
        return tuple(item.volume.destination for item in self._scratch)

    def settle(self) -> None:
        """Before the dump, whose own reads would be taken for the container's."""
        self.watcher.stop()
        self._open = list(processes.open_files(processes.tree(self._init)))
        self.usages = usage.of(self._plan.container.volumes, self.watcher, self._open)

    def save(self, staged: Layout, second_names: dict[str, str]) -> None:
        floor, ignored = self._plan.settings.store.min_free, self._plan.ignore_paths
        usages = {item.volume.destination: item for item in self.usages}
        with ExitStack() as stack:
            root = stack.enter_context(closing(os.open(self._overlay.rootfs, os.O_PATH)))
            layer = stack.enter_context(changes.writing(staged.rootfs_changes, root, "/", floor))
            save_writable_layer(self._overlay, layer)
            writers = {}
            for index, item in enumerate(self._scratch):
                name, archive = item.volume.destination, staged.volume_changes(index)
                root = stack.enter_context(inputs.opened(item.volume))
                writers[name] = stack.enter_context(changes.writing(archive, root, name, floor))
                self._inputs[name] = item.save(root, writers[name], usages[name], ignored)
            for name, original in second_names.items():
                found = usage.locate(self.usages, name)
                writer = writers.get(found[0].volume.destination) if found else layer
                self._add_second_name(writer, found[1] if found else name.lstrip("/"), original)
        for used in self.usages:
            is_kubelets = used.volume.kind in (VolumeKind.CONFIG, VolumeKind.PER_POD)
            if not is_kubelets and used.volume.destination not in self._inputs:
                self._inputs[used.volume.destination] = self._dependencies(used)

    def _add_second_name(self, writer: Writer | None, name: str, original: str) -> None:
        """CRIU reopens a file whose name is gone through a hard link, which must be there."""
        held = [file for file in self._open if file.path == original + processes.DELETED]
        target = writer.by_inode.get(held[0].status.st_ino) if writer and held else None
        if not writer or not target:
            detail = f"{quoted(original)} was deleted while open, and has another name elsewhere"
            raise SnapshotError(Reason.FILES_NOT_SAVED, detail)
        writer.link(name, target)

    def _dependencies(self, used: Usage) -> VolumeInputs:
        ignored = self._plan.ignore_paths
        with inputs.opened(used.volume) as root:
            files = dependencies.of_files(root, used, ignored, skip=())
            return VolumeInputs((*files, *dependencies.of_listings(root, used, ignored)))

    def may_differ(self, path: str) -> bool:
        """Whether a restored pod may find an open file at another size than the source pod did."""
        if not (found := usage.locate(self.usages, path)):
            return False
        used, relative = found
        return (
            used.volume.kind in (VolumeKind.PER_POD, VolumeKind.CONFIG)
            or (used.volume.kind is VolumeKind.PERSISTENT and used.is_output(relative))
            or relative in used.appended
            or is_ignored(used.volume.inside(relative), self._plan.ignore_paths)
        )

    def write_inputs(self, staged: Layout) -> None:
        """The slow part, for when the container runs again."""
        done = {}
        with closing(processes.root(self._init)) as container:
            for used in self.usages:
                if found := self._inputs.get(used.volume.destination):
                    done[used.volume.destination] = self._completed(used, found, container)
        for volume in self._plan.container.volumes:
            if volume.kind is VolumeKind.PERSISTENT and volume.destination in self._earlier:
                both = (self._earlier, done)
                items = (i for known in both for i in known[volume.destination].inputs)
                done[volume.destination] = VolumeInputs(tuple({i.path: i for i in items}.values()))
        inputs.save(staged.inputs, done)

    def _completed(self, used: Usage, found: VolumeInputs, container: int) -> VolumeInputs:
        volume = used.volume
        with inputs.opened(volume) as root:
            links = [
                link
                for link in dependencies.of_links(root, container, self.usages, used, self._started)
                if not is_ignored(volume.inside(os.fsdecode(link.path)), self._plan.ignore_paths)
                # One that the source pod made is in the snapshot.
                if not (volume.is_scratch and link.stamp[3] > self._started)
            ]
            items = [dependencies.with_checksum(root, volume, i) for i in (*found.inputs, *links)]
        return msgspec.structs.replace(found, inputs=tuple(items))
