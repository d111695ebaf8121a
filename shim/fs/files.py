"""Save a frozen container's files, and record the ones that it depends on."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from msgspec.structs import replace

from warmpod.api.errors import SnapshotError, quoted
from warmpod.api.events import Reason
from warmpod.lifecycle.plan import CapturePlan
from warmpod.linux import processes
from warmpod.linux.syscalls import closing
from warmpod.shim.fs import changes, dependencies, own_files, submounts, usage
from warmpod.shim.fs.changes import Writer
from warmpod.shim.fs.folders import Folders
from warmpod.shim.fs.overlay import Overlay
from warmpod.shim.fs.scratch import Scratch
from warmpod.shim.fs.usage import FileUse
from warmpod.shim.fs.watcher import Watcher
from warmpod.shim.workload import control
from warmpod.snapshot import hazards, inputs, origins, supplied
from warmpod.snapshot.inputs import Folder, Input, Inputs, Use, VolumeInputs
from warmpod.snapshot.manifest import Finding
from warmpod.snapshot.ondisk import Layout
from warmpod.snapshot.volumes import Volume, VolumeKind, mounts_below
from warmpod.store.checksum_cache import ChecksumCache

_UNOPENED = "unopened-files"


def save_writable_layer(overlay: Overlay, writer: Writer) -> None:
    for path, replaces in overlay.changes():
        (writer.add_tree if replaces else writer.add)(path)


def _sought(known: VolumeInputs, used: FileUse) -> bytes:
    """A miss can also be that of a link's target, which the program never named."""
    names = set(used.misses or ())
    with inputs.opened(used.volume) as root:
        for link in (item for item in known.inputs if item.use is Use.LINK):
            with suppress(OSError):
                names.update(os.fsdecode(os.readlink(link.path, dir_fd=root)).split("/"))
    return os.fsencode("/".join(names))


class Files:
    """`settle` and `save` need the container frozen.

    Made before it starts, unless `earlier` is given: what is known of the files it has read.
    """

    def __init__(
        self, plan: CapturePlan, init: int, rootfs: str, earlier: Inputs | None = None
    ) -> None:
        self._earlier = earlier or {}
        self._plan, self._init = plan, init
        self._began = time.time_ns() if earlier is None else 0
        self._overlay = Overlay.at(rootfs)
        volumes = plan.container.volumes
        self._scratch = [
            Scratch(volume, is_fresh=earlier is None)
            for volume in volumes
            if volume.is_scratch and os.path.isdir(volume.source)
        ]
        places = submounts.places(init, [volume.destination for volume in volumes])
        self._places = {volume: places[volume.destination] for volume in volumes}
        self._on_node = mounts_below(volumes)
        self._mounts = [mount for mount in submounts.survey(init, volumes) if mount.is_present]
        self._supplied = {key: self._checksum(*key) for key in self._supplied_files()}
        self.watcher = Watcher(init, [*places.values(), *(mount.path for mount in self._mounts)])
        self._checks_names = earlier is None and _UNOPENED not in plan.accept
        kinds = (VolumeKind.PERSISTENT, VolumeKind.EMPTY_DIR)
        others = [v for v in volumes if v.kind in kinds and not (v.is_scratch or origins.digest(v))]
        self._folders = {volume: Folders(volume) for volume in others if earlier is None}
        self._open: list[processes.OpenFile] = []
        self._inputs: Inputs = {}
        self.usages: list[FileUse] = []
        # The names that the container has looked for in vain, if they are known.
        self.misses: frozenset[str] | None = None
        self.findings: tuple[Finding, ...] = ()
        if _UNOPENED in plan.accept:
            what = "Only the files that the container opened are checked at a restore."
            self.findings = (hazards.finding(_UNOPENED, what),)

    def __enter__(self) -> "Files":
        return self

    def __exit__(self, *_: object) -> None:
        self.watcher.cancel()
        for folders in self._folders.values():
            folders.cancel()

    @property
    def scratch(self) -> tuple[str, ...]:
        return tuple(item.volume.destination for item in self._scratch)

    def settle(self) -> None:
        """Before the dump, whose own reads would be taken for the container's."""
        self.watcher.stop()
        self._open = list(processes.open_files(processes.tree(self._init)))
        ignored = self._plan.ignore_paths
        if folder := self._plan.container.control_dir:
            ignored += (f"{folder}/{control.READY}", f"{folder}/{control.COMPLETE}")
        self.usages = usage.of(self._places, ignored, self.watcher, self._open)
        for used in self.usages:
            used.misses = self.misses
        for destination, now in mounts_below(self._plan.container.volumes).items():
            for path, _ in now.items() ^ self._on_node[destination].items():
                shown = quoted(os.path.join(destination, path))
                raise SnapshotError(Reason.INTERRUPTED, f"the mount at {shown} changed on the node")

    def save(self, staged: Layout, second_names: dict[str, str], has_fetched: bool = False) -> None:
        floor = self._plan.settings.store.min_free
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
                self._inputs[name] = item.save(
                    root, writers[name], usages[name], self._on_node[name]
                )
            for name, original in second_names.items():
                found = usage.locate(self.usages, name)
                writer = writers.get(found[0].volume.destination) if found else layer
                self._add_second_name(writer, found[1] if found else name.lstrip("/"), original)
        for used in self.usages:
            name = used.volume.destination
            known = self._inputs.get(name) or self._dependencies(used)
            mounts = {
                os.fsencode(mount.relative): self._on_node[name][mount.relative]
                for mount in self._mounts
                if mount.volume == used.volume
            }
            misses = None if self.misses is None or not known.folders else _sought(known, used)
            folders = known.folders if self._checks_names else ()
            self._inputs[name] = replace(known, mounts=mounts, folders=folders, misses=misses)
        self.findings += tuple(self._own_files(has_fetched))

    @property
    def _shared(self) -> list[FileUse]:
        return [used for used in self.usages if used.volume.kind is VolumeKind.PERSISTENT]

    @property
    def holds_shared_file(self) -> bool:
        return any(used.held_for_writing for used in self._shared)

    def _own_files(self, has_fetched: bool) -> Iterator[Finding]:
        container = self._plan.container
        names = tuple(filter(None, (container.pod.name, container.pod.uid)))
        held = own_files.held_directories(processes.tree(self._init))
        start = own_files.StartUpWrites(self._began, names, has_fetched, held)
        for used in (used for used in self._shared if not used.volume.read_only):
            folders = self._folders.get(used.volume)
            with inputs.opened(used.volume) as root:
                yield from own_files.findings(root, used, folders.new if folders else {}, start)

    def _add_second_name(self, writer: Writer | None, name: str, original: str) -> None:
        """CRIU reopens a file whose name is gone through a hard link, which must be there."""
        held = [file for file in self._open if file.path == original + processes.DELETED]
        target = writer.by_inode.get(held[0].status.st_ino) if writer and held else None
        if not writer or not target:
            detail = f"{quoted(original)} was deleted while open, and has another name elsewhere"
            raise SnapshotError(Reason.FILES_NOT_SAVED, detail)
        writer.link(name, target)

    def _dependencies(self, used: FileUse) -> VolumeInputs:
        if used.volume.is_kubelets:
            return VolumeInputs(supplied=dict(self._supplied_inputs(used)))
        if digest := origins.digest(used.volume):
            return VolumeInputs(digest=digest)
        with inputs.opened(used.volume) as root:
            files = dependencies.of_files(root, used)
            known = VolumeInputs((*files, *dependencies.of_listings(root, used, used.listed)))
        if not (folders := self._folders.get(used.volume)):
            return known
        with closing(processes.root(self._init)) as container:
            found = list(folders.inputs(used, container, self._checks_names))
        items = (item for item in found if isinstance(item, Input))
        listed = tuple(item for item in found if isinstance(item, Folder))
        return VolumeInputs((*known.inputs, *items), folders=listed)

    def _supplied_files(self) -> Iterator[tuple[Volume, str]]:
        """Those that the fingerprint leaves out, other than tokens and the pod's own name."""
        capture = self._plan.capture
        for volume in self._places:
            if volume.kind is VolumeKind.CONFIG:
                for path in set(capture.per_pod_files) - set(capture.tokens):
                    relative = os.path.relpath(path, volume.destination)
                    source = os.path.normpath(f"{volume.source}/{relative}")
                    if not relative.startswith("..") and os.path.isfile(source):
                        yield volume, relative
            elif volume.kind is VolumeKind.PER_POD and volume.destination != "/etc/hostname":
                yield from [(volume, ".")] if os.path.isfile(volume.source) else []

    def _checksum(self, volume: Volume, path: str) -> str:
        return supplied.checksum(volume, path, self._plan.container.addresses)

    def _supplied_inputs(self, used: FileUse) -> Iterator[tuple[bytes, str]]:
        # The kubelet's files are links into a dated folder.
        opened = {p.partition("/")[2] if p.startswith("..") else p for p in used.touched}
        for (volume, path), checksum in self._supplied.items():
            if volume == used.volume and path in opened and not used.ignores(path):
                if self._checksum(volume, path) != checksum:
                    raise dependencies.changed(volume, path)
                yield os.fsencode(path), checksum

    def unlisted_config(self) -> tuple[str, ...]:
        """The ConfigMap and Secret volumes in which a new key would have gone unnoticed."""
        return tuple(
            os.path.normpath(used.volume.destination)
            for used in (self.usages if self.misses is not None else ())
            if used.volume.kind is VolumeKind.CONFIG
            and not any(touch.is_folder for touch in used.touched.values())
        )

    def may_differ(self, path: str) -> bool:
        """Whether a restored pod may find an open file at another size than the source pod did."""
        if not (found := usage.locate(self.usages, path)):
            return False
        used, relative = found
        return (
            used.volume.is_kubelets
            or (used.volume.kind is VolumeKind.PERSISTENT and used.is_output(relative))
            or relative in used.appended
            or used.ignores(relative)
        )

    def write_inputs(self, staged: Layout) -> None:
        """The slow part, for when the container runs again."""
        done, cache = {}, ChecksumCache(self._plan.settings.checksums_dir)
        for volume in self._places:
            known = self._inputs[volume.destination]
            reader = (
                inputs.InputsReader() if volume.is_scratch else inputs.InputsReader(cache.of_file)
            )
            with inputs.opened(volume) as root:
                items = [
                    dependencies.with_checksum(root, volume, item, reader) for item in known.inputs
                ]
            is_lasting = volume.kind is VolumeKind.PERSISTENT or volume.is_kubelets
            if is_lasting and (earlier := self._earlier.get(volume.destination)):
                items = list({item.path: item for item in (*earlier.inputs, *items)}.values())
                known = replace(earlier, mounts=known.mounts)
            done[volume.destination] = replace(known, inputs=tuple(items))
        inputs.save(staged.inputs, done)
        cache.prune()
