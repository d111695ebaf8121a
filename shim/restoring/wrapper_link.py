"""A restore worker's side of the named pipes to the runtime wrapper.

The wrapper is a shell script, and a child of containerd's shim. The shim hears only of its own
descendants' exits, so the wrapper must be the one that runs the runtime. The worker does the rest.
"""

import os
import select
import shlex
import shutil
import signal
import threading
from collections.abc import Callable

from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux import atomicfile, processes, procfs, syscalls
from warmpod.shim.oci.runc import Launch

# The wrapper runs the runtime with these.
_PROGRAMS = ("sh", "setsid", "nsenter")
_POLL = 0.5
# The wrapper's copies. Its descriptors 0 and 1 change with each redirection that it makes.
_STDIO = 7, 8, 9


class WrapperLink:
    """The wrapper sees the end of a pipe when this process exits, however it does."""

    def __init__(self, folder: StateDir) -> None:
        self._folder, self._is_watching, self.is_cancelled = folder, True, False
        # The wrapper looks for `orders`, so the others come first.
        replies = _pipe(folder.replies)
        self._hold, self._orders = _pipe(folder.hold), _pipe(folder.orders)
        self._replies = open(replies, "rb")  # noqa: SIM115

    def accept(self, is_expected: Callable[[], bool]) -> tuple[Launch, tuple[int, int, int]] | None:
        """Wait for the wrapper, and take its place. Also returns the container's stdio."""
        while not select.select([self._replies], [], [], _POLL)[0]:
            if not is_expected():
                return None
        pid = int(self._replies.readline())
        runtime, *arguments, _ = os.fsdecode(atomicfile.read_bytes(self._folder.call)).split("\0")
        variables = atomicfile.read_text(f"/proc/{pid}/environ").split("\0")
        path = next((v.removeprefix("PATH=") for v in variables if v.startswith("PATH=")), None)
        if not syscalls.is_own_namespace("mnt", mounts := processes.namespace(pid, "mnt")):
            with syscalls.closing(os.open(mounts, os.O_RDONLY)) as namespace:
                syscalls.call("setns", namespace, 0)
        if not is_expected() or not all(shutil.which(name, path=path) for name in _PROGRAMS):
            return None
        os.umask(int(procfs.status(pid)["Umask"], 8))
        stdin, stdout, stderr = (syscalls.take_descriptor(pid, fd) for fd in _STDIO)
        threading.Thread(target=self._watch, args=(os.pidfd_open(pid),), daemon=True).start()
        self._say("begun")
        return Launch(runtime, tuple(arguments)), (stdin, stdout, stderr)

    def run(self, command: list[str]) -> int:
        """Have the wrapper run it in this thread's mount namespace. Returns its exit status."""
        entering = ["nsenter", f"--mount=/proc/{os.getpid()}/ns/mnt", "--", *command]
        # With the note, a rollback finds the process group.
        script = f"true >{shlex.quote(self._folder.runc_group)}$$\nexec {shlex.join(entering)}\n"
        atomicfile.write_bytes(self._folder.call, os.fsencode(script))
        self._say("run")
        status = int(self._replies.readline())
        for note in self._folder.runc_groups():
            atomicfile.remove(note)
        return status

    def detach(self) -> None:
        """End the wrapper's `create`. Its `start` then waits for `release`, or for our exit."""
        self._is_watching = False
        self._say("detached")

    def release(self) -> None:
        os.write(self._hold, b"go\n")

    def succeed(self) -> None:
        self._is_watching = False
        self._say("done")
        self.release()

    def _say(self, word: str) -> None:
        os.write(self._orders, f"{word}\n".encode())

    def _watch(self, wrapper: int) -> None:
        """When containerd gives up on a call, it kills the wrapper alone."""
        select.select([wrapper], [], [])
        if self._is_watching:
            self.is_cancelled = True
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _pipe(path: str) -> int:
    """It is open before it has its name. An earlier worker's pipe is replaced."""
    os.mkfifo(draft := f"{path}.{os.getpid()}", 0o600)
    fd = os.open(draft, os.O_RDWR)
    os.rename(draft, path)
    return fd
