"""Cut the connections to the proxy whose pid is given, which cancels their calls. Runs inside."""

import os
import socket
import sys
from contextlib import suppress

from warmpod.linux import syscalls

PIDFD_GETFD = 438

proxy, cut = os.pidfd_open(int(sys.argv[1])), 0
for name in os.listdir(f"/proc/{sys.argv[1]}/fd"):
    with suppress(OSError):
        line = socket.socket(fileno=syscalls.call("syscall", PIDFD_GETFD, proxy, int(name), 0))
        is_listener = line.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        if line.getsockname() == "/run/warmpod/cri.sock" and not is_listener:
            line.shutdown(socket.SHUT_RDWR)
            cut += 1
assert cut, "nobody was connected"
