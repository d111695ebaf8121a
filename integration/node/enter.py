"""Run a command inside the running node. Standard library only, so that it starts fast."""

import json
import os
import shutil
import sys
from pathlib import Path

from integration.node import cgroups, paths


def start_time(pid):
    """With the pid, this names one process for good. None once it has exited."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if fields[0] == "Z" else fields[19]


def read_record():
    return json.loads(paths.RECORD.read_text()) if paths.RECORD.exists() else None


def is_running(record):
    return bool(record and record.get("pid") and start_time(record["pid"]) == record["started"])


def main():
    if len(sys.argv) < 2:
        sys.exit("usage: integration/node-exec COMMAND [ARGUMENT...]")
    record = read_record()
    if not is_running(record):
        sys.exit("The node is not running. Start it with: make node-up")
    cgroups.join(f"{folder}/init" if cgroups.is_v2() else folder for folder in record["cgroups"])
    # A descriptor from outside the node's mount namespace would break a dump.
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    namespaces = ["--mount", "--net", "--pid", "--uts", "--ipc", "--cgroup"]
    argv = ["nsenter", f"--target={record['pid']}", *namespaces, "--", *sys.argv[1:]]
    environment = {**paths.INSIDE_ENV, "TERM": os.environ.get("TERM", "dumb")}
    os.execve(shutil.which("nsenter"), argv, environment)
