"""Errors that reach a person."""

import errno
from collections.abc import Sequence

from warmpod.api.events import ADVICE, Event, Outcome, Reason


class WarmpodError(Exception):
    """What went wrong, and what to do about it."""

    def __init__(self, detail: str, hint: str = "") -> None:
        super().__init__(f"{detail}. {hint}".rstrip())
        self.detail = detail
        self.hint = hint


class SnapshotError(WarmpodError):
    """A restore or a capture cannot go on. The container runs cold."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(detail, ADVICE[reason])
        self.reason = reason

    def outcome(self, event: Event, snapshot: str | None = None) -> Outcome:
        return Outcome(event, self.detail, self.reason, snapshot)


class Overdue(SnapshotError):
    """Time ran out. The same step might have worked on a less busy node."""


def as_snapshot_error(error: BaseException) -> SnapshotError:
    """For the places that turn any failure into a cold start."""
    if isinstance(error, SnapshotError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return SnapshotError(Reason.DISK_FULL, "the disk filled up")
    return SnapshotError(Reason.INTERNAL_ERROR, f"{type(error).__name__}: {printable(str(error))}")


def printable(text: str, limit: int = 400) -> str:
    """Make a user's text safe for one line of a log, an event or a terminal."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:limit])
    return shown if len(text) <= limit else f"{shown}..."


def quoted(text: str) -> str:
    return f"'{printable(text, 200)}'"


def first_few(items: Sequence[str], limit: int) -> str:
    more = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + more
