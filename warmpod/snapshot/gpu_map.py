"""Where a snapshot stores GPU memory that never entered its processes."""

import msgspec

from warmpod.linux import atomicfile

# One copy to or from a GPU, and the most blocks in a pack.
BLOCK = 4 << 20
BLOCKS_PER_PACK = 16


class Pack(msgspec.Struct, array_like=True, gc=False):
    number: int
    # The checksum of each block. None for a block of zeros, which the pack leaves out.
    checksums: list[int | None]


class GpuExtent(msgspec.Struct):
    """All of one process's memory on one GPU, as the driver lays it out."""

    # As the container's own PID namespace numbers it.
    pid: int
    # An index into the manifest's GPUs.
    gpu: int
    size: int
    packs: list[Pack] = []


def write(path: str, extents: list[GpuExtent]) -> None:
    atomicfile.write_bytes(path, msgspec.msgpack.encode(extents))


def read(path: str) -> list[GpuExtent]:
    return msgspec.msgpack.decode(atomicfile.read_bytes(path), type=list[GpuExtent])
