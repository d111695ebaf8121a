"""plain_read.py FOLDER: seconds for the best parallel read of its files. Runs inside the node."""

import os
import sys
import threading
import time
from pathlib import Path

from warmpod.linux import page_cache, parallel

FILES = [os.open(path, os.O_RDONLY | os.O_DIRECT) for path in Path(sys.argv[1]).iterdir()]


def timed(threads, block):
    own = threading.local()

    def read(job):
        if not hasattr(own, "buffer"):
            own.buffer = page_cache.aligned_buffer(block)
        os.preadv(job[0], [own.buffer], job[1])

    jobs = [(fd, offset) for fd in FILES for offset in range(0, os.fstat(fd).st_size, block)]
    started = time.perf_counter()
    parallel.each(read, jobs, threads)
    return time.perf_counter() - started


print(min(timed(4, 4 << 20), timed(16, 2 << 20)))
