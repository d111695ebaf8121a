"""Notes where a process reads its pod's name or address, and gives it the new ones.

Nothing can follow a value into all that is made of it. So a read counts if start-up asked for that
very variable. Any other read counts if the string that it got is still in use, unless that is a
library's copy of the hostname which can be replaced everywhere.
"""

from __future__ import annotations

import _socket
import gc
import os
import sys
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from warmpod.guest import warmpod_program as program
    from warmpod.guest.warmpod_ids import PACKAGES
    from warmpod.guest.warmpod_imports import Imports
else:
    import warmpod_program as program
    from warmpod_ids import PACKAGES

# These modules read on their caller's behalf.
_GO_BETWEENS = {
    *("os", "collections", "collections.abc", "_collections_abc", "copy", "posixpath"),
    *("string", "configparser", "socket", "platform"),
}
# These packages use the name for their own lock files, logs and local workers.
_HARMLESS_PACKAGES = ("torch", "filelock")
_LOGGING = (".debug", ".info", ".warning")
# An address that goes straight into one of these is bound, and moves with its socket.
_BINDING = (
    *("bind", "create_server", "start_server", "uvicorn"),
    *("HTTPServer", "ThreadingHTTPServer", "TCPServer", "ThreadingTCPServer", "UDPServer"),
)
# Every container has these, so code that goes through all the variables reads one too.
_WITNESS = "PYTHONPATH" if "PYTHONPATH" in os.environ else "PATH"
_ADDRESS = "its own address"
_MAX_READS = 10_000
_LISTENING = "0A"


class Read:
    """The first read of one variable at one place in the code."""

    def __init__(self, frame: FrameType, name: str, value: str) -> None:
        self.code, self.offset, self.line = frame.f_code, frame.f_lasti, frame.f_lineno
        module = frame.f_globals.get("__package__") or frame.f_globals.get("__name__")
        self.package = str(module).partition(".")[0]
        self.is_librarys = program.is_installed(self.code.co_filename)
        self.name, self.value = name, value
        self.is_for_request = name != _WITNESS and _is_serving()

    def place(self) -> str:
        line = f"{os.path.basename(self.code.co_filename)[-40:]}:{self.line}"
        return f"{line} in the package {self.package[:40]}" if self.is_librarys else line

    def users(self) -> int:
        # The other references are this object's and the argument.
        return sys.getrefcount(self.value) - 2

    def is_taken(self, witness: Read | None) -> bool:
        """`witness` is the read that shows this one to be part of a pass through all variables."""
        if self.package in (*_HARMLESS_PACKAGES, *PACKAGES):
            return False
        is_named = not (self.is_for_request or (self.is_librarys and self.name == "HOSTNAME"))
        if witness:
            texts = [word for word in self.code.co_consts if isinstance(word, str)]
            is_mentioned = any(text == self.name or f"{{{self.name}}}" in text for text in texts)
            is_named = is_named and is_mentioned and not self.is_librarys
        elif is_named:
            calls = program.around(self.code, self.offset)[0]
            is_address = self.value.count(".") == 3 or ":" in self.value
            if is_address and any(str(word).lstrip(".") in _BINDING for word in calls):
                return False
            is_named = calls[:1] != ["print"] and not any(word in _LOGGING for word in calls)
        if is_named:
            return True
        if self.users() > (witness.users() if witness else 0):
            gc.collect()
        return self.users() > (witness.users() if witness else 0)


class Names:
    def __init__(self) -> None:
        # The program's copies of os.environ.
        self._copies: list[dict[str, str]] = []
        # The dicts and lists that hold a library's copy of the hostname.
        self._hostname_holders: list[Any] = []
        self._hostname = ""
        self._reads: dict[tuple[str, int, int], Read] = {}
        self._watched: tuple[str, ...] = ()
        self._addresses: tuple[str, ...] = ()
        # Variables that a parent, such as a shell script, made from another: that one's name.
        self._derived: dict[str, str] = {}

    def watch(self, orders: dict[str, Any], imports: Imports) -> None:
        for name in os.environ.keys() - orders["environment"].keys():
            for source, text in orders["telling"].items():
                _, found, rest = os.environ[name].partition(text)
                if found and not rest[:1].isalnum():
                    self._derived[name] = source
        watched = self._watched = (*orders["watched"], *self._derived, _ADDRESS, _WITNESS)
        kind: Any = type(os.environ)
        get, note = kind.__getitem__, self._note

        def __getitem__(variables: Any, name: Any) -> Any:
            value = get(variables, name)
            if name in watched:
                with suppress(Exception):
                    return note(sys._getframe(1), name, value)
            return value

        kind.__getitem__ = __getitem__
        for module in filter(None, (_socket, sys.modules.get("socket"))):
            program.observe(module, "gethostname", lambda at, name: note(at, "HOSTNAME", name))
        program.observe(os, "uname", self._note_uname)
        self._addresses = orders["addresses"]
        imports.after["socket"] = self._watch_sockets
        if "socket" in sys.modules:
            self._watch_sockets(sys.modules["socket"])
        imports.after["platform"] = lambda found: program.observe(found, "uname", self._note_uname)

    def _watch_sockets(self, module: Any) -> None:
        """Programs learn their address by connecting a datagram socket, which sends nothing."""
        real = module.socket.getsockname

        def getsockname(line: Any) -> Any:
            name = real(line)
            with suppress(Exception):
                frame = sys._getframe(1)
                is_own = name[0] in self._addresses and line.getpeername()[0] not in self._addresses
                is_programs = not program.is_installed(frame.f_code.co_filename)
                if is_own and is_programs and line.type == _socket.SOCK_DGRAM:
                    return (self._note(frame, _ADDRESS, name[0]), *name[1:])
            return name

        module.socket.getsockname = getsockname

    def _note_uname(self, frame: FrameType, result: Any) -> None:
        """Most callers want only the system or the machine."""
        code = frame.f_code
        if self._watched and not program.is_installed(code.co_filename):
            field = program.around(code, frame.f_lasti)[1][:1]
            if field in ([1], [".node"]) or "nodename" in code.co_names:
                # A string of our own, because `platform` keeps the one in the result.
                self._note(frame, "HOSTNAME", result[1].encode().decode())

    def _note(self, frame: Any, name: str, value: str) -> str:
        """Returns the string to hand out: one for each place, so that its users can be counted."""
        while frame.f_globals.get("__name__") in _GO_BETWEENS:
            frame = frame.f_back
        if name not in self._watched or program.is_standard(frame.f_code.co_filename):
            return value
        key = name, id(frame.f_code), frame.f_lasti
        if key not in self._reads and len(self._reads) < _MAX_READS:
            self._reads[key] = Read(frame, name, value)
        read = self._reads.get(key)
        return read.value if read and read.value == value else value

    def taken(self, engine: str) -> list[str]:
        """NAME=PLACE for each variable whose value the process would keep. Ends the watch.

        `engine` is a package whose adapter vouches for it, and for the libraries that it uses.
        """
        self._watched = ()
        taken = [
            read
            for (name, code, offset), read in list(self._reads.items())
            if not (name == _WITNESS or (engine and (read.is_librarys or read.package == engine)))
            if read.is_taken(self._reads.get((_WITNESS, code, offset)))
        ]
        copies = [read for read in taken if read.is_librarys and read.name == "HOSTNAME"]
        if copies and self._find_holders(copies):
            taken = [read for read in taken if read not in copies]
        found = {read.name: f"{read.name}={read.place()}" for read in reversed(taken)}
        kept = {id(r.value) for r in self._reads.values() if r.name == _WITNESS and r.users()}
        dicts = program.held(dict) if kept else []
        self._copies = [copy for copy in dicts if id(dict.get(copy, _WITNESS)) in kept]
        return list(found.values())

    def _find_holders(self, reads: list[Read]) -> bool:
        """False if the hostname is part of a longer string, or is where it cannot be replaced."""
        _forget_uname()
        missing = {id(read.value): read.users() + 1 for read in reads}
        hostname, holders = reads[0].value, {}
        found = program.holders(hostname)
        # `refresh` replaces these.
        variables = {*os.environ.values()}
        for holder, text in found:
            if isinstance(text, bytes):
                if os.fsdecode(text) not in variables or holder is not vars(os.environ)["_data"]:
                    return False
                continue
            place = holder if isinstance(holder, (dict, list)) else getattr(holder, "__dict__", {})
            if text == hostname and any(text is value for value in _values(place)):
                holders[id(place)] = place
                missing[id(text)] = missing.get(id(text), 0) - 1
            elif text == hostname or not (text in variables or _is_message(holder, text)):
                return False
        # The others are a running function's, or those of C code.
        if any(count > 0 for count in missing.values()):
            return False
        self._hostname, self._hostname_holders = hostname, list(holders.values())
        return True

    def replace_hostname(self, new: str) -> None:
        old = self._hostname
        for holder in self._hostname_holders:
            keys = list(holder) if isinstance(holder, dict) else range(len(holder))
            for key in keys:
                if type(holder[key]) is str and holder[key] == old:
                    holder[key] = new
        self._hostname_holders = []

    def refresh(self, old: dict[str, str], new: dict[str, str]) -> None:
        for variables in (os.environ, *self._copies):
            for name in {*old, *new}:
                # A value that the program set for itself stays.
                if variables.get(name) != old.get(name):
                    continue
                if name in new:
                    variables[name] = new[name]
                else:
                    del variables[name]
            for name, source in self._derived.items():
                if name in variables and source in new:
                    variables[name] = variables[name].replace(old[source], new[source])
        _forget_uname()


def _forget_uname() -> None:
    if "platform" in sys.modules:
        sys.modules["platform"]._uname_cache = None  # type: ignore[attr-defined]


def _is_message(holder: Any, text: str) -> bool:
    """JSON that only a paused function holds is on its way somewhere."""
    return text.startswith("{") and type(holder).__name__ in ("coroutine", "generator", "frame")


def _values(holder: Any) -> Any:
    """Those that may be replaced. Python caches what is in a class's dict, so not those."""
    if isinstance(holder, dict) and "__module__" not in holder:
        return dict.values(holder)
    return holder if type(holder) is list else ()


def _is_serving() -> bool:
    """Whether this process holds a connection that it accepted, such as a probe's."""
    rows, held = [], set()
    for table in ("tcp", "tcp6"):
        with suppress(OSError), open(f"/proc/self/net/{table}") as lines:
            rows += [line.split() for line in lines][1:]
    for fd in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            held.add(os.readlink(f"/proc/self/fd/{fd}"))
    ports = {row[1][-4:] for row in rows if row[3] == _LISTENING}
    accepted = (row[9] for row in rows if row[3] != _LISTENING and row[1][-4:] in ports)
    return any(f"socket:[{inode}]" in held for inode in accepted)
