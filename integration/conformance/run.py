"""Run the table's cases on this machine's driver, and judge each."""

import importlib.util
import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from integration.conformance import table
from integration.conformance.actions import CALLS, Actions, Machine
from integration.conformance.child import Child
from integration.gpu_kit import observe
from warmpod.api.errors import SnapshotError
from warmpod.api.settings import Settings
from warmpod.gpu import job, libraries, support
from warmpod.gpu.client import Driver

PASSED, FAILED, SKIPPED, OBSERVED = "passed", "failed", "skipped", "observed"
NEW_PROTOCOL = 590


def examine(driver_root, is_fake):
    """Raises SnapshotError where there is no driver."""
    found = libraries.find(driver_root)
    # No helper listens there, so each question starts one.
    settings = Settings().changed(run_dir=os.devnull, gpu_driver_root=driver_root, gpu_timeout=30)
    with Driver(settings) as driver:
        own = [device for device in driver.inventory().devices if os.path.exists(device.gpu.device)]
    probe = Child("subject.py", found.cuda, found.nvml, "init")
    gpus = tuple(device.gpu for device in own) if probe.answer(90)["cuInit"] == 0 else ()
    probe.end()
    return Machine(found, settings, gpus, all(device.is_persistent for device in own), is_fake)


def outcome(machine, case, other_libcuda):
    """One line of the record."""
    line = {"case": case.name, "driver": machine.libraries.version, "steps": []}
    pair = _libcudas(machine.libraries, case, other_libcuda)
    if why := _obstacle(machine, case, pair):
        return {**line, "verdict": SKIPPED, "why": why}
    try:
        with Actions(machine, case, pair) as actions:
            actions.start()
            line["before"] = _seen(actions)
            for step in case.steps:
                line["steps"].append(done := _take(actions, step))
                if done["result"] == table.HANGS != step.result:
                    break
    except (OSError, SnapshotError, subprocess.TimeoutExpired) as error:
        line["why"] = f"{type(error).__name__}: {error}"
    wrong = [step for step in line["steps"] if "expected" in step]
    if not wrong and "why" not in line:
        return {**line, "verdict": PASSED}
    may_differ = not case.is_known and machine.gpus and not machine.is_fake
    return {**line, "verdict": OBSERVED if may_differ else FAILED}


def _libcudas(own, case, other):
    """The subject's and the caller's, or None if there is no such pair."""
    if not case.caller:
        return own.cuda, own.cuda
    if not other:
        return None
    releases = {support.release(libraries.version_in(path)): path for path in (own.cuda, other)}
    if not min(releases) < NEW_PROTOCOL <= max(releases):
        return None
    older, newer = releases[min(releases)], releases[max(releases)]
    return (newer, older) if case.caller == "older" else (older, newer)


def _obstacle(machine, case, pair):
    version, first, last = machine.libraries.version, *case.releases
    if case.needs == (table.NO_GPU if machine.gpus else table.GPU):
        return f"it needs {case.needs}"
    if case.needs == table.GPU and len(machine.gpus) < case.gpus:
        return f"it needs {case.gpus} GPUs"
    if not first <= support.release(version) < last:
        return f"it is not for driver {version}"
    if pair is None:
        return f"it needs a second libcuda, on the other side of release {NEW_PROTOCOL}"
    if "torch" in case.subject and (machine.is_fake or not importlib.util.find_spec("torch")):
        return "it needs PyTorch and a real GPU"
    if "job" in case.subject and not job.is_possible(version, machine.settings.gpu.driver_root):
        return f"it needs {job.PROGRAM}"
    return ""


def _take(actions, step):
    started = time.monotonic()
    result = actions.do(step)
    done = {"action": step.action, "result": result, **actions.details}
    done["seconds"] = round(time.monotonic() - started, 4)
    if step.state and result != table.HANGS:
        done["state"] = actions.state()
    # False equals 0, and must not pass for it.
    is_right = step.result == table.ANY or repr(result) == repr(step.result)
    if not is_right or done.get("state") != step.state:
        done["expected"] = {"result": step.result, "state": step.state}
    if step.action.split()[0] in CALLS.keys() - {"find", "state"} and result == 0:
        done["after"] = _seen(actions)
    return done


def _seen(actions):
    seen = {"nvml": [device.processes for device in actions.inventory().devices if device.used]}
    with suppress(OSError):
        seen["process"] = observe.process(actions.pids[0])
    # The subject and the caller share this cgroup. The kit tells who pays for the copy.
    meminfo = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return seen | {name: meminfo[name].strip() for name in ("MemAvailable", "Shmem")}
