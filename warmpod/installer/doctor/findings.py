"""What a check found. A check returns what it saw, or raises with the fix."""

import subprocess
from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

import msgspec

from warmpod.api.errors import WarmpodError, printable

_TIMEOUT = 300


class Verdict(Enum):
    OK = "ok"
    WARN = "warn"
    FAIL = "fail"


class CheckResult(msgspec.Struct, frozen=True):
    check: str
    verdict: Verdict
    detail: str
    fix: str | None = None


class Concern(WarmpodError):
    """A problem that is reported as a warning, because warmpod works in spite of it."""


class Check(NamedTuple):
    name: str
    look: Callable[[], str]

    def run(self) -> CheckResult:
        try:
            return CheckResult(self.name, Verdict.OK, self.look())
        except WarmpodError as error:
            verdict = Verdict.WARN if isinstance(error, Concern) else Verdict.FAIL
            return CheckResult(self.name, verdict, error.detail, error.hint or None)
        except OSError as error:
            fix = "Check that file, and that root has all its capabilities here."
            return CheckResult(self.name, Verdict.FAIL, printable(str(error)), fix)


def output_of(*command: str, fix: str) -> str:
    """The first line of the command's output. A failure raises with its last line of errors."""
    try:
        done = subprocess.run(
            command, input="", capture_output=True, text=True, errors="replace", timeout=_TIMEOUT
        )
    except FileNotFoundError:
        raise WarmpodError(f"{printable(command[0])} is not installed", fix) from None
    except subprocess.TimeoutExpired:
        raise WarmpodError(f"it did not finish within {_TIMEOUT} s", fix) from None
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise WarmpodError(printable(cause), fix)
    return printable(done.stdout.partition("\n")[0])
