"""How a running program was started."""

import itertools
import os
from contextlib import suppress
from typing import NamedTuple

from warmpod.linux import atomicfile, processes, procfs


class CommandLine(NamedTuple):
    words: tuple[str, ...] = ()
    folder: str = "/"
    search_path: str = ""

    def flag(self, *names: str) -> str | None:
        """The last value that was given to any of these flags."""
        found = None
        for word, following in itertools.pairwise((*self.words, "")):
            name, equals, value = word.partition("=")
            if name in names:
                found = value if equals else following
        return found

    def path(self, *names: str) -> str | None:
        value = self.flag(*names)
        return os.path.join(self.folder, value) if value else None


def of(pid: int) -> CommandLine:
    words, variables = (
        atomicfile.read_text(f"/proc/{pid}/{name}").split("\0")[:-1]
        for name in ("cmdline", "environ")
    )
    search_path = next((v[5:] for v in variables if v.startswith("PATH=")), "")
    return CommandLine(tuple(words), os.readlink(f"/proc/{pid}/cwd"), search_path)


def find(program: str) -> CommandLine | None:
    """The command line of the first process of that name that is not in a container."""
    for pid, name in processes.on_node().items():
        with suppress(*procfs.GONE):
            if name == program:
                return of(pid)
    return None
