"""CRIU puts back the source pod's OOM score. The kubelet works one out for each pod and node."""

from collections.abc import Iterable

from warmpod.linux import atomicfile
from warmpod.linux.oci import Spec


def read(pid: int) -> int:
    return int(atomicfile.read_text(f"/proc/{pid}/oom_score_adj"))


def follow(pids: Iterable[int], old: int | None, spec: Spec) -> None:
    """A process that has set a score of its own keeps it."""
    new = spec["process"].get("oomScoreAdj", old)
    for pid in pids if old not in (None, new) else ():
        if read(pid) == old:
            with open(f"/proc/{pid}/oom_score_adj", "w") as score:
                score.write(str(new))
