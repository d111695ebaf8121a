"""Hide the kernel features that CRIU cannot save, and that libraries can do without.

Told that the kernel has no io_uring, they use epoll. Told that it has no Multipath TCP, as Go asks
for every listener, they use TCP. Told that it has no SO_ZEROCOPY, gRPC copies.
"""

import errno
import os
from collections.abc import Iterator
from typing import Any

SeccompRule = dict[str, Any]

_IO_URING = ["io_uring_setup", "io_uring_enter", "io_uring_register"]
# A call, its error, and the values of its arguments, by their index.
_MPTCP = "socket", errno.EPROTONOSUPPORT, {2: 262}
_ZEROCOPY = "setsockopt", errno.ENOPROTOOPT, {1: 1, 2: 60}
_ARCHITECTURES = {
    "x86_64": ["SCMP_ARCH_X86_64", "SCMP_ARCH_X86", "SCMP_ARCH_X32"],
    "aarch64": ["SCMP_ARCH_AARCH64", "SCMP_ARCH_ARM"],
}


def for_snapshot(linux: dict[str, Any]) -> dict[str, Any]:
    """The profile allows nothing that the container's own does not."""
    profile = linux.get("seccomp") or {
        "defaultAction": "SCMP_ACT_ALLOW",
        "architectures": _ARCHITECTURES.get(os.uname().machine, []),
    }
    rules = [*_without(profile.get("syscalls") or [], _IO_URING), _refusal(_IO_URING, errno.ENOSYS)]
    return {**profile, "syscalls": _refusing(_refusing(rules, *_MPTCP), *_ZEROCOPY)}


def _refusing(
    rules: list[SeccompRule], call: str, code: int, arguments: dict[int, int]
) -> list[SeccompRule]:
    own = [rule for rule in rules if call in rule["names"]]
    for rule in own:
        tested = [*arguments, *(condition["index"] for condition in rule.get("args") or [])]
        # Given two conditions on one argument, runc applies the rule if any one condition holds.
        if len(set(tested)) < len(tested):
            return rules
    narrowed = (
        {**rule, "names": [call], "args": [*(rule.get("args") or []), _condition(*pair, "NE")]}
        for rule in own
        for pair in arguments.items()
    )
    equal = [_condition(*pair, "EQ") for pair in arguments.items()]
    return [*_without(rules, [call]), *narrowed, {**_refusal([call], code), "args": equal}]


def _without(rules: list[SeccompRule], calls: list[str]) -> Iterator[SeccompRule]:
    for rule in rules:
        if names := [name for name in rule["names"] if name not in calls]:
            yield {**rule, "names": names}


def _refusal(calls: list[str], code: int) -> SeccompRule:
    return {"names": calls, "action": "SCMP_ACT_ERRNO", "errnoRet": code}


def _condition(index: int, value: int, comparison: str) -> dict[str, Any]:
    return {"index": index, "value": value, "op": f"SCMP_CMP_{comparison}"}
