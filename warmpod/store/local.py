"""The store on the node's own disk: snapshots/NAMESPACE/CONTAINER/KEY-DIGEST/ID."""

import fcntl
import glob
import itertools
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from warmpod.api.errors import SnapshotError, WarmpodError, quoted
from warmpod.api.events import Reason
from warmpod.api.settings import Floor
from warmpod.api.units import format_size
from warmpod.linux import atomicfile, locks
from warmpod.linux.syscalls import closing
from warmpod.snapshot import ondisk
from warmpod.snapshot.host import misfits
from warmpod.snapshot.manifest import Manifest
from warmpod.snapshot.ondisk import Layout, SetAside, Snapshot, SnapshotState

NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,252}")
# In place of a key's digest: the folder of those that were captured on demand.
ON_DEMAND = "on-demand"
_RECENT = "recent.json"
_MAX_RECENT = 12


class Store:
    def __init__(self, root: str) -> None:
        self._root = root
        self._snapshots = os.path.join(root, "snapshots")
        self._staging = os.path.join(root, "staging")

    def workload_folder(self, namespace: str, container: str, workload: str) -> str:
        for name in (namespace, container, workload):
            if not NAME.fullmatch(name):
                raise SnapshotError(Reason.UNSUPPORTED, f"{quoted(name)} is not a Kubernetes name")
        return os.path.join(self._snapshots, namespace, container, workload)

    def find(self, namespace: str = "", container: str = "", workload: str = "") -> list[Snapshot]:
        """Newest first. An empty argument matches anything."""
        return newest_first(self.each(namespace, container, workload))

    def each(
        self, namespace: str = "", container: str = "", workload: str = ""
    ) -> Iterator[Snapshot]:
        """One at a time, in no order."""
        return (ondisk.load(*place) for place in self.places(namespace, container, workload))

    def recent(self, namespace: str, container: str) -> list[Snapshot]:
        """Some of a container's, in a time that does not grow with their number."""
        parent = os.path.dirname(self.workload_folder(namespace, container, ON_DEMAND))
        workloads = _folders(parent, limit=_MAX_RECENT + 1)
        if len(workloads) > _MAX_RECENT:
            workloads = atomicfile.read_if_sound(f"{parent}/{_RECENT}", list[str]) or workloads
        return newest_first(s for name in workloads for s in self.find(namespace, container, name))

    def get(self, word: str, namespace: str = "") -> Snapshot:
        """By its id, the start of that, or its name."""
        prefix = word.strip().lower()
        found = [
            loaded
            for place in self.places(namespace)
            if os.path.basename(place[0]).startswith(prefix) or f"/{ON_DEMAND}/" in place[0]
            if (loaded := ondisk.load(*place)).is_called(word)
        ]
        if not found:
            detail = f"There is no snapshot {quoted(word)}"
            where = f" in namespace {quoted(namespace)}" * bool(namespace)
            raise WarmpodError(detail + where, "`warmpod ls` lists them.")
        if len(found) > 1:
            ids = ", ".join(s.id for s in found[:5])
            raise WarmpodError(f"{quoted(word)} could be any of {ids}", "Give more of the id.")
        return found[0]

    def with_id(self, namespace: str, container: str, snapshot_id: str) -> Snapshot | None:
        places = self.places(namespace, container)
        return next((ondisk.load(*p) for p in places if p[0].endswith(f"/{snapshot_id}")), None)

    def places(
        self, namespace: str = "", container: str = "", workload: str = ""
    ) -> Iterator[tuple[str, str, str]]:
        """The path, namespace and container of each snapshot."""
        return (
            (f"{self._snapshots}/{ns}/{name}/{digest}/{snapshot_id}", ns, name)
            for ns in _folders(self._snapshots, namespace)
            for name in _folders(f"{self._snapshots}/{ns}", container)
            for digest in _folders(f"{self._snapshots}/{ns}/{name}", workload)
            for snapshot_id in _folders(f"{self._snapshots}/{ns}/{name}/{digest}")
        )

    def require_room(self, size: int, floor: Floor) -> None:
        os.makedirs(self._root, mode=0o700, exist_ok=True)
        require_room(self._root, size, floor)

    def own_folder(self, name: str) -> str:
        path = os.path.join(self._root, name)
        for folder in (self._root, path):
            os.makedirs(folder, mode=0o700, exist_ok=True)
        return path

    @contextmanager
    def staging(self) -> Iterator[Layout]:
        """A private folder that is removed afterwards, unless it was published."""
        path = os.path.join(self._staging, os.urandom(6).hex())
        os.makedirs(self._staging, mode=0o700, exist_ok=True)
        with locks.held(self._staging, shared=True):
            os.mkdir(path, 0o700)
            held = os.open(path, os.O_RDONLY)
            fcntl.flock(held, fcntl.LOCK_SH)
        with closing(held):
            try:
                yield Layout(path)
            finally:
                shutil.rmtree(path, ignore_errors=True)

    def publish(self, staged: Layout, manifest: Manifest, workload: str) -> Snapshot:
        ondisk.seal(staged, manifest)
        return self.admit(staged, manifest, workload, is_fresh=True)

    def place_for(self, staged: Layout, manifest: Manifest, workload: str) -> str:
        workload = ON_DEMAND if manifest.is_on_demand else workload
        folder = self.workload_folder(manifest.namespace, manifest.container, workload)
        return os.path.join(folder, os.path.basename(staged.path))

    def admit(self, staged: Layout, manifest: Manifest, workload: str, is_fresh: bool) -> Snapshot:
        """One rename makes the snapshot visible. Those that it supersedes are then removed."""
        names = manifest.namespace, manifest.container
        folder = os.path.dirname(path := self.place_for(staged, manifest, workload))
        older = self.find(*names, workload := os.path.basename(folder))
        os.makedirs(self._snapshots, mode=0o700, exist_ok=True)
        with locks.held(self._snapshots, shared=True):
            os.makedirs(folder, mode=0o700, exist_ok=True)
            os.rename(staged.path, path)
        atomicfile.sync(folder)
        with suppress(OSError):
            listing = os.path.join(os.path.dirname(folder), _RECENT)
            known = dict.fromkeys([workload, *(atomicfile.read_if_sound(listing, list[str]) or [])])
            atomicfile.write(listing, list(known)[:_MAX_RECENT])
        for old in older:
            # One that is being restored or sent is left to expire.
            if _supersedes(manifest, old, is_fresh):
                self.remove(old, wait=False)
        return ondisk.load(path, *names)

    def remove(self, unwanted: Snapshot, wait: bool = True) -> bool:
        return self.discard(unwanted.layout, wait)

    def discard(self, layout: Layout, wait: bool = True) -> bool:
        """Never under a restore that is reading it: CRIU takes a missing image for an empty one.

        A running container no longer needs it.
        """
        # A rename and no new folder, because the disk may be full.
        trash = os.path.join(self._staging, os.urandom(6).hex())
        try:
            with locks.held(layout.path, patience=None if wait else 0):
                os.makedirs(self._staging, mode=0o700, exist_ok=True)
                os.rename(layout.path, trash)
                shutil.rmtree(trash, ignore_errors=True)
        except BlockingIOError:
            return False
        except FileNotFoundError:
            pass
        return True

    def prune(self, before: float) -> None:
        """Remove the folders of workloads that have had no snapshot and no failure since then."""
        with suppress(FileNotFoundError), locks.held(self._snapshots):
            for folder in glob.glob(f"{glob.escape(self._snapshots)}/*/*/*/"):
                if not _folders(folder) and os.stat(folder).st_mtime < before:
                    shutil.rmtree(folder, ignore_errors=True)
                    container = os.path.dirname(os.path.normpath(folder))
                    if not _folders(container):
                        shutil.rmtree(container, ignore_errors=True)
                        with suppress(OSError):
                            os.rmdir(os.path.dirname(container))

    def namespaces(self) -> list[str]:
        return list(_folders(self._snapshots))

    def forget_namespace(self, name: str) -> None:
        """Remove the notes on its workloads, unless it still has a snapshot."""
        top = os.path.join(self._snapshots, name)
        with locks.held(self._snapshots):
            if not glob.glob(f"{glob.escape(top)}/*/*/*/"):
                shutil.rmtree(top, ignore_errors=True)

    def sweep(self) -> None:
        """Remove the staging folders of processes that died."""
        for name in _folders(self._staging):
            path = os.path.join(self._staging, name)
            with suppress(FileNotFoundError, BlockingIOError):
                # Taking this lock waits out a folder that is made but not yet held.
                with locks.held(self._staging):
                    pass
                with locks.held(path, patience=0):
                    shutil.rmtree(path, ignore_errors=True)


def newest_first(snapshots: Iterable[Snapshot]) -> list[Snapshot]:
    return sorted(snapshots, key=lambda s: s.manifest.created if s.manifest else 0, reverse=True)


def _supersedes(new: Manifest, old: Snapshot, is_fresh: bool) -> bool:
    if old.is_pinned or old.manifest is None:
        return old.state is SnapshotState.DAMAGED and not old.is_pinned
    # One taken on demand cannot be made again, and one from a registry was asked for by name.
    if new.is_on_demand or old.images:
        return False
    # Two workloads can have one fingerprint, and volumes that hold different models.
    if old.manifest.controller and new.controller not in (None, "", old.manifest.controller):
        return False
    is_better = (
        is_fresh or old.state is not SnapshotState.READY or old.manifest.created < new.created
    )
    return is_better and not misfits(old.manifest.host, new.host)


def set_aside(layout: Layout, why: str) -> bool:
    """False if it already was, or is gone."""
    with suppress(FileNotFoundError), locks.held(os.path.dirname(layout.path)):
        if not os.path.exists(layout.set_aside):
            atomicfile.write(layout.set_aside, SetAside(why))
            return True
    return False


def pin(found: Snapshot, is_pinned: bool) -> None:
    if is_pinned:
        atomicfile.write_bytes(found.layout.pinned, b"", durable=True)
    else:
        atomicfile.remove(found.layout.pinned)


def verify(found: Snapshot) -> None:
    """Read all of it. One that is damaged is set aside."""
    assert found.manifest
    try:
        ondisk.verify_whole(found.layout, found.manifest)
    except SnapshotError as failure:
        set_aside(found.layout, failure.detail)
        raise


@contextmanager
def reading(layout: Layout) -> Iterator[None]:
    """Keep a snapshot from being removed."""
    try:
        fd = os.open(layout.path, os.O_RDONLY)
    except FileNotFoundError:
        name = os.path.basename(layout.path)
        raise SnapshotError(Reason.NO_SNAPSHOT, f"snapshot {name} has just been removed") from None
    with closing(fd):
        fcntl.flock(fd, fcntl.LOCK_SH)
        yield


def unread(layout: Layout) -> AbstractContextManager[int]:
    """Wait until no restore reads the snapshot, so that it can be moved."""
    return locks.held(layout.path)


def loading(layout: Layout) -> AbstractContextManager[int]:
    """Tells whoever is reading the packs ahead that the disk has better to do."""
    return locks.held(layout.memory, shared=True)


def is_loading(layout: Layout) -> bool:
    """Two threads that ask at once can see each other, so only one at a time may."""
    with suppress(BlockingIOError), locks.held(layout.memory, patience=0):
        return False
    return True


def require_room(path: str, size: int, floor: Floor) -> None:
    disk = os.statvfs(path)
    free, keep = disk.f_bavail * disk.f_frsize, floor.on(disk.f_blocks * disk.f_frsize)
    if free - size < keep:
        needs = f"it needs about {format_size(size)}, " if size else ""
        raise SnapshotError(
            Reason.DISK_FULL,
            f"{needs}the disk has {format_size(free)} free, and {format_size(keep)} must stay free",
        )


def _folders(parent: str, only: str = "", limit: int | None = None) -> list[str]:
    if only:
        return [only] if NAME.fullmatch(only) else []
    try:
        with os.scandir(parent) as entries:
            names = (entry.name for entry in entries if entry.is_dir(follow_symlinks=False))
            return list(itertools.islice(names, limit))
    except (FileNotFoundError, NotADirectoryError):
        return []
