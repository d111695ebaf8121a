"""Archives of what a container changed in one folder: files, links, deletions and attributes.

They are tar files in the style of an OCI layer. No step follows a link: a folder's own entry comes
before those of its content, and replaces whatever else had its name.
"""

import os
import shutil
import stat
import tarfile
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from tarfile import TarInfo

from warmpod.api.errors import SnapshotError, quoted
from warmpod.api.events import Reason
from warmpod.api.settings import Floor
from warmpod.linux import trees
from warmpod.linux.syscalls import closing, open_beneath, through
from warmpod.store.local import require_room

MAX_ENTRIES = 200_000
# A name that starts with .wh. can be a real file's, so the header decides.
_DELETED = "WARMPOD.deleted"
_XATTR = "SCHILY.xattr."
_MTIME = "WARMPOD.mtime_ns"
_SIZE = "WARMPOD.size"
_OFFSET = "WARMPOD.offset"
_NODE_XATTRS = ("trusted.overlay.", "user.overlay.", "security.selinux")
_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}


class Writer:
    def __init__(self, tar: tarfile.TarFile, root: int, shown_as: str, floor: Floor) -> None:
        self._tar, self._root, self._shown_as, self._floor = tar, root, shown_as, floor
        self._count = 0
        self.by_inode: dict[int, str] = {}

    def delete(self, path: str) -> None:
        folder, name = os.path.split(path)
        entry = TarInfo(os.path.join(folder, f".wh.{name}"))
        entry.pax_headers = {_DELETED: "1"}
        self._tar.addfile(entry)

    def add_tree(self, path: str) -> None:
        """Add the path and all below it, to replace whatever had its name."""
        status = trees.status_of(self._root, path)
        is_folder = status is not None and stat.S_ISDIR(status.st_mode)
        if status is None or is_folder or stat.S_ISSOCK(status.st_mode):
            self.delete(path)
        if status is not None:
            self.add(path)
        if is_folder:
            for inner, _ in trees.walk(self._root, path, MAX_ENTRIES + 1):
                self.add(inner)

    def add(self, path: str) -> None:
        with closing(open_beneath(self._root, path, os.O_PATH | os.O_NOFOLLOW)) as place:
            status = os.fstat(place)
            # CRIU binds a socket's name again itself.
            if stat.S_ISSOCK(status.st_mode):
                return
            entry = self._entry(path, place, status)
            if entry.isreg() and status.st_ino in self.by_inode and status.st_nlink > 1:
                self.link(path, self.by_inode[status.st_ino])
            elif entry.isreg():
                self.by_inode[status.st_ino] = path
                self._add_content(entry, place, status.st_size)
            else:
                self._tar.addfile(entry)

    def link(self, path: str, target: str) -> None:
        entry = TarInfo(path)
        entry.type, entry.linkname = tarfile.LNKTYPE, target
        self._tar.addfile(entry)

    def _add_content(self, entry: TarInfo, place: int, size: int) -> None:
        """Shared memory is often a huge file with little in it. Holes at its ends are left out."""
        with open(through(place), "rb") as file:
            start, end = _data_span(file.fileno(), size)
            entry.size = end - start
            if entry.size != size:
                entry.pax_headers = {**entry.pax_headers, _SIZE: str(size), _OFFSET: str(start)}
            require_room(str(self._tar.name), entry.size, self._floor)
            file.seek(start)
            self._tar.addfile(entry, file)

    def _shown(self, path: str) -> str:
        return quoted(os.path.normpath(os.path.join(self._shown_as, path)))

    def _entry(self, path: str, place: int, status: os.stat_result) -> TarInfo:
        self._count += 1
        if self._count > MAX_ENTRIES:
            detail = f"more than {MAX_ENTRIES} files changed, such as {self._shown(path)}"
            raise SnapshotError(Reason.FILES_NOT_SAVED, detail)
        if stat.S_IFMT(status.st_mode) not in _TYPES:
            raise SnapshotError(Reason.FILES_NOT_SAVED, f"{self._shown(path)} is a device node")
        entry = TarInfo(path)
        entry.type = _TYPES[stat.S_IFMT(status.st_mode)]
        entry.mode = stat.S_IMODE(status.st_mode)
        entry.uid, entry.gid, entry.mtime = status.st_uid, status.st_gid, int(status.st_mtime)
        headers = {_MTIME: str(status.st_mtime_ns)}
        if entry.issym():
            entry.linkname = os.readlink("", dir_fd=place)
        else:
            for name in _own_xattrs(through(place)):
                value = os.getxattr(through(place), name)
                headers[_XATTR + name] = value.decode(errors="surrogateescape")
        entry.pax_headers = headers
        return entry


def _data_span(fd: int, size: int) -> tuple[int, int]:
    start = end = -1
    with suppress(OSError):
        start = os.lseek(fd, 0, os.SEEK_DATA)
        end = os.lseek(fd, start, os.SEEK_HOLE)
        while True:
            end = os.lseek(fd, os.lseek(fd, end, os.SEEK_DATA), os.SEEK_HOLE)
    return (min(start, size), min(end, size)) if end >= 0 else (0, 0)


def _own_xattrs(path: str) -> list[str]:
    return [name for name in os.listxattr(path) if not name.startswith(_NODE_XATTRS)]


@contextmanager
def writing(archive: str, root: int, shown_as: str, floor: Floor) -> Iterator[Writer]:
    with _open(archive, "x") as tar:
        yield Writer(tar, root, shown_as, floor)


def _open(archive: str, mode: str) -> tarfile.TarFile:
    return tarfile.TarFile(
        archive,
        mode,  # type: ignore[arg-type]
        format=tarfile.PAX_FORMAT,
        encoding="utf-8",
        copybufsize=1 << 20,
    )


def listing(archive: str) -> list[TarInfo]:
    with _open(archive, "r") as tar:
        return tar.getmembers()


def is_deletion(entry: TarInfo) -> bool:
    return _DELETED in entry.pax_headers


def path_of(entry: TarInfo) -> str:
    folder, name = os.path.split(entry.name)
    return os.path.join(folder, name.removeprefix(".wh.")) if is_deletion(entry) else entry.name


def apply(archive: str, entries: list[TarInfo], root: int, empty: Container[TarInfo] = ()) -> None:
    """The files in `empty` get their size, and are left for `fill`."""
    with open(archive, "rb") as source:
        for entry in entries:
            with parent_of(root, path_of(entry)) as (parent, name):
                _put(entry, None if entry in empty else source.fileno(), root, parent, name)
    # Last, because making a folder's content changes its time.
    for entry in entries:
        if not is_deletion(entry) and not entry.islnk():
            with closing(open_beneath(root, entry.name, os.O_PATH | os.O_NOFOLLOW)) as place:
                _set_attributes(entry, place)


def is_program(archive: str, entry: TarInfo) -> bool:
    with open(archive, "rb") as source:
        return os.pread(source.fileno(), 4, entry.offset_data) == b"\x7fELF"


def fill(archive: str, entry: TarInfo, root: int) -> None:
    with (
        open(archive, "rb") as source,
        closing(open_beneath(root, entry.name, os.O_PATH | os.O_NOFOLLOW)) as place,
    ):
        # Another container of the pod can reach the volume, and may have put a pipe there.
        if not stat.S_ISREG(os.fstat(place).st_mode):
            raise SnapshotError(Reason.FILES_CHANGED, f"{quoted(entry.name)} was replaced")
        with closing(os.open(through(place), os.O_WRONLY)) as fd:
            _write_content(entry, source.fileno(), fd)
        _set_attributes(entry, place)


@contextmanager
def parent_of(root: int, path: str) -> Iterator[tuple[int, str]]:
    folder, name = os.path.split(path)
    if name in ("", ".", ".."):
        raise ValueError(f"{quoted(path)} names no entry of a folder")
    with closing(open_beneath(root, folder or ".", os.O_PATH | os.O_DIRECTORY)) as parent:
        yield parent, name


def remove(parent: int, name: str) -> None:
    try:
        os.unlink(name, dir_fd=parent)
    except IsADirectoryError:
        shutil.rmtree(f"{through(parent)}/{name}")
    except FileNotFoundError:
        pass


def _put(entry: TarInfo, source: int | None, root: int, parent: int, name: str) -> None:
    existing = trees.status_of(parent, name)
    if entry.isdir() and existing and stat.S_ISDIR(existing.st_mode):
        return
    if existing:
        remove(parent, name)
    if is_deletion(entry):
        return
    if entry.isdir():
        os.mkdir(name, 0o700, dir_fd=parent)
    elif entry.issym():
        os.symlink(entry.linkname, name, dir_fd=parent)
    elif entry.isfifo():
        os.mkfifo(name, 0o600, dir_fd=parent)
    elif entry.islnk():
        with parent_of(root, entry.linkname) as (other, target):
            os.link(target, name, src_dir_fd=other, dst_dir_fd=parent, follow_symlinks=False)
    else:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with closing(open_beneath(parent, name, flags, 0o600)) as fd:
            os.ftruncate(fd, size_of(entry))
            if source is not None:
                _write_content(entry, source, fd)


def _write_content(entry: TarInfo, source: int, fd: int) -> None:
    os.lseek(fd, int(entry.pax_headers.get(_OFFSET, 0)), os.SEEK_SET)
    done = 0
    while done < entry.size:
        if not (count := os.sendfile(fd, source, entry.offset_data + done, entry.size - done)):
            raise EOFError(f"the archive ends inside {quoted(entry.name)}")
        done += count


def size_of(entry: TarInfo) -> int:
    return int(entry.pax_headers.get(_SIZE, entry.size))


def _set_attributes(entry: TarInfo, place: int) -> None:
    path = through(place)
    # In this order: chown clears the set-id bits and file capabilities.
    os.chown(path, entry.uid, entry.gid)
    if not entry.issym():
        os.chmod(path, entry.mode)
        saved = {
            name.removeprefix(_XATTR): value.encode(errors="surrogateescape")
            for name, value in entry.pax_headers.items()
            if name.startswith(_XATTR)
        }
        for name in set(_own_xattrs(path)) - saved.keys():
            os.removexattr(path, name)
        for name, value in saved.items():
            os.setxattr(path, name, value)
    os.utime(path, ns=(int(entry.pax_headers[_MTIME]),) * 2)
