"""For each line that it reads, prints the digest of some GPU memory.

With the argument `shared`, that memory belongs to a child process.
"""

import ctypes
import hashlib
import os
import subprocess
import sys

SIZE = ctypes.c_size_t(32 << 20)


class Handle(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 64)]


role = sys.argv[1] if sys.argv[1:] else "alone"
cuda, context, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
data, handle = ctypes.create_string_buffer(os.urandom(SIZE.value)), Handle()
if role == "shared":
    pipe = subprocess.PIPE
    owner = subprocess.Popen([sys.executable, __file__, "owner"], stdin=pipe, stdout=pipe)
    owner.stdout.readinto(handle)
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
assert cuda.cuCtxSetCurrent(context) == 0
if role == "shared":
    assert cuda.cuIpcOpenMemHandle_v2(ctypes.byref(pointer), handle, 1) == 0
else:
    assert cuda.cuMemAlloc_v2(ctypes.byref(pointer), SIZE) == 0
    assert cuda.cuMemcpyHtoD_v2(pointer, data, SIZE) == 0
if role == "owner":
    assert cuda.cuIpcGetMemHandle(ctypes.byref(handle), pointer) == 0
    os.write(1, bytes(handle))
for _ in sys.stdin:
    assert cuda.cuMemcpyDtoH_v2(data, pointer, SIZE) == 0
    print(hashlib.sha256(data).hexdigest(), flush=True)
