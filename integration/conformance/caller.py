"""caller.py LIBCUDA: make the driver's calls, with no code of warmpod's in between.

For each line [function, pid, argument] it prints a line [code, value].
"""

import ctypes
import json
import struct
import sys
import uuid

cuda = ctypes.CDLL(sys.argv[1])
print("null", flush=True)
for line in sys.stdin:
    function, pid, argument = json.loads(line)
    # Room for the arguments of any call, and for a result.
    block = ctypes.create_string_buffer(64)
    if isinstance(argument, list):
        names = (name.removeprefix("GPU-") for pair in argument for name in pair)
        pairs = ctypes.create_string_buffer(b"".join(uuid.UUID(name).bytes for name in names))
        struct.pack_into("PI", block, 0, ctypes.addressof(pairs), len(argument))
    elif argument:
        struct.pack_into("I", block, 0, argument)
    code = cuda.cuInit(0) if function == "cuInit" else getattr(cuda, function)(pid, block)
    print(json.dumps([code, struct.unpack_from("i", block)[0]]), flush=True)
