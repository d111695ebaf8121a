"""Stops warmpod's processes at a step, or breaks one of their functions. Runs inside the node.

A .pth file loads this into each of them. Nothing in the product knows of it.
"""

import contextlib
import functools
import importlib.abc
import importlib.machinery
import json
import os
import signal
import sys
import threading
import time

FOLDER = "/run/faults"
# The names that warmpod.lifecycle.steps announces, by the process that does the work.
CAPTURE = [
    "wait-ready",
    "rehearse",
    "gpu-checkpoint",
    "freeze",
    "dump",
    "dump-pages",
    "save-files",
    "gpu-resume",
    "pack",
    "publish",
]
PUSH = ["push-blob", "push-ref"]
PULL = ["pull-blob", "pull-manifest"]
RESTORE = [
    "restore-files",
    "restore-processes",
    "restore-memory",
    "restore-gpu",
    "restore-hooks",
    "committed",
]
SLEEP = ["sleep-begin", "sleep-gpu", "sleep-save"]
WAKE = ["asleep", "wake-memory", "take-turn", "wake-gpu"]
STEPS = CAPTURE + PUSH + PULL + RESTORE
# The proxy's part in a pod's life, which raises while /run/faults/bug names it.
BUGS = [
    "warmpod.api.annotations:parse",
    "warmpod.cri_proxy.serving.handlers:routed",
    "warmpod.cri_proxy.serving.handlers:_rename",
    "warmpod.cri_proxy.planning.create_record:of",
    "warmpod.cri_proxy.planning.describe:cold",
    "warmpod.cri_proxy.planning.describe:for_capture",
    "warmpod.cri_proxy.planning.catalog:Catalog.choose",
    "warmpod.cri_proxy.planning.restore_queue:RestoreQueue.turn",
    "warmpod.cri_proxy.supervision.reports:Reports.flush",
    "warmpod.lifecycle.state_dir:StateDir.read_state",
    "warmpod.cri_proxy.status.reporter:Reporter.report",
    "warmpod.cri_proxy.supervision.registry:Supervisors.for_start",
    "warmpod.shim.oci.spec:original",
]
_OWN_PIDS = "/proc/self/ns/pid"
_transfer, _worker = {}, {}


def _read(path):
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except (FileNotFoundError, ProcessLookupError):
        return ""


def _folder():
    return _worker["folder"]


def _whose():
    """The upload of a save is known by its namespace, and any other transfer by its container."""
    if "warmpod.shim" in sys.orig_argv[:4]:
        return json.loads(_read(f"{_folder()}/origin.json"))["pod"]["name"]
    return _transfer.get("namespace") or _transfer.get("container", "")


def _pause(arguments):
    order = f"{FOLDER}/stop-{(who := _whose())}"
    if _read(order) != (step := arguments[0].value):
        return
    if step == "restore-processes":
        # CRIU writes this file last. As a pipe, it keeps CRIU from finishing before it is stopped.
        os.mkfifo(f"{_folder()}/criu/stats-restore")
        threading.Thread(target=_stop_criu_half_way, args=(order, who), daemon=True).start()
    else:
        _hold(order, who)


def _hold(order, who):
    with open(draft := f"{FOLDER}/{threading.get_native_id()}", "w") as file:
        file.write(str(os.getpid()))
    os.rename(draft, f"{FOLDER}/at-{who}")
    while os.path.exists(order):
        time.sleep(0.02)


def _stop_criu_half_way(order, who):
    """Once it has made its first process."""
    folder = _folder()
    while "Forking task" not in _read(f"{folder}/criu/restore.log"):
        time.sleep(0.001)
    (group,) = (int(n.partition(".")[2]) for n in os.listdir(folder) if n.startswith("runc-group."))
    _signal_criu(group, signal.SIGSTOP)
    _hold(order, who)
    os.open(f"{folder}/criu/stats-restore", os.O_RDONLY | os.O_NONBLOCK)
    _signal_criu(group, signal.SIGCONT)


def _signal_criu(group, number):
    """CRIU hangs if either signal reaches the process that it has made, so that one is left out."""
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(ProcessLookupError, FileNotFoundError):
            if os.getpgid(pid) == group and os.path.samefile(f"/proc/{pid}/ns/pid", _OWN_PIDS):
                os.kill(pid, number)


def _fail(target, _arguments):
    if _read(f"{FOLDER}/bug") == target:
        open(f"{FOLDER}/bitten", "w").close()
        raise ZeroDivisionError("a planted bug")


_PATCHES = [
    ("warmpod.lifecycle.steps:begin", _pause),
    *((target, functools.partial(_fail, target)) for target in BUGS),
    ("warmpod.lifecycle.roster:join", lambda arguments: _worker.update(folder=arguments[0].path)),
    ("warmpod.transfer.saves:send", lambda arguments: _transfer.update(namespace=arguments[1])),
    ("warmpod.snapshot.ondisk:load", lambda arguments: _transfer.update(container=arguments[2])),
    (
        "warmpod.store.local:Store.with_id",
        lambda arguments: _transfer.update(container=arguments[2]),
    ),
]


def _patch(module, name, before):
    *owners, last = name.split(".")
    owner = functools.reduce(getattr, owners, module)
    original = getattr(owner, last)

    def patched(*arguments, **options):
        before(arguments)
        return original(*arguments, **options)

    setattr(owner, last, patched)


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        own = [(t.partition(":")[2], act) for t, act in _PATCHES if t.partition(":")[0] == name]
        if not own:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            for function, before in own:
                _patch(module, function, before)

        spec.loader.exec_module = execute_and_patch
        return spec


if __name__ == "breakpoints":
    sys.meta_path.insert(0, _Finder())
