"""Measure, join and empty a container's cgroup."""

import os
import signal
import time
from contextlib import suppress

from warmpod.linux import atomicfile, mounts
from warmpod.linux.oci import Spec, namespace

_ROOT = "/sys/fs/cgroup"
_EMPTYING = 5


def is_v1() -> bool:
    return not os.path.exists(f"{_ROOT}/cgroup.controllers")


def memory(pid: int) -> int:
    """The bytes in the process's cgroup that the kernel cannot drop, and a dump must write."""
    return held(_memory_folder(pid))


def memory_folders(pid: int) -> list[str]:
    """The process's memory cgroup, and each one above it."""
    return _upwards(_memory_folder(pid))


def _upwards(folder: str) -> list[str]:
    return [folder, *_upwards(os.path.dirname(folder))] if folder.startswith(_ROOT) else []


def oom_kills(pid: int) -> int:
    """How many processes of that cgroup the kernel has killed for want of memory."""
    name = "memory.oom_control" if is_v1() else "memory.events"
    return _oom_kills_in(f"{_memory_folder(pid)}/{name}")


def oom_kills_on_node() -> int:
    return _oom_kills_in("/proc/vmstat")


def _oom_kills_in(path: str) -> int:
    return int(dict(map(str.split, atomicfile.read_text(path).splitlines())).get("oom_kill", 0))


def unified(pid: int, container_id: str) -> str:
    """The container's own cgroup v2, relative to /sys/fs/cgroup. Empty if it has none."""
    rows = atomicfile.read_text(f"/proc/{pid}/cgroup").splitlines()
    path = next((row.removeprefix("0::") for row in rows if row.startswith("0::")), "")
    # A node with cgroup v1 has that hierarchy in a folder of its own.
    return f"{'unified' * is_v1()}{path}".lstrip("/") if container_id in path else ""


def members(pid: int) -> set[int]:
    """The processes in the cgroup of `pid`."""
    return set(map(int, atomicfile.read_text(f"{_memory_folder(pid)}/cgroup.procs").split())) - {0}


def share_memory_of(pid: int) -> None:
    """Join the memory cgroup of `pid`. On cgroup v2 its CPU limit then applies too."""
    with open(f"{_memory_folder(pid)}/cgroup.procs", "w") as members:
        members.write(str(os.getpid()))


def join_all_of(member: int, pid: int) -> None:
    """Move `pid` into every cgroup of `member`."""
    for line in atomicfile.read_text(f"/proc/{member}/cgroup").splitlines():
        _, names, path = line.split(":", 2)
        hierarchy = names.removeprefix("name=") or "unified" * is_v1()
        # A node need not mount every hierarchy.
        with suppress(FileNotFoundError), open(f"{_ROOT}/{hierarchy}{path}/cgroup.procs", "w") as f:
            f.write(str(pid))


def empty(spec: Spec, container_id: str) -> None:
    """Kill whatever is in the container's cgroup, and wait a while for it to go."""
    own, deadline = folder(spec["linux"]["cgroupsPath"]), time.monotonic() + _EMPTYING
    # Only a cgroup that is named after the container is its alone.
    for top in (_ROOT, f"{_ROOT}/memory") if container_id in os.path.basename(own) else ():
        with suppress(FileNotFoundError):
            while time.monotonic() < deadline and (
                members := atomicfile.read_text(f"{top}{own}/cgroup.procs").split()
            ):
                # 0 is a process outside this PID namespace, but means something else to kill.
                for pid in set(map(int, members)) - {0, os.getpid()}:
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                time.sleep(0.005)


def cpus(pid: int) -> set[int]:
    """The CPUs that the process's cgroup may use."""
    names = "cpuset.cpus.effective", "cpuset.effective_cpus"
    files = (f"{folder}/{name}" for folder in _upwards(_folder_of(pid, "cpuset")) for name in names)
    path = next(filter(os.path.exists, files), "/sys/devices/system/cpu/online")
    spans = (span.split("-") for span in atomicfile.read_text(path).split(","))
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def _memory_folder(pid: int) -> str:
    return _folder_of(pid, "memory")


def _folder_of(pid: int, controller: str) -> str:
    lines = atomicfile.read_text(f"/proc/{pid}/cgroup").splitlines()
    paths = {names: path for _, names, path in (line.split(":", 2) for line in lines)}
    own = f"/{controller}{paths[controller]}" if controller in paths else paths.get("", "")
    return os.path.normpath(_ROOT + own)


def held(folder: str) -> int:
    counters = dict(map(str.split, atomicfile.read_text(f"{folder}/memory.stat").splitlines()))
    wanted = ("total_rss", "total_shmem") if "total_rss" in counters else ("anon", "shmem")
    return sum(int(counters[name]) for name in wanted)


def with_own_mounts(spec: Spec) -> Spec:
    """On cgroup v1, `runc restore` would show a container runc's cgroups in place of its own."""
    if namespace(spec, "cgroup") is not None or not is_v1():
        return spec
    table = reversed(list(mounts.newest_first()))
    hierarchies = [m.path for m in table if m.filesystem == "cgroup" and m.path.startswith(_ROOT)]
    own = folder(spec["linux"]["cgroupsPath"])
    replaced = []
    for mount in spec["mounts"]:
        if mount.get("type") != "cgroup":
            replaced.append(mount)
            continue
        replaced.append({**mount, "type": "tmpfs", "source": "tmpfs"})
        for top in hierarchies:
            place = os.path.join(mount["destination"], os.path.basename(top))
            options = ["rbind", *mount.get("options", [])]
            replaced.append(
                {"destination": place, "type": "bind", "source": top + own, "options": options}
            )
    return {**spec, "mounts": replaced}


def remove_cruns_own(spec: Spec) -> None:
    """Remove the child cgroup that a failed `crun restore` leaves, which would fail `create`."""
    # Imported here, because a restore does not need it.
    import glob

    child = glob.escape(f"{folder(spec['linux']['cgroupsPath'])}/.proxy-crun")
    for path in (*glob.glob(f"{_ROOT}{child}"), *glob.glob(f"{_ROOT}/*{child}")):
        # With its parent, because a removed child goes on counting for a moment. systemd may be
        # removing both, and one hierarchy may have two names.
        with suppress(OSError):
            os.rmdir(path)
            os.rmdir(os.path.dirname(path))


def folder(cgroups_path: str) -> str:
    """systemd's form is SLICE:PREFIX:NAME, and a slice named a-b lies in one named a."""
    if cgroups_path.startswith("/"):
        return cgroups_path
    parent, prefix, name = cgroups_path.split(":")
    words = parent.removesuffix(".slice").split("-")
    slices = ("-".join(words[: index + 1]) + ".slice" for index in range(len(words)))
    return f"/{'/'.join(slices)}/{prefix}-{name}.scope"
