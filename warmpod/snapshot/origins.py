"""Whether a file's inode number and times can stand for its content.

They can where the kernel sets the change time at each write. In a filesystem that was built as an
image, they are whatever the builder wrote, and two images with other content can have the same.
"""

import os
import re
from contextlib import suppress

from warmpod.linux import atomicfile, syscalls
from warmpod.snapshot.volumes import Volume

# containerd mounts an image volume at a path that ends in the sandbox's id and the image's digest.
_IMAGE_VOLUME = re.compile(r"/image-volumes/[0-9a-f]{64}/([0-9a-f]{64}(/.*)?)$")
# The magic numbers of EROFS, SquashFS, ISO 9660, UDF, cramfs and romfs.
_BUILT = (0xE0F5E1E2, 0x73717368, 0x9660, 0x15013346, 0x28CD3D45, 0x7275)
_OVERLAY = 0x794C7630
_SECOND = 10**9


def digest(volume: Volume) -> str:
    """That of an image volume, with any path within it. Empty for any other volume."""
    found = _IMAGE_VOLUME.search(volume.source)
    return found[1] if found else ""


def is_built(fd: int) -> bool:
    """Whether the file is on such an image. The layers of a read-only overlay may be."""
    kind = syscalls.filesystem_type(syscalls.through(fd))
    return kind in _BUILT or (kind == _OVERLAY and bool(os.fstatvfs(fd).f_flag & os.ST_RDONLY))


def has_fixed_time(status: os.stat_result) -> bool:
    """Builders of other disk images write whole seconds. A network filesystem has no disk."""
    return not status.st_ctime_ns % _SECOND and os.major(status.st_dev) != 0


def medium(status: os.stat_result) -> str | None:
    """Names the disk that holds a file, until it is detached. None if the kernel cannot."""
    device = f"/sys/dev/block/{os.major(status.st_dev)}:{os.minor(status.st_dev)}"
    # A partition has that of its disk.
    for path in (f"{device}/diskseq", f"{device}/../diskseq"):
        with suppress(FileNotFoundError):
            number = atomicfile.read_text(path).strip()
            return f"{atomicfile.read_text('/proc/sys/kernel/random/boot_id').strip()}-{number}"
    return None
