"""The kinds of state that a restore does not bring back exactly, and what each one costs.

State that restores exactly has no kind. The workloads page of the manual lists this table.
"""

from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.snapshot.manifest import Finding


class Grade(Enum):
    # A harmless difference. Each restored pod gets a SnapshotCaveat event.
    CAVEAT = "caveat"
    # It could lose data or change an answer. Only a pod that accepts the kind is restored.
    WRONG = "wrong"


class Kind(NamedTuple):
    grade: Grade
    meaning: str
    fix: str


_REFRESH = "in warmpod.io/after-restore; /.warmpod/identity.json has the new values"
OWN_NAME = "own-name"

KINDS = {
    # Processes, memory, descriptors and sockets.
    "outside-connection": Kind(
        Grade.CAVEAT,
        "A connection to another host reads as closed.",
        "Make sure that the program reconnects.",
    ),
    "own-address": Kind(
        Grade.CAVEAT,
        "A socket is bound to the pod's address. It moves, but a copy of the address does not.",
        f"If the program tells others its address, have it look again {_REFRESH}.",
    ),
    # Files.
    "token-read": Kind(
        Grade.CAVEAT,
        "The program read its service account token, which ends with the source pod.",
        "Read the file again for each use, or in warmpod.io/after-restore.",
    ),
    "pod-file-read": Kind(
        Grade.CAVEAT,
        "The program read a downward API file, and may remember the content.",
        "Read the file again for each use, or in warmpod.io/after-restore.",
    ),
    "shared-file": Kind(
        Grade.CAVEAT,
        "A file on a persistent volume is open for writing, so every restored pod writes to it.",
        "If each needs a file of its own, use an emptyDir or reopen it after the restore.",
    ),
    # Identity.
    OWN_NAME: Kind(
        Grade.WRONG,
        "The program took its pod's name or address while it started, and would keep it.",
        "Read it where it is used, or again in warmpod.io/after-restore. If the program only"
        " logs it or listens on it, list the variable in warmpod.io/ignore-env.",
    ),
    "random-pool": Kind(
        Grade.WRONG,
        "Node.js has loaded its crypto module, which draws UUIDs and integers ahead of their use.",
        "Load the module after the pod is ready.",
    ),
    "stale-environment": Kind(
        Grade.CAVEAT,
        "A process without the agent keeps the source pod's name or address in its variables.",
        f"If the program uses it, tell it the new one {_REFRESH}.",
    ),
    "random-state": Kind(
        Grade.CAVEAT,
        "A process without the agent has the same generators in every restored pod, but OpenSSL's.",
        "Draw secrets from the kernel (getrandom), or reseed in warmpod.io/after-restore.",
    ),
    # Captures on demand.
    "request-data": Kind(
        Grade.CAVEAT,
        "The snapshot was captured on demand, and may hold users' requests.",
        "Name it in warmpod.io/from only for pods whose users may see that data.",
    ),
    "files-unwatched": Kind(
        Grade.CAVEAT,
        "The snapshot was captured on demand, and only files that were open then are checked.",
        "Capture again when a file that it read while it started has changed.",
    ),
}
ACCEPTABLE = tuple(name for name, kind in KINDS.items() if kind.grade is Grade.WRONG)


def finding(kind: str, what: str) -> Finding:
    """`what` is a sentence that names the process and the thing."""
    return Finding(kind, what, KINDS[kind].fix, KINDS[kind].grade is Grade.WRONG)


def refusal(findings: Iterable[Finding], accepted: tuple[str, ...]) -> SnapshotError | None:
    for found in findings:
        if found.is_wrong and found.kind not in accepted:
            fix = f"{found.advice} If it does not matter, list {found.kind} in warmpod.io/accept"
            return SnapshotError(Reason.UNSAFE, f"{found.what[0].lower()}{found.what[1:]} {fix}")
    return None
