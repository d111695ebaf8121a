"""What a process holds of the GPU, and where its memory is."""

import os
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

_AREA = re.compile(r"^([0-9a-f]+)-([0-9a-f]+) (\S+) \S+ \S+ \S+ *(.*)\n((?:[A-Z].*\n)+)", re.M)
_LARGEST = 12
_PEAKS = ("memory.peak", "memory.max_usage_in_bytes")


def process(pid):
    top, descriptors, threads = Path(f"/proc/{pid}"), Counter(), Counter()
    for entry in (top / "fd").iterdir():
        with suppress(OSError):
            descriptors[re.sub(r":\[\d+\]", "", os.readlink(entry))] += 1
    for entry in (top / "task").iterdir():
        with suppress(OSError):
            threads[(entry / "comm").read_text().strip()] += 1
    areas = [_area(*match) for match in _AREA.findall((top / "smaps").read_text())]
    return {
        "descriptors": descriptors,
        "threads": threads,
        "mapped_devices": Counter(a["name"] for a in areas if a["name"].startswith("/dev/")),
        "resident": sum(area["resident"] for area in areas),
        "largest_areas": sorted(areas, key=lambda area: -area["resident"])[:_LARGEST],
    }


def waits(pid):
    """Each thread's name, and where in the kernel it is."""
    found = []
    for entry in Path(f"/proc/{pid}/task").iterdir():
        with suppress(OSError):
            found.append({n: (entry / n).read_text().strip() for n in ("comm", "wchan", "syscall")})
    return found


def _area(start, end, rights, name, details):
    fields = {key: value.strip() for key, value in re.findall(r"(\w+):(.*)", details)}
    return {
        "name": name,
        "rights": rights,
        "size": int(end, 16) - int(start, 16),
        "resident": int(fields.get("Rss", "0").split()[0]) << 10,
        "huge": int(fields.get("AnonHugePages", "0").split()[0]) << 10,
        "flags": fields.get("VmFlags", ""),
    }


def peak_memory(cgroup):
    """Tells whose cgroup paid for the copy of GPU memory. None without a memory controller."""
    places = (Path(f"/sys/fs/cgroup{top}{cgroup}", n) for top in ("", "/memory") for n in _PEAKS)
    return next((int(place.read_text()) for place in places if place.exists()), None)
