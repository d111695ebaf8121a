"""What the pods restored from a snapshot will share or lose."""

from collections.abc import Iterator

from warmpod.api.errors import first_few, printable, quoted
from warmpod.lifecycle.plan import CaptureOptions, Plan
from warmpod.linux import procfs
from warmpod.shim.fs.usage import Usage
from warmpod.shim.oci.images import Summary
from warmpod.snapshot import guest_files
from warmpod.snapshot.manifest import Finding
from warmpod.snapshot.volumes import VolumeKind

_MAX_LISTED = 8
_REFRESH = f"in warmpod.io/after-restore; {guest_files.MOUNT}/identity.json has the new values"
REQUESTS = Finding(
    "request-data",
    "It was taken on demand from a container that was serving, and may hold request data.",
    "Name it in warmpod.io/from only for pods whose users may see that data.",
)
UNWATCHED = Finding(
    "files-unwatched",
    "Only the files that the container still had open or mapped are checked at a restore.",
    "Capture again when a file that it read while it started has changed.",
)


def findings(
    plan: Plan, capture: CaptureOptions, dump: Summary, usages: list[Usage], unreached: list[int]
) -> tuple[Finding, ...]:
    """`unreached` are the processes without an agent that answers."""
    return (*_network(dump), *_files(capture, usages), *_processes(plan, capture, unreached))


def _some(items: list[str]) -> str:
    return first_few(sorted(set(items)), _MAX_LISTED)


def _network(dump: Summary) -> Iterator[Finding]:
    if dump.lost:
        yield Finding(
            "outside-connection",
            f"Connections to {_some(dump.lost)} read as closed in a restored pod.",
            "Make sure that the program reconnects. What it had received is in every restored pod.",
        )
    if dump.network.uses_addresses:
        yield Finding(
            "own-address",
            "Sockets move to a restored pod's own address. Copies of the old one in memory stay.",
            f"If the program tells others its address, have it look again {_REFRESH}.",
        )


def _files(capture: CaptureOptions, usages: list[Usage]) -> Iterator[Finding]:
    # The kubelet's files are links into a dated folder.
    opened = {
        used.volume.inside(path.partition("/")[2] if path.startswith("..") else path)
        for used in usages
        for path in used.touched
    }
    if tokens := [quoted(path) for path in capture.tokens if path in opened]:
        yield Finding(
            "token-read",
            f"The source pod read {_some(tokens)}. Restored pods share it, and it expires.",
            "Read the file again for each use, or in warmpod.io/after-restore.",
        )
    if own := [quoted(p) for p in capture.per_pod_files if p in opened and p not in capture.tokens]:
        yield Finding(
            "pod-file-read",
            f"The source pod read {_some(own)}. Restored pods still hold what it read.",
            "Read the file again for each use, or in warmpod.io/after-restore.",
        )
    if shared := [
        quoted(used.volume.inside(path))
        for used in usages
        if used.volume.kind is VolumeKind.PERSISTENT
        for path in used.held_for_writing
    ]:
        yield Finding(
            "shared-file",
            f"Every restored pod has {_some(shared)} open for writing.",
            "If each needs a file of its own, use an emptyDir or reopen it after the restore.",
        )


def _processes(plan: Plan, capture: CaptureOptions, unreached: list[int]) -> Iterator[Finding]:
    names = [quoted(found["Name"]) for found in map(procfs.status, unreached) if found]
    if not names:
        return
    variables = [
        printable(n) for n in ("HOSTNAME", *capture.downward_env) if n in plan.container.identity
    ]
    if variables:
        yield Finding(
            "stale-environment",
            f"In {_some(names)}, {_some(variables)} will keep the source pod's value.",
            f"If the program uses it, tell it the new one {_REFRESH}.",
        )
    yield Finding(
        "random-state",
        f"Random generators that {_some(names)} seeded are equal in all restored pods.",
        "Draw secrets from the kernel (getrandom), or reseed in warmpod.io/after-restore.",
    )
