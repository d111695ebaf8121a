"""The store on the node's own disk: snapshots/NAMESPACE/CONTAINER/KEY-DIGEST/ID."""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from warmpod import records, snapshot
from warmpod.errors import Refusal, WarmpodError, quoted
from warmpod.host import misfits
from warmpod.reasons import Reason
from warmpod.settings import Floor
from warmpod.snapshot import Layout, Manifest, SetAside, Snapshot, State
from warmpod.syscalls import closing
from warmpod.units import format_size

_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,252}")


class Store:
    def __init__(self, root: str) -> None:
        self._root = root
        self._snapshots = os.path.join(root, "snapshots")
        self._staging = os.path.join(root, "staging")

    def workload_folder(self, namespace: str, container: str, workload: str) -> str:
        for name in (namespace, container, workload):
            if not _NAME.fullmatch(name):
                raise Refusal(Reason.UNSUPPORTED, f"{quoted(name)} is not a Kubernetes name")
        return os.path.join(self._snapshots, namespace, container, workload)

    def find(self, namespace: str = "", container: str = "", workload: str = "") -> list[Snapshot]:
        """Newest first. An empty argument matches anything."""
        found = [
            snapshot.load(f"{self._snapshots}/{ns}/{name}/{digest}/{snapshot_id}", ns, name)
            for ns in _folders(self._snapshots, namespace)
            for name in _folders(f"{self._snapshots}/{ns}", container)
            for digest in _folders(f"{self._snapshots}/{ns}/{name}", workload)
            for snapshot_id in _folders(f"{self._snapshots}/{ns}/{name}/{digest}")
        ]
        return sorted(found, key=lambda s: s.manifest.created if s.manifest else 0, reverse=True)

    def get(self, prefix: str) -> Snapshot:
        wanted = prefix.strip().lower()
        found = [s for s in self.find() if wanted and s.id.startswith(wanted)]
        if not found:
            raise WarmpodError(f"There is no snapshot {quoted(prefix)}", "`warmpod ls` lists them.")
        if len(found) > 1:
            ids = ", ".join(s.id for s in found[:5])
            raise WarmpodError(f"{quoted(prefix)} could be any of {ids}", "Give more of the id.")
        return found[0]

    def require_room(self, size: int, floor: Floor) -> None:
        os.makedirs(self._root, mode=0o700, exist_ok=True)
        require_room(self._root, size, floor)

    @contextmanager
    def staging(self) -> Iterator[Layout]:
        """A private folder that is removed afterwards, unless it was published."""
        path = os.path.join(self._staging, os.urandom(6).hex())
        os.makedirs(self._staging, mode=0o700, exist_ok=True)
        with _locked(self._staging, fcntl.LOCK_SH):
            os.mkdir(path, 0o700)
            held = os.open(path, os.O_RDONLY)
            fcntl.flock(held, fcntl.LOCK_SH)
        with closing(held):
            try:
                yield Layout(path)
            finally:
                shutil.rmtree(path, ignore_errors=True)

    def publish(self, staged: Layout, manifest: Manifest, workload: str) -> Snapshot:
        """One rename makes the snapshot visible. Those that it supersedes are then removed."""
        namespace, container = manifest.key["namespace"], manifest.key["container"]
        older = self.find(namespace, container, workload)
        snapshot.seal(staged, manifest)
        folder = self.workload_folder(namespace, container, workload)
        os.makedirs(folder, mode=0o700, exist_ok=True)
        path = os.path.join(folder, os.path.basename(staged.path))
        os.rename(staged.path, path)
        records.sync(folder)
        for old in older:
            fits = old.manifest and not misfits(old.manifest.host, manifest.host)
            if fits or old.state is State.DAMAGED:
                self.remove(old)
        return snapshot.load(path, namespace, container)

    def remove(self, unwanted: Snapshot) -> None:
        """Waits for restores that are reading it. A running container no longer needs it."""
        with (
            suppress(FileNotFoundError),
            _locked(unwanted.layout.path, fcntl.LOCK_EX),
            self.staging() as trash,
        ):
            os.rename(unwanted.layout.path, os.path.join(trash.path, unwanted.id))

    def sweep(self) -> None:
        """Remove the staging folders of processes that died."""
        for name in _folders(self._staging):
            path = os.path.join(self._staging, name)
            with suppress(FileNotFoundError, BlockingIOError):
                # Taking this lock waits out a folder that is made but not yet held.
                with _locked(self._staging, fcntl.LOCK_EX):
                    pass
                with _locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    shutil.rmtree(path, ignore_errors=True)


def set_aside(layout: Layout, why: str) -> bool:
    """False if it already was, or is gone."""
    with suppress(FileNotFoundError), _locked(os.path.dirname(layout.path), fcntl.LOCK_EX):
        if not os.path.exists(layout.set_aside):
            records.write(layout.set_aside, SetAside(why))
            return True
    return False


@contextmanager
def reading(layout: Layout) -> Iterator[None]:
    """Keep a snapshot from being removed."""
    try:
        fd = os.open(layout.path, os.O_RDONLY)
    except FileNotFoundError:
        name = os.path.basename(layout.path)
        raise Refusal(Reason.NO_SNAPSHOT, f"snapshot {name} has just been removed") from None
    with closing(fd):
        fcntl.flock(fd, fcntl.LOCK_SH)
        yield


@contextmanager
def loading(layout: Layout) -> Iterator[None]:
    """Tells whoever is reading the packs ahead that the disk has better to do."""
    with _locked(layout.memory, fcntl.LOCK_SH):
        yield


def is_loading(layout: Layout) -> bool:
    """Two threads that ask at once can see each other, so only one at a time may."""
    with suppress(BlockingIOError), _locked(layout.memory, fcntl.LOCK_EX | fcntl.LOCK_NB):
        return False
    return True


def require_room(path: str, size: int, floor: Floor) -> None:
    disk = os.statvfs(path)
    free, keep = disk.f_bavail * disk.f_frsize, floor.on(disk.f_blocks * disk.f_frsize)
    if free - size < keep:
        needs = f"it needs about {format_size(size)}, " if size else ""
        raise Refusal(
            Reason.DISK_FULL,
            f"{needs}the disk has {format_size(free)} free, and {format_size(keep)} must stay free",
        )


@contextmanager
def _locked(path: str, how: int) -> Iterator[None]:
    with closing(os.open(path, os.O_RDONLY)) as fd:
        fcntl.flock(fd, how)
        yield


def _folders(parent: str, only: str = "") -> list[str]:
    if only:
        return [only] if _NAME.fullmatch(only) else []
    try:
        with os.scandir(parent) as entries:
            return [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
    except (FileNotFoundError, NotADirectoryError):
        return []
