"""State that the kernel shows nowhere, and that CRIU drops. The calls that make it are counted."""

from collections.abc import Iterator
from contextlib import suppress

from warmpod.linux import procfs, tracepoints
from warmpod.snapshot.hazards import finding
from warmpod.snapshot.manifest import Finding

_CAP_NET_ADMIN, _CAP_SYS_ADMIN = 12, 21
# A call and its arguments, the kind of finding, and what the container did.
_CALLS = (
    ("add_key", "", "pod-state", "put a key in a kernel keyring"),
    (
        "setsockopt",
        "level == 6 && (optname == 14 || optname == 32)",
        "unknown-state",
        "set a TCP MD5 key",
    ),
)
# Those of nftables, and of iptables' older interface.
_FIREWALL = (
    ("socket", "family == 16 && protocol == 12"),
    ("setsockopt", "(level == 0 || level == 41) && optname == 64"),
)


class Unseen:
    """Made before the container starts, unless it is captured on demand."""

    def __init__(self, init: int, is_running: bool) -> None:
        self._counters: list[tuple[tracepoints.Counter, Finding]] = []
        self._landlock: tracepoints.Counter | None = None
        # As its securityContext can make it.
        self._was_confined = _may_use_landlock(init)
        calls = list(_CALLS)
        if _has_capability(procfs.status(init)["CapBnd"], _CAP_NET_ADMIN):
            calls += [(*call, "pod-state", "may have set firewall rules") for call in _FIREWALL]
        # A kernel that is built without these tracepoints leaves only the check of NoNewPrivs.
        if is_running:
            return
        with suppress(OSError):
            self._landlock = tracepoints.Counter(init, "landlock_restrict_self")
        for call, condition, kind, deed in calls:
            with suppress(OSError):
                counter = tracepoints.Counter(init, call, condition)
                self._counters.append((counter, finding(kind, f"the container {deed}.")))

    def survey(self, pids: list[int]) -> Iterator[Finding]:
        yield from (found for counter, found in self._counters if counter.count())
        # Without a count, only a flag that the program set for itself is a sign.
        if not (self._landlock.count() if self._landlock else not self._was_confined):
            return
        # The caller may have been a helper that has exited, as xz does.
        for pid in pids:
            if any(map(_may_use_landlock, procfs.threads(pid))):
                yield finding("sandbox", f"{procfs.named(pid)} may be restricted by Landlock.")

    def close(self) -> None:
        """This waits for the kernel, so it is no part of the pause."""
        for counter in (self._landlock, *(counter for counter, _ in self._counters)):
            if counter:
                counter.close()


def _may_use_landlock(thread: int) -> bool:
    status = procfs.status(thread)
    is_admin = _has_capability(status.get("CapEff", "0"), _CAP_SYS_ADMIN)
    return is_admin or status.get("NoNewPrivs") == "1"


def _has_capability(mask: str, number: int) -> bool:
    return bool(int(mask, 16) >> number & 1)
