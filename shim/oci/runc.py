"""The one adapter for runc, and for runtimes with its command line."""

import fcntl
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import msgspec

from warmpod.api.errors import printable
from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux import atomicfile, processes, syscalls

# The container's stdin, stdout and stderr, as the wrapper passes them on.
_WRAPPERS_STDIO = (0, 1, 3)
_THAW_TRIES = 3
_QUICK = 30
# Seconds for which neither runc nor CRIU may run at all, before a dump is given up.
_STALL = 10
_CRUN_MASK = ".empty-directory"
_CALLER_DECIDES = 86400


class RuncError(Exception):
    pass


class RuncTimeout(RuncError):
    pass


class Launch(msgspec.Struct, frozen=True):
    """The runtime, and the command line that containerd gave it."""

    binary: str
    arguments: tuple[str, ...]

    def option(self, name: str) -> str:
        return self.arguments[self.arguments.index(name) + 1]

    def switches(self, *names: str) -> list[str]:
        return [name for name in names if name in self.arguments]

    @property
    def is_crun(self) -> bool:
        return os.path.basename(self.binary) == "crun"

    @property
    def bundle(self) -> str:
        return self.option("--bundle")

    def run(self, variables: dict[str, str] | None = None) -> int:
        """As it was given, with every descriptor that this process inherited."""
        environment = {**os.environ, **(variables or {})}
        return subprocess.call([self.binary, *self.arguments], env=environment, close_fds=False)


class RuntimeState(msgspec.Struct):
    pid: int
    status: str
    bundle: str = ""


class _LogLine(msgspec.Struct):
    level: str
    msg: str


class Runc:
    def __init__(
        self,
        folder: StateDir,
        launch: Launch | None = None,
        stdio: tuple[int, int, int] = _WRAPPERS_STDIO,
        run_restore: Callable[[list[str]], int] | None = None,
    ) -> None:
        """`run_restore` has another process run that one call, and returns its exit status."""
        self._run_restore = run_restore
        self.launch = launch or atomicfile.read(folder.launch, Launch)
        self._folder, self._stdio = folder, stdio
        self.may_be_frozen = False
        self._id = self.launch.arguments[-1]

    def create(self) -> int:
        """Exactly what containerd asked for."""
        command = [self.launch.binary, *self.launch.arguments]
        with self._child(command, self._stdio) as child:
            if status := child.wait():
                raise RuncError(f"create exited with status {status}")
        return self.written_pid()

    def restore(self, images: str, cgroups_mode: str) -> int:
        """It needs `binds.isolated`.

        runc binds each volume recursively and unmounts it again. Among the node's shared mounts,
        that would also unmount whatever is mounted below the volume on the node.
        """
        arguments = ["restore", "--detach", "--bundle", self.launch.bundle]
        arguments += ["--pid-file", self.launch.option("--pid-file")]
        arguments += [*self.launch.switches("--no-pivot"), *self._criu(images, cgroups_mode)]
        if self._run_restore is None:
            self._run([*arguments, self._id], _CALLER_DECIDES, stdio=self._stdio)
            return self.written_pid()
        with self._logged([*arguments, self._id]) as (command, require_success):
            try:
                status = self._run_restore(command)
            except BaseException:
                self.end_orphans()
                raise
            require_success(status)
        return self.written_pid()

    def give_stdio_to(self, uid: int) -> None:
        """As runc does on a cold start, so that a user other than root can open /dev/stdout."""
        for fd in self._stdio[1:] if uid else ():
            os.fchown(fd, uid, -1)

    def dump(self, images: str, cgroups_mode: str, timeout: float, lock: int) -> None:
        """runc inherits the lock, so nobody thaws the container under CRIU if this process dies."""
        arguments = ["checkpoint", "--leave-running", *self._criu(images, cgroups_mode), self._id]
        self._run(arguments, timeout, keep=(lock,), may_stall=True)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        try:
            self.freeze()
            yield
        finally:
            self.thaw()

    def freeze(self) -> None:
        self.may_be_frozen = True
        self._run(["pause", self._id])

    def thaw(self) -> None:
        """Raises RuncError unless the container is known not to be frozen."""
        for tries_left in reversed(range(_THAW_TRIES)):
            try:
                self._resume()
                break
            except RuncError:
                if not tries_left:
                    raise
        self.may_be_frozen = False

    def _resume(self) -> None:
        try:
            self._run(["resume", self._id])
        except RuncError:
            if self.state().status == "paused":
                raise

    def execute(
        self, command: Sequence[str], timeout: float, output: bytearray | None = None, most: int = 0
    ) -> None:
        """With the container's own user, rights and environment.

        `output` gets what it prints, even if it fails. It stops a little after `most` bytes.
        """
        arguments, quiet = ["exec", self._id, *command], subprocess.DEVNULL
        if output is None:
            self._run(arguments, timeout)
            return
        with syscalls.closing(os.memfd_create("output", os.MFD_ALLOW_SEALING)) as file:
            # A write past the end fails, so the pod cannot fill the node's RAM through this file.
            os.ftruncate(file, 2 * most)
            fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW)
            try:
                self._run(arguments, timeout, stdio=(quiet, file, quiet))
            finally:
                written = os.lseek(file, 0, os.SEEK_CUR)
                output += os.pread(file, min(written, 2 * most), 0)

    def kill(self) -> None:
        with suppress(OSError):
            self._folder.set(is_killed=True)
        with suppress(RuncError):
            self._run(["kill", self._id, "KILL"])

    def end_orphans(self) -> None:
        """The calls of a worker that has just been killed would go on making the container."""
        for note, leader in self._folder.runc_groups().items():
            with suppress(ProcessLookupError):
                os.killpg(leader, signal.SIGKILL)
                processes.exits_within(leader, _QUICK)
            atomicfile.remove(note)

    def delete(self) -> None:
        self._run(["delete", "--force", self._id])

    def pid(self) -> int:
        """0 once the container has stopped."""
        state = self.state()
        return 0 if state.status == "stopped" else state.pid

    def state(self) -> RuntimeState:
        quiet = subprocess.DEVNULL
        try:
            output = self._run(["state", self._id], stdio=(quiet, subprocess.PIPE, quiet))
        except RuncError:
            # Only a container that the runtime has no record of is known to be gone.
            if os.path.exists(os.path.join(self.launch.option("--root"), self._id)):
                raise
            return RuntimeState(0, "stopped")
        return msgspec.json.decode(output, type=RuntimeState)

    def written_pid(self) -> int:
        return int(atomicfile.read_bytes(self.launch.option("--pid-file")))

    def _criu(self, images: str, cgroups_mode: str) -> list[str]:
        paths = ["--image-path", images, "--work-path", self._folder.criu_work]
        # runc only passes the mode on, and 1.1 refuses `ignore`. CRIU's own file overrides it.
        option = f"manage-cgroups={cgroups_mode}"
        if self.launch.is_crun:
            # crun keeps its own mode, without which nothing moves the container into its cgroup.
            # It dumps masked folders under its default root, and seeks them under the given one.
            masks = f"{self.launch.option('--root')}/{_CRUN_MASK}"
            option = f"ext-mount-map /run/crun/{_CRUN_MASK}:{masks}"
        with open(self._folder.criu_config, "a") as options:
            options.write(f"{option}\n")
        return paths

    def _run(
        self,
        arguments: list[str],
        timeout: float = _QUICK,
        stdio: tuple[int | None, ...] = (subprocess.DEVNULL,) * 3,
        keep: tuple[int, ...] = (),
        may_stall: bool = False,
    ) -> bytes:
        with self._logged(arguments) as (command, require_success):
            with self._child(command, stdio, keep) as child:
                output = _wait(child, timeout, _STALL if may_stall else timeout)
            require_success(child.returncode)
            return output

    @contextmanager
    def _logged(self, arguments: list[str]) -> Iterator[tuple[list[str], Callable[[int], None]]]:
        """The command line, and what raises the runtime's own error for an exit status."""
        # Not containerd's log: it would report a failure that the cold start has made good.
        log = f"{self._folder.runc_log}.{os.getpid()}"
        command = [self.launch.binary, "--root", self.launch.option("--root")]
        command += ["--log", log, "--log-format", "json"]

        def require_success(status: int) -> None:
            if status:
                raise RuncError(_last_error(log) or f"exit status {status}")

        try:
            yield [*command, *self.launch.switches("--systemd-cgroup"), *arguments], require_success
        finally:
            atomicfile.remove(log)

    @contextmanager
    def _child(
        self, command: list[str], stdio: tuple[int | None, ...], keep: tuple[int, ...] = ()
    ) -> Iterator["subprocess.Popen[bytes]"]:
        """In a process group of its own, which CRIU is in too."""
        stdin, stdout, stderr = stdio
        child = subprocess.Popen(
            command,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            pass_fds=keep,
            start_new_session=True,
        )
        note = f"{self._folder.runc_group}{child.pid}"
        try:
            # The container may have been removed, and its folder with it.
            with suppress(OSError):
                os.mknod(note)
            yield child
        finally:
            if child.returncode is None:
                os.killpg(child.pid, signal.SIGKILL)
                child.wait()
            atomicfile.remove(note)


def _wait(child: "subprocess.Popen[bytes]", timeout: float, stall: float) -> bytes:
    started = moved = time.monotonic()
    work = None
    # Popen's own timeout polls, and so notices an exit up to 50 ms late.
    while not processes.exits_within(child.pid, min(1, started + timeout - time.monotonic())):
        if (now := time.monotonic()) >= started + timeout:
            raise RuncTimeout(f"it did not finish within {timeout:.0f} s")
        if stall < timeout and work != (work := processes.activity(child.pid)):
            moved = now
        elif now - moved > stall:
            raise RuncTimeout(f"it made no progress for {stall:.0f} s")
    return child.communicate()[0] or b""


def _last_error(log: str) -> str:
    with suppress(OSError, msgspec.DecodeError):
        lines = msgspec.json.Decoder(_LogLine).decode_lines(atomicfile.read_bytes(log))
        errors = [line.msg for line in lines if line.level in ("error", "fatal")]
        return printable(errors[-1]) if errors else ""
    return ""
