"""uprobe.py PID LIBRARY FUNCTION: probe one process, as a GPU monitoring agent does.

Runs inside the node. The probe lasts until its standard input is closed.
"""

import ctypes
import os
import struct
import sys
from pathlib import Path

from warmpod.linux import procfs, syscalls

PERF_EVENT_OPEN = {"x86_64": 298, "aarch64": 241}[os.uname().machine]
# Of perf_event_attr, and its config bit for a probe of the function's return.
SIZE, ON_RETURN = 128, 1

pid, library, function = sys.argv[1:]
address = ctypes.cast(getattr(ctypes.CDLL(library), function), ctypes.c_void_p).value
(code,) = (m for m in procfs.mappings(os.getpid()) if m.start <= address < m.end)
path = ctypes.create_string_buffer(os.fsencode(library))
kind = int(Path("/sys/bus/event_source/devices/uprobe/type").read_text())
place = ctypes.addressof(path), address - code.start + code.offset
attributes = struct.pack("IIQ40xQQ", kind, SIZE, ON_RETURN, *place).ljust(SIZE, b"\0")
syscalls.call("syscall", PERF_EVENT_OPEN, attributes, int(pid), -1, -1, 0)
print("set", flush=True)
sys.stdin.read()
