"""python -m tests.workloads_page: write the survey's tables into docs/workloads.md."""

import re
from pathlib import Path

from warmpod.api.units import format_size
from warmpod.shim.survey import known
from warmpod.snapshot.hazards import KINDS

PAGE = Path(__file__).parents[1] / "docs/workloads.md"


def listed(names):
    return ", ".join(f"`{name}`" for name in names)


def options(*tables):
    return listed(name for table in tables for level in table.values() for name in level.values())


def survives():
    anonymous = listed(name.strip("[]") for name in known.ANONYMOUS_FILES)
    devices = ", ".join(dict.fromkeys(known.DEVICES.values()))
    rows = {
        "Descriptors": "Files and directories on the container's mounts, deleted files up to"
        f" {format_size(known.LARGEST_DELETED_FILE)}, memfds, pipes, {devices}, {anonymous}",
        "Sockets": f"Unix, netlink, raw, {', '.join(known.IP_PROTOCOLS.values())}",
        "Socket options": "Those that CRIU saves. warmpod sets these again: "
        + options(known.REPAIRED_OPTIONS, known.UNCONNECTED_OPTIONS)
        + f". These are `unknown-state`: {options(known.LOST_OPTIONS)},"
        " and `SO_ZEROCOPY` on a UDP socket or on a connection within the container.",
        "Mappings": "Anonymous memory and regular files, with these flags in `/proc/PID/smaps`: "
        + listed(sorted(known.MAPPING_FLAGS)),
        "Threads": "Credentials, limits, signals, timers and scheduling policy. warmpod sets the"
        f" CPU affinity, the I/O priority, {listed(known.THREAD_FILES)} again.",
    }
    return [
        "| State | Known to survive |",
        "|---|---|",
        *(f"| {a} | {b} |" for a, b in rows.items()),
    ]


def kinds():
    ordered = sorted(KINDS.items(), key=lambda row: list(type(row[1].grade)).index(row[1].grade))
    rows = (f"| `{name}` | {k.grade.value} | {k.meaning} | {k.fix} |" for name, k in ordered)
    return ["| Kind | Grade | Meaning | Fix |", "|---|---|---|---|", *rows]


def current(text):
    for rows in (survives(), kinds()):
        table = re.compile(rf"^{re.escape(rows[0])}\n(\|.*\n)*", re.MULTILINE)
        text, count = table.subn(lambda _, rows=rows: "\n".join(rows) + "\n", text)
        assert count == 1, f"the page needs one table that begins {rows[0]}"
    return text


if __name__ == "__main__":
    PAGE.write_text(current(PAGE.read_text()))
