"""Stops warmpod's processes at a step, or breaks one of their functions. Runs inside the node.

A .pth file loads this into each of them. Nothing in the product knows of it.
"""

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
# Each step is just before this function is called.
STEPS = {
    "capture-gated": "warmpod.shim.net.readiness:wait",
    "capture-hooks": "warmpod.shim.agents:Agents.rehearse",
    "capture-gpu-locked": "warmpod.gpu.passes:_pass",
    "capture-gpu-parked": "warmpod.shim.oci.runc:Runc.freeze",
    "capture-frozen": "warmpod.shim.pause:Pause.dump",
    "capture-in-criu": "warmpod.shim.memory.page_sink:_Stream._copy",
    "capture-files": "warmpod.shim.fs.files:Files.save",
    "capture-thawed": "warmpod.gpu.passes:unwind",
    "capture-pack": "warmpod.shim.memory.pack:write",
    "publish-rename": "warmpod.store.local:Store.admit",
    "publish-blob": "warmpod.transfer.blobs:Outgoing._made",
    "publish-pointer": "warmpod.transfer.shared:Shared._point",
    "fetch-blob": "warmpod.transfer.blobs:Files.write",
    "fetch-manifest": "warmpod.snapshot.ondisk:write_manifest",
    "restore-files": "warmpod.shim.fs.changes:apply",
    "restore-in-criu": "warmpod.shim.oci.runc:_wait",
    "restore-memory": "warmpod.shim.memory.load:started",
    "restore-gpu": "warmpod.gpu.passes:resume",
    "restore-hooks": "warmpod.shim.hooks:Hooks.resume_replica",
}
# The proxy's part in a pod's life, which raises while /run/faults/bug names it.
BUGS = [
    "warmpod.api.annotations:parse",
    "warmpod.cri_proxy.handlers:twin",
    "warmpod.cri_proxy.handlers:_rename",
    "warmpod.cri_proxy.planning.create_record:of",
    "warmpod.cri_proxy.planning.describe:cold",
    "warmpod.cri_proxy.planning.describe:with_key",
    "warmpod.cri_proxy.planning.catalog:Catalog.choose",
    "warmpod.cri_proxy.restore_queue:RestoreQueue.turn",
    "warmpod.cri_proxy.starts:Starts.follow_up",
    "warmpod.cri_proxy.status.reporter:Reporter.report",
    "warmpod.cri_proxy.intercept:Interceptor._folder",
    "warmpod.shim.oci.spec:original",
]
_courier = {}


def _read(path):
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except (FileNotFoundError, ProcessLookupError):
        return ""


def _whose():
    """A shim works for a pod, and a courier for a container."""
    if "warmpod.shim" in sys.orig_argv[:4]:
        return json.loads(_read(f"{sys.orig_argv[5]}/origin.json"))["pod"]["name"]
    return _courier.get("container", "")


def _stop_criu_half_way(runc):
    """Once it has made its first process. Returns what lets it go on."""
    # CRIU writes this file last. As a pipe, it keeps CRIU from finishing before it is stopped.
    work = runc.args[runc.args.index("--work-path") + 1]
    os.mkfifo(report := f"{work}/stats-restore")
    while "Forking task" not in _read(f"{work}/restore.log"):
        time.sleep(0.001)
    os.killpg(runc.pid, signal.SIGSTOP)

    def go_on():
        os.open(report, os.O_RDONLY | os.O_NONBLOCK)
        os.killpg(runc.pid, signal.SIGCONT)

    return go_on


def _pause(step, arguments):
    order, go_on = f"{FOLDER}/stop-{(who := _whose())}", None
    if _read(order) != step:
        return
    if step == "capture-gpu-locked" and arguments[1].call.name != "CHECKPOINT":
        return
    if step == "restore-in-criu":
        if "restore" not in arguments[0].args:
            return
        go_on = _stop_criu_half_way(arguments[0])
    with open(draft := f"{FOLDER}/{threading.get_native_id()}", "w") as file:
        file.write(str(os.getpid()))
    os.rename(draft, f"{FOLDER}/at-{who}")
    while os.path.exists(order):
        time.sleep(0.02)
    if go_on:
        go_on()


def _fail(target, _arguments):
    if _read(f"{FOLDER}/bug") == target:
        open(f"{FOLDER}/bitten", "w").close()
        raise ZeroDivisionError("a planted bug")


_PATCHES = [
    *((target, functools.partial(_pause, step)) for step, target in STEPS.items()),
    *((target, functools.partial(_fail, target)) for target in BUGS),
    ("warmpod.snapshot.ondisk:load", lambda arguments: _courier.update(container=arguments[2])),
    (
        "warmpod.store.local:Store.with_id",
        lambda arguments: _courier.update(container=arguments[2]),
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
