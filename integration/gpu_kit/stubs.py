"""Switch off a part of the shim that the kernel cannot serve, so that the rest can be tested.

None of these parts touches the GPU or the snapshot's memory. A stage that needs a stub is recorded
as not allowed, whatever its steps then show.
"""

import os
import sysconfig
from pathlib import Path

_VARIABLE = "WARMPOD_KIT_STUBS"


def _no_nftables():
    from warmpod.shim.net import nft

    class Table:
        name = ""

        def _ignore(self, *_):
            return ""

        def ports(self, _name):
            return set()

        def __init__(self, _network, _purpose=""):
            self.create = self.run = self.close = self._ignore

    nft.Table = Table


def _no_fanotify():
    from warmpod.linux import syscalls

    real = syscalls.call
    # An eventfd that nobody writes to reads as a queue with no events.
    answers = {"fanotify_init": lambda: os.eventfd(0, os.EFD_NONBLOCK), "fanotify_mark": lambda: 0}
    syscalls.call = lambda name, *more: answers[name]() if name in answers else real(name, *more)


def _no_memory_cgroup():
    from warmpod.linux import cgroups, memory_limits

    cgroups.memory = lambda _: 0
    memory_limits.room = cgroups.share_memory_of = lambda _: None


STUBS = {"nftables": _no_nftables, "fanotify": _no_fanotify, "memory-cgroup": _no_memory_cgroup}


def install(run, names):
    """For each shim that this process starts from now on."""
    if lacking := [name for name in names if name in run.obstacles]:
        os.environ[_VARIABLE] = " ".join(lacking)
        hook = f"import {__name__}; {__name__}.apply()\n"
        # After kit.pth, in the order of the alphabet.
        Path(sysconfig.get_path("purelib"), "stubs.pth").write_text(hook)
    for name in lacking:
        run.note_missing(f"with {name}", f"the other steps run without it: {run.obstacles[name]}")


def apply():
    for name in os.environ.get(_VARIABLE, "").split():
        STUBS[name]()
