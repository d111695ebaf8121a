"""For each line that it reads, prints the digest of what it keeps on its first GPU."""

import ctypes
import hashlib
import os
import sys

SIZE = ctypes.c_size_t(32 << 20)

cuda, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
data = ctypes.create_string_buffer(os.urandom(SIZE.value))
assert cuda.cuMemAlloc_v2(ctypes.byref(pointer), SIZE) == 0
assert cuda.cuMemcpyHtoD_v2(pointer, data, SIZE) == 0
for _ in sys.stdin:
    assert cuda.cuMemcpyDtoH_v2(data, pointer, SIZE) == 0
    print(hashlib.sha256(data).hexdigest(), flush=True)
