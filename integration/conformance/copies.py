"""copies.py LIBCUDA UUID MEBIBYTES: save and load GPU memory as custom storage does, and time it.

The memory is this process's own, so any driver can run it.
"""

import hashlib
import json
import os
import sys
import tempfile
import time
from ctypes import byref, c_size_t, c_uint64, c_void_p

from warmpod.gpu import custom_storage
from warmpod.gpu.device_memory import DeviceMapping, Gpus
from warmpod.snapshot.gpu_map import BLOCK
from warmpod.snapshot.ondisk import Layout


def main(library, uuid, mebibytes):
    gpus, size = Gpus(library, [uuid]), (int(mebibytes) << 20) + 12345
    gpus.use(0)
    gpus.call("cuMemAlloc_v2", byref(pointer := c_uint64()), c_size_t(size))
    gpus.call("cuStreamCreate", byref(stream := c_void_p()), 0)
    mapping = DeviceMapping(0, pointer.value, size, stream.value)
    blocks = [(at, min(BLOCK, size - at)) for at in range(0, size, BLOCK)]
    with gpus.pinned(BLOCK) as buffer, tempfile.TemporaryDirectory() as folder:

        def fill(has_zeros):
            noise = os.urandom(BLOCK)
            for number, (at, length) in enumerate(blocks):
                buffer[:] = bytes(BLOCK) if has_zeros and number % 8 == 3 else noise
                buffer[1:2] = bytes([buffer[0] * number % 256])
                gpus.write(mapping, at, buffer[:length])

        def digest():
            found = hashlib.sha256()
            for at, length in blocks:
                gpus.read(mapping, at, buffer[:length])
                found.update(buffer[:length])
            return found.digest()

        def rate(move):
            started = time.monotonic()
            move(gpus, Layout(folder), [(1, mapping)])
            return round(size / 1e9 / (time.monotonic() - started), 2)

        fill(has_zeros=True)
        before, saving = digest(), rate(custom_storage.save)
        fill(has_zeros=False)
        loading = rate(custom_storage.load)
        rates = {"save_gb_per_s": saving, "load_gb_per_s": loading}
        print(json.dumps({"is_same": digest() == before, **rates}))


if __name__ == "__main__":
    main(*sys.argv[1:])
