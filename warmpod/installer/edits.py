"""A change to one of the node's files: how it is shown, made and reverted."""

import difflib
import os
import shutil
from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

from warmpod.api.errors import printable
from warmpod.linux import atomicfile

# A file's content, or None where there is no such file.
ReadFile = Callable[[str], bytes | None]


class Role(Enum):
    # warmpod's alone, such as its units.
    OURS = "ours"
    # warmpod's config, which the operator may edit.
    SETTINGS = "settings"
    KEY = "key"
    CONTAINERD = "containerd"
    KUBELET = "kubelet"


class Edit(NamedTuple):
    path: str
    role: Role
    before: bytes | None
    after: bytes | None
    # For a file that is new.
    mode: int = 0o644

    def reversed(self) -> "Edit":
        return self._replace(before=self.after, after=self.before)

    def diff(self) -> str:
        if self.role is Role.KEY:
            return f"{printable(self.path)} changes. It is secret, so it is not shown."
        old, new = ((data or b"").decode(errors="replace") for data in (self.before, self.after))
        was, now = (
            "/dev/null" if data is None else self.path for data in (self.before, self.after)
        )
        lines = difflib.unified_diff(old.splitlines(), new.splitlines(), was, now, lineterm="")
        return "\n".join(printable(line.expandtabs(), 4000) for line in lines)

    def make(self) -> None:
        """Replace the file atomically, through any link, and keep its owner, mode and labels."""
        path = os.path.realpath(self.path)
        if self.after is None:
            atomicfile.remove(path)
            return
        os.makedirs(os.path.dirname(path), mode=0o755, exist_ok=True)
        draft = f"{path}.warmpod-draft"
        try:
            exists = os.path.exists(path)
            atomicfile.write_bytes(draft, self.after, 0o600 if exists else self.mode, durable=True)
            if exists and self.role is not Role.KEY:
                old = os.stat(path)
                os.chown(draft, old.st_uid, old.st_gid)
                shutil.copystat(path, draft)
                os.utime(draft)
            os.replace(draft, path)
        finally:
            atomicfile.remove(draft)
        atomicfile.sync(os.path.dirname(path))


def read(path: str) -> bytes | None:
    try:
        return atomicfile.read_bytes(path)
    except FileNotFoundError:
        return None


def text(data: bytes | None) -> str:
    """Decode so that `os.fsencode` gives the same bytes back."""
    return os.fsdecode(data or b"")


def appended(old: str, addition: str) -> str:
    """Append with the line ends that the file already has."""
    ending = "\r\n" if "\r\n" in old else "\n"
    return old + (ending if old and not old.endswith("\n") else "") + addition.replace("\n", ending)
