"""Holds what a snapshot cannot: a descriptor that CRIU refuses, or a device node in its files."""

import ctypes
import os
import platform
import stat
import sys

from serve import serve

if sys.argv[1] == "descriptor":
    userfaultfd = {"x86_64": 323, "aarch64": 282}[platform.machine()]
    assert ctypes.CDLL(None).syscall(userfaultfd, 1) >= 0
else:
    os.mknod("/tmp/null", stat.S_IFCHR, os.makedev(1, 3))
serve()
