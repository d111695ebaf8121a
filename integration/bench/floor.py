"""floor.py FOLDER: seconds to read its files into fresh huge pages. Runs inside the node."""

import os
import sys
import time
from pathlib import Path

from warmpod.linux import page_cache, parallel

FILES, SLOT = list(Path(sys.argv[1]).iterdir()), 32 << 20


def read(index):
    with FILES[index].open("rb", buffering=0) as file:
        count = file.readinto(memory[index * SLOT : (index + 1) * SLOT])
        assert count == os.fstat(file.fileno()).st_size


memory = page_cache.aligned_buffer(len(FILES) * SLOT)
started = time.perf_counter()
parallel.each(read, range(len(FILES)), parallel.cores())
print(time.perf_counter() - started)
