"""The kinds of state that a restore does not bring back exactly, and what each one costs.

State that restores exactly has no kind. The findings page of the manual lists this table.
"""

from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.snapshot.manifest import Finding


class Grade(Enum):
    # It changes no result. The snapshot notes it, and no pod gets a warning.
    HARMLESS = "harmless"
    # It could lose data or change an answer. Only a pod that accepts the kind is restored.
    WRONG = "wrong"
    # CRIU cannot dump it, or cannot restore it. No pod can accept that.
    UNSUPPORTED = "unsupported"


class Kind(NamedTuple):
    grade: Grade
    meaning: str
    fix: str


_MAX_SENTENCES = 3
OWN_NAME, POST_START = "own-name", "post-start"
# A pod with an after-restore hook or the control directory is told of a restore, and renews these.
RENEWABLE = (OWN_NAME, "peer-call", "outside-connection", "token-read", "pod-file-read")
# A running pod cannot be given more to accept. So a capture on demand only notes these, and the pod
# that names the snapshot must accept them.
OF_A_SERVING_POD = ("outside-connection", "shared-file", "random-state", "stale-environment")
# A save goes on in one pod, so nothing is shared with another.
OF_CLONES = (
    *("random-state", "random-pool", "generated-token", "shared-file", "shared-socket"),
    *("peer-call", "inbound-traffic", "files-unwatched", POST_START),
)
# No move to another pod can spare a program these. The resumed pod gets an event about them.
OF_A_MOVE = (
    *(OWN_NAME, "stale-environment", "outside-connection", "lost-data"),
    *("file-identity", "shared-pages"),
)
# Snapshots of earlier releases have findings of these kinds, and pods that name them accept them.
FORMER_KINDS = ("own-address", "process-times")

KINDS = {
    # The network.
    "peer-call": Kind(
        Grade.WRONG,
        "Start-up called a peer, and not for a download or telemetry. A login or a registration"
        " would hold for the source pod alone.",
        "Make that call in warmpod.io/after-restore too, or only once the pod is ready.",
    ),
    "outside-connection": Kind(
        Grade.WRONG,
        "A connection to another host or container is open, and would read as closed. HTTP clients"
        " expect that, but database and broker clients often do not.",
        "Connect at the first request, or again in warmpod.io/after-restore.",
    ),
    # Processes, memory, descriptors and sockets.
    "numa-policy": Kind(
        Grade.HARMLESS,
        "A NUMA policy is not set again. That can only cost speed.",
        "If the program needs it, set it again in warmpod.io/after-restore.",
    ),
    "memory-settings": Kind(
        Grade.WRONG,
        "A mapping has a protection key, a seal or lock-on-fault, which it would lose.",
        "Set it only after the container is ready.",
    ),
    "shared-pages": Kind(
        Grade.WRONG,
        "Forked workers share memory that their parent no longer has. Each would get its own copy.",
        "Have the parent keep what it loaded before the fork.",
    ),
    "sandbox": Kind(
        Grade.WRONG,
        "A process has restricted itself with Landlock, and would be free of those rules.",
        "Restrict it only after the container is ready, or with the pod's securityContext.",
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
        "The container made a POSIX message queue, a route, a network interface, a firewall rule"
        " or a kernel key, or set a sysctl.",
        "Make it in an init container, or in warmpod.io/after-restore.",
    ),
    "unknown-state": Kind(
        Grade.WRONG,
        "A socket option, descriptor, mapping or semaphore has state that is not known to survive.",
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
        "A descriptor or socket is not of a kind that is known to survive.",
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
        Grade.WRONG,
        "The program read a service account token or a pod certificate, which ends with the source"
        " pod.",
        "Read the file where it is used, or again in warmpod.io/after-restore.",
    ),
    "pod-file-read": Kind(
        Grade.WRONG,
        "The program read its pod's name or UID from a file.",
        "Read the file where it is used, or again in warmpod.io/after-restore.",
    ),
    "shared-file": Kind(
        Grade.WRONG,
        "Start-up made a file or directory for itself on a persistent volume, or holds a file"
        " there open to overwrite it. All restored pods would use that one.",
        "Put it in an emptyDir, or make it at the first request.",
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
    "generated-token": Kind(
        Grade.WRONG,
        "Jupyter generated its own access token, which would open every restored pod.",
        "Set JUPYTER_TOKEN, from a Secret.",
    ),
    "random-state": Kind(
        Grade.WRONG,
        "A process runs without the agent, and is not a program that is known to restore rightly.",
        "Check that it draws ids and secrets from the kernel, and does not use its pod's name.",
    ),
    "random-pool": Kind(
        Grade.WRONG,
        "Node.js has loaded its crypto module, which draws UUIDs and integers ahead of their use.",
        "Check that start-up calls neither crypto.randomUUID nor crypto.randomInt.",
    ),
    "stale-environment": Kind(
        Grade.WRONG,
        "A shell's loop uses the pod's name or address, and would keep the source pod's.",
        "Have the loop read the value from /.warmpod/identity.json.",
    ),
    # Captures on demand. Only a pod that names such a snapshot gets it, and it wants that state.
    "request-data": Kind(
        Grade.HARMLESS,
        "The snapshot was captured on demand, and may hold users' requests.",
        "Name it in warmpod.io/from only for pods whose users may see that data.",
    ),
    "files-unwatched": Kind(
        Grade.HARMLESS,
        "The snapshot was captured on demand, and only files that were open then are checked.",
        "Capture again when a file that it read while it started has changed.",
    ),
}


def finding(kind: str, what: str) -> Finding:
    """`what` is a sentence that names the process and the thing."""
    sentence = what[0].upper() + what[1:]
    return Finding(kind, sentence, KINDS[kind].fix, KINDS[kind].grade is not Grade.HARMLESS)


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
    refused = [found for found in findings if found.is_wrong]
    for found in refused:
        if found.kind in KINDS and KINDS[found.kind].grade is Grade.UNSUPPORTED:
            return SnapshotError(Reason.DUMP_FAILED, _told(found).rstrip("."))
    refused = [found for found in refused if found.kind not in accepted]
    if not refused:
        return None
    # All kinds at once, or a user who follows the advice would only meet the next one.
    kinds = list(dict.fromkeys(found.kind for found in refused))
    first, *others = (next(found for found in refused if found.kind == kind) for kind in kinds)
    sentences = [_told(first), *(f"{found.what} {found.advice}" for found in others[:2])]
    fix = f"If it does not matter, list {', '.join(kinds)} in warmpod.io/accept"
    reason = Reason.START_NEEDS_TRAFFIC if first.kind == "inbound-traffic" else Reason.UNSAFE
    return SnapshotError(reason, " ".join((*sentences, fix)))


def _told(found: Finding) -> str:
    return f"{found.what[0].lower()}{found.what[1:]} {found.advice}"


def unchecked(findings: Iterable[Finding], accepted: tuple[str, ...]) -> list[Finding]:
    """What an earlier release let pass, and this one would not."""
    wrong = {name for name, kind in KINDS.items() if kind.grade is Grade.WRONG}
    return [found for found in findings if found.kind in wrong and found.kind not in accepted]


def require_safe(findings: Iterable[Finding], accepted: tuple[str, ...]) -> None:
    if error := refusal(findings, accepted):
        raise error
