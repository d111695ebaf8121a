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
    # CRIU cannot dump it, or cannot restore it. No pod can accept that.
    UNSUPPORTED = "unsupported"


class Kind(NamedTuple):
    grade: Grade
    meaning: str
    fix: str


_MAX_SENTENCES = 3
_REFRESH = "in warmpod.io/after-restore; /.warmpod/identity.json has the new values"
OWN_NAME, POST_START = "own-name", "post-start"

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
    "process-times": Kind(
        Grade.CAVEAT,
        "The program read a process's start time or CPU time. Both begin anew at a restore.",
        "If it compares them with later readings, read them again in warmpod.io/after-restore.",
    ),
    "memory-settings": Kind(
        Grade.CAVEAT,
        "A NUMA policy, protection key, seal or lock-on-fault is not set again.",
        "If the program needs it, set it again in warmpod.io/after-restore.",
    ),
    "lost-data": Kind(
        Grade.WRONG,
        "A connection that was not accepted, or data or events that were not read, are lost.",
        "Have the program accept or read them before it is ready.",
    ),
    "multicast": Kind(
        Grade.WRONG,
        "A socket has joined a multicast group, and would hear nothing from it.",
        "Join the group after the container is ready, or in warmpod.io/after-restore.",
    ),
    "file-identity": Kind(
        Grade.WRONG,
        "A SQLite or HDF5 file is open for writing. Those libraries remember its inode number.",
        "Close it before the container is ready, or open it read-only.",
    ),
    "shared-socket": Kind(
        Grade.WRONG,
        "A Unix socket is bound on a persistent volume. A restore would replace that file.",
        "Bind it in an emptyDir.",
    ),
    "pod-state": Kind(
        Grade.WRONG,
        "The container made a POSIX message queue, a route or a network interface in its pod.",
        "Make it in an init container, or in warmpod.io/after-restore.",
    ),
    "unknown-state": Kind(
        Grade.WRONG,
        "A socket option, descriptor or mapping has state that is not known to survive.",
        "Set it up after the container is ready, or in warmpod.io/after-restore.",
    ),
    "inbound-traffic": Kind(
        Grade.WRONG,
        "A peer reached the container before it was ready, so the snapshot could hold a request.",
        "If that was a metrics scraper, put 'metrics' in the name of that containerPort.",
    ),
    POST_START: Kind(
        Grade.WRONG,
        "The postStart hook used the pod's name, or acted outside the container. In a pod that"
        " accepts this, the hook runs a second time after the restore.",
        "Move that step to an init container or a sidecar, or make the hook safe to run twice.",
    ),
    "host-ipc": Kind(
        Grade.UNSUPPORTED,
        "With hostIPC, the program uses a System V object or a named file in /dev/shm.",
        "Remove hostIPC, and mount an emptyDir with medium: Memory at /dev/shm.",
    ),
    "descriptor": Kind(
        Grade.UNSUPPORTED,
        "A descriptor or socket is not one of those that are listed above.",
        "Close it before the container is ready, or in warmpod.io/before-capture.",
    ),
    "mapping": Kind(
        Grade.UNSUPPORTED,
        "A mapping is of a device or of another kernel object, or a userfaultfd watches it.",
        "Unmap it before the container is ready, or in warmpod.io/before-capture.",
    ),
    "task": Kind(
        Grade.UNSUPPORTED,
        "A process is stopped or traced, has its own namespace, or has lost its main thread."
        " Or a thread has its own descriptors or working directory, or uses SCHED_DEADLINE.",
        "Have the program do that only after the container is ready.",
    ),
    "mount": Kind(
        Grade.UNSUPPORTED,
        "The container mounted a filesystem other than tmpfs.",
        "Give it to the container as a volume.",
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
    "unopened-files": Kind(
        Grade.WRONG,
        "A name on a volume appeared or went, and the program may have tested for it.",
        "List the paths that change in warmpod.io/ignore-paths.",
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


def finding(kind: str, what: str) -> Finding:
    """`what` is a sentence that names the process and the thing."""
    sentence = what[0].upper() + what[1:]
    return Finding(kind, sentence, KINDS[kind].fix, KINDS[kind].grade is not Grade.CAVEAT)


def merged(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """One finding of each kind, which names the first few things."""
    sentences: dict[str, dict[str, None]] = {}
    for found in findings:
        sentences.setdefault(found.kind, {})[found.what] = None
    return tuple(finding(kind, _first_few(list(all_))) for kind, all_ in sentences.items())


def _first_few(sentences: list[str]) -> str:
    more = len(sentences) - _MAX_SENTENCES
    return " ".join(sentences[:_MAX_SENTENCES]) + (f" There are {more} more." if more > 0 else "")


def refusal(findings: Iterable[Finding], accepted: tuple[str, ...]) -> SnapshotError | None:
    """A snapshot of a later release may have kinds that this one does not know."""
    unsupported = {name for name, kind in KINDS.items() if kind.grade is Grade.UNSUPPORTED}
    for found in sorted(findings, key=lambda found: found.kind not in unsupported):
        what = f"{found.what[0].lower()}{found.what[1:]} {found.advice}"
        if found.kind in unsupported:
            return SnapshotError(Reason.DUMP_FAILED, what.rstrip("."))
        if found.is_wrong and found.kind not in accepted:
            is_peer = found.kind == "inbound-traffic"
            reason = Reason.START_NEEDS_TRAFFIC if is_peer else Reason.UNSAFE
            fix = f"If it does not matter, list {found.kind} in warmpod.io/accept"
            return SnapshotError(reason, f"{what} {fix}")
    return None


def require_safe(findings: Iterable[Finding], accepted: tuple[str, ...]) -> None:
    if error := refusal(findings, accepted):
        raise error
