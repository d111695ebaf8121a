"""Records the paths that a container names in its system calls, and when."""

import errno
import os
import re
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass, field

from warmpod.linux import processes
from warmpod.linux.parallel import Background
from warmpod.linux.path_calls import AT_FDCWD, Action, PathCall, PathCalls

MAX_PATHS = 1_000_000

_READ_EVERY = 0.01
# A file's times come from a clock that can be one timer tick behind.
_TICK_NS = 10_000_000
_MAX_WORKING_FOLDERS = 16
_THROUGH_PROC = re.compile(r"/(?:proc/.+?/(?:fd/\d+|cwd|root)|dev/fd/\d+)/(.+)")


@dataclass(slots=True)
class Asked:
    # The first call was no earlier than this.
    since: int
    was_found: bool = False
    was_missing: bool = False


@dataclass
class Trace:
    # Every folder that a process may have been in.
    working_folders: list[str]
    # Absolute, or relative to a working folder.
    paths: dict[str, Asked] = field(default_factory=dict)
    # The parts of relative paths, and since when. Each may have been sought in any folder.
    names: dict[str, int] = field(default_factory=dict)
    # The last parts of the paths that the container made, changed or removed, and by when.
    changed: dict[str, int] = field(default_factory=dict)
    appended: set[str] = field(default_factory=set)
    # Why calls are missing from it.
    problem: str = ""

    def note(self, call: PathCall, since: int) -> None:
        path = os.fsdecode(call.path)
        if call.result >= 0 and call.action is not Action.LOOK:
            self._note_effect(call, path)
        if not (is_absolute := path.startswith("/")):
            self._note_names(path, since)
        elif rest := _THROUGH_PROC.match(path):
            self._note_names(rest[1], since)
        if is_absolute or call.start == AT_FDCWD:
            asked = self.paths.get(path) or self.paths.setdefault(path, Asked(since))
            if call.action is not Action.EXECUTE:
                asked.was_found |= call.result >= 0 or call.result == -errno.EEXIST
                asked.was_missing |= call.result == -errno.ENOENT

    def _note_names(self, path: str, since: int) -> None:
        for name in path.split("/"):
            if name not in ("", ".", ".."):
                self.names.setdefault(name, since)

    def _note_effect(self, call: PathCall, path: str) -> None:
        name = path.rstrip("/").rpartition("/")[2]
        if call.action is Action.CHANGE or call.flags & os.O_CREAT:
            self.changed[name] = time.time_ns()
        if call.flags & os.O_APPEND:
            self.appended.add(name)
        if (
            call.action is Action.ENTER
            and len(known := self.working_folders) < _MAX_WORKING_FOLDERS
        ):
            known += {os.path.join(folder, path) for folder in known} - set(known)


class Tracer:
    def __init__(self, init: int, folder: str) -> None:
        self._since, self._stop = time.time_ns(), threading.Event()
        # The runtime has entered the folder already, perhaps through a link.
        self._trace = Trace([folder], {folder: Asked(self._since)})
        with ExitStack() as stack:
            try:
                calls = PathCalls(processes.namespace(init, "pid"), stack)
            except OSError as error:
                self._trace.problem = (
                    f"the kernel refused an eBPF program ({os.strerror(error.errno or 0)})"
                )
                calls = None
            owned = stack.pop_all()
        self._reader = Background(lambda: self._read(calls, owned))

    def cancel(self) -> None:
        self._stop.set()

    def stop(self) -> Trace:
        self.cancel()
        self._reader.result()
        return self._trace

    def _read(self, calls: PathCalls | None, stack: ExitStack) -> None:
        with stack:
            is_last = False
            while calls and not is_last and not self._trace.problem:
                is_last = self._stop.wait(_READ_EVERY)
                since, self._since = self._since - _TICK_NS, time.time_ns()
                for call in calls.take():
                    self._trace.note(call, since)
                if calls.may_have_lost_some:
                    self._trace.problem = "it named paths faster than warmpod could note them"
                if len(self._trace.paths) + len(self._trace.names) > MAX_PATHS:
                    self._trace.problem = f"it named more than {MAX_PATHS} paths"
