"""How long a workload waits for its next capture after failed ones."""

import os

import msgspec

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Event, Outcome, Reason
from warmpod.api.units import format_duration
from warmpod.linux import atomicfile
from warmpod.snapshot.host import Host

# The wait after the first, second and third failure in a row. After the fourth there is no retry.
DELAYS = (0, 300, 3600)
_FILE = "failures.json"


class Failures(msgspec.Struct, frozen=True):
    count: int
    last: float
    why: str
    # A new kernel, CRIU or driver deserves a fresh try.
    host: Host
    # Whether any of them came from warmpod's own handling of memory.
    blames_loader: bool = False
    # What the last pod listed in warmpod.io/accept. A pod that lists more deserves a fresh try.
    accepted: tuple[str, ...] = ()


class Backoff(SnapshotError):
    def __init__(self, detail: str, why: str) -> None:
        super().__init__(Reason.CAPTURE_BACKOFF, f"{detail}; the last: {why}")
        self._cause = next((r for r in Reason if why.startswith(f"{r.value}: ")), None)

    def outcome(self, event: Event, snapshot: str | None = None) -> Outcome:
        return msgspec.structs.replace(super().outcome(event, snapshot), cause=self._cause)


def load(folder: str, host: Host) -> Failures | None:
    failures = atomicfile.read_if_sound(os.path.join(folder, _FILE), Failures)
    return failures if failures and failures.host == host else None


def record(
    folder: str,
    host: Host,
    why: str,
    now: float,
    reason: Reason | None = None,
    accepted: tuple[str, ...] = (),
) -> None:
    before = load(folder, host)
    os.makedirs(folder, mode=0o700, exist_ok=True)
    blames_loader = reason is Reason.LOAD_FAILED or bool(before and before.blames_loader)
    failures = Failures(before.count + 1 if before else 1, now, why, host, blames_loader, accepted)
    atomicfile.write(os.path.join(folder, _FILE), failures)


def clear(folder: str) -> None:
    atomicfile.remove(os.path.join(folder, _FILE))


def require_due(failures: Failures | None, now: float, accepted: tuple[str, ...] = ()) -> None:
    if failures is None or set(accepted) - set(failures.accepted):
        return
    if failures.count > len(DELAYS):
        when = "no more will be made"
    elif (wait := failures.last + DELAYS[failures.count - 1] - now) > 0:
        when = f"the next is due in {format_duration(wait)}"
    else:
        return
    raise Backoff(f"{failures.count} attempts in a row failed and {when}", failures.why)
