"""GPU memory on its way to and from packs, with byte arrays in place of the GPUs."""

import random
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest

from warmpod.api.errors import SnapshotError
from warmpod.gpu import custom_storage
from warmpod.gpu.device_memory import DeviceMapping
from warmpod.linux import page_cache
from warmpod.snapshot import ondisk
from warmpod.snapshot.gpu_map import BLOCK, BLOCKS_PER_PACK
from warmpod.snapshot.ondisk import Layout
from warmpod.store.local import Store

NOISE = random.Random(0).randbytes(BLOCK)
CONTENTS = [NOISE + bytes(BLOCKS_PER_PACK * BLOCK) + NOISE[:100], bytes(BLOCK), NOISE[::-1]]


class Gpus:
    def __init__(self, contents):
        self.memory = [bytearray(content) for content in contents]
        self.mapped = [
            (7, DeviceMapping(gpu, 0, len(some), None)) for gpu, some in enumerate(contents)
        ]

    def pinned(self, size):
        return nullcontext(page_cache.aligned_buffer(size))

    def read(self, mapping, offset, into):
        into[:] = self.memory[mapping.gpu][offset : offset + len(into)]

    def write(self, mapping, offset, data):
        self.memory[mapping.gpu][offset : offset + len(data)] = data

    def clear(self, mapping, offset, size):
        self.write(mapping, offset, bytes(size))


def used(*sizes):
    """The driver does not clear what it maps."""
    return Gpus([b"\xee" * size for size in sizes])


@pytest.fixture
def saved(tmp_path):
    custom_storage.save(gpus := Gpus(CONTENTS), layout := Layout(str(tmp_path)), gpus.mapped)
    return layout


def test_memory_comes_back_and_no_block_of_zeros_is_stored(saved):
    gpus = used(*map(len, CONTENTS))

    custom_storage.load(gpus, saved, gpus.mapped[::-1])

    assert gpus.memory == CONTENTS
    assert sum(file.stat().st_size for file in Path(saved.memory).iterdir()) == 2 * BLOCK + 100


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: b"x" + data[1:]])
def test_damaged_block_is_not_written(saved, damage):
    for file in Path(saved.memory).iterdir():
        file.write_bytes(damage(file.read_bytes()))
    gpus = used(*map(len, CONTENTS))

    with pytest.raises(SnapshotError, match="does not match its checksum"):
        custom_storage.load(gpus, saved, gpus.mapped)

    assert {byte for memory in gpus.memory for byte in set(memory)} <= {0, 0xEE}


def test_other_layout_than_the_snapshots_is_refused(saved):
    gpus = used(len(CONTENTS[0]), BLOCK, 2 * BLOCK)

    with pytest.raises(RuntimeError, match="other GPU memory"):
        custom_storage.load(gpus, saved, gpus.mapped)


def test_format_4_opens_and_loads(tmp_path):
    shutil.copytree(Path(__file__).parent / "samples/store-4", tmp_path / "store")
    (found,), gpus = Store(str(tmp_path / "store")).find(), used(700, BLOCK)
    ondisk.verify_metadata(found.layout, found.manifest)

    custom_storage.load(gpus, found.layout, gpus.mapped)

    assert (found.manifest.gpu.has_map, gpus.memory) == (True, [b"weights" * 100, bytes(BLOCK)])
