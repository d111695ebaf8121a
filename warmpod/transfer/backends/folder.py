"""A store in a folder that the nodes mount. It takes no lock, and follows no link."""

import io
import os
import stat
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

from warmpod.linux.syscalls import closing, open_beneath, through
from warmpod.transfer.backends import interface
from warmpod.transfer.backends.interface import Blob, Content, Readable, StoreStream, failing_as

_RECORDS, _BLOBS = "records", "blobs"
# A record that is being written. Those that a crash leaves are swept by the time in their name.
DRAFT = "draft-"


class FolderStore:
    def __init__(self, root: str) -> None:
        self._root = root

    def __str__(self) -> str:
        return self._root

    def read(self, name: str) -> bytes | None:
        with self._at(_RECORDS) as folder:
            if (file := self._open(folder, name)) is None:
                return None
            with file:
                return interface.read_record(file, self)

    def write(self, name: str, data: bytes, blobs: Sequence[Blob] = ()) -> None:
        with self._at(_RECORDS) as folder, _temporary_file(folder, io.BytesIO(data)) as draft:
            os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)

    def create(self, name: str, data: bytes) -> bool:
        with self._at(_RECORDS) as folder, _temporary_file(folder, io.BytesIO(data)) as draft:
            with suppress(FileExistsError):
                os.link(draft, name, src_dir_fd=folder, dst_dir_fd=folder, follow_symlinks=False)
                return True
            # NFS reports that error too when it repeats a link whose answer was lost.
            return os.stat(draft, dir_fd=folder).st_nlink == 2

    def names(self, prefix: str) -> list[str]:
        with self._at(_RECORDS) as folder:
            return [name for name in os.listdir(folder) if name.startswith(prefix)]

    def delete(self, name: str) -> None:
        with self._at(_RECORDS) as folder, suppress(FileNotFoundError):
            os.unlink(name, dir_fd=folder)

    def put_blob(self, blob: Blob, content: Content) -> None:
        with self._at(_BLOBS, blob.upload) as folder, _temporary_file(folder, content) as draft:
            os.replace(draft, str(blob.index), src_dir_fd=folder, dst_dir_fd=folder)

    def has_blob(self, blob: Blob) -> bool:
        with self._at(_BLOBS) as folder:
            if (file := self._open(folder, f"{blob.upload}/{blob.index}")) is None:
                return False
            with file:
                return os.fstat(file.fileno()).st_size == blob.size

    def open_blob(self, blob: Blob) -> AbstractContextManager[Readable]:
        return self.open_range(blob, 0, blob.size)

    @contextmanager
    def open_range(self, blob: Blob, offset: int, size: int) -> Iterator[Readable]:
        with self._at(_BLOBS) as folder:
            file = self._open(folder, f"{blob.upload}/{blob.index}")
        # The last range is open, so that a blob which is too long is noticed.
        size += offset + size == blob.size
        with file or io.BytesIO():
            part = interface.FileRange(file.fileno(), offset, size) if file else io.BytesIO()
            yield StoreStream(part, self, OSError)

    def drop_blobs(self, upload: str, only: Collection[int] | None = None) -> None:
        with self._at(_BLOBS) as parent, self._at(_BLOBS, upload) as folder:
            for name in os.listdir(folder) if only is None else map(str, only):
                with suppress(FileNotFoundError):
                    os.unlink(name, dir_fd=folder)
            # NFS keeps a file that another node has open under a hidden name.
            with suppress(OSError):
                os.rmdir(upload, dir_fd=parent)

    @contextmanager
    def _at(self, *path: str) -> Iterator[int]:
        """Open a subfolder. A missing root is not created: the share is not mounted."""
        flags = os.O_RDONLY | os.O_DIRECTORY
        with failing_as(self, OSError), ExitStack() as stack:
            folder = stack.enter_context(closing(os.open(self._root, flags)))
            for name in path:
                with suppress(FileExistsError):
                    os.mkdir(name, 0o700, dir_fd=folder)
                folder = stack.enter_context(closing(open_beneath(folder, name, flags)))
            yield folder

    def _open(self, folder: int, path: str) -> io.FileIO | None:
        with suppress(FileNotFoundError), closing(open_beneath(folder, path, os.O_PATH)) as place:
            # Opening a device or a pipe may act, or never return.
            if not stat.S_ISREG(os.fstat(place).st_mode):
                raise interface.unavailable(self, f"{path} is not a plain file")
            return io.FileIO(through(place))
        return None


@contextmanager
def _temporary_file(folder: int, content: Readable) -> Iterator[str]:
    draft = f"{DRAFT}{time.time():.0f}-{os.urandom(8).hex()}"
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        with open(open_beneath(folder, draft, flags, 0o600), "wb") as file:
            while data := content.read(2 << 20):
                file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield draft
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=folder)
