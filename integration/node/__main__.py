"""python -m integration.node up | down"""

import os
import shutil
import subprocess
import sys

from integration.node import cgroups, lifecycle, paths, second


def _remove_workers_nodes():
    """A parallel run that was interrupted leaves them."""
    for folder in () if paths.SUFFIX else paths.CACHE.glob("node-*"):
        variables = os.environ | {"PYTEST_XDIST_WORKER": folder.name.removeprefix("node-")}
        subprocess.run([sys.executable, "-m", __package__, "down"], env=variables, check=True)


def main():
    if sys.argv[1:2] not in (["up"], ["down"]):
        sys.exit(f"usage: {__doc__}")
    with lifecycle.exclusive():
        if sys.argv[1] == "down":
            second.run("down")
            lifecycle.down()
            _remove_workers_nodes()
        elif not cgroups.needs_delegation():
            lifecycle.up()
        elif shutil.which("systemd-run") and "--delegated" not in sys.argv:
            scope = ["systemd-run", "--quiet", "--scope", "--collect", "--property=Delegate=yes"]
            os.execvp(scope[0], [*scope, sys.executable, "-m", __package__, "up", "--delegated"])
        else:
            sys.exit(
                "This cgroup holds other processes, so it cannot give controllers to the node. "
                "Run the command alone in a cgroup that has cpu, cpuset, memory and pids."
            )


main()
