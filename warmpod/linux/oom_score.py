"""How soon the OOM killer chooses a process."""

from collections.abc import Iterable
from contextlib import suppress

from warmpod.linux import atomicfile, procfs

FIRST_TO_GO = 1000


def read(pid: int) -> int:
    return int(atomicfile.read_text(f"/proc/{pid}/oom_score_adj"))


def change(pids: Iterable[int], old: int | None, new: int | None) -> None:
    """A process that has set a score of its own keeps it."""
    for pid in pids if new not in (None, old) else ():
        with suppress(*procfs.GONE):
            if read(pid) == old:
                with open(f"/proc/{pid}/oom_score_adj", "w") as score:
                    score.write(str(new))
