"""Write the weights that every later stage loads, as large as the machine has room for."""

import importlib.machinery
import importlib.util
import os
import shutil

from integration.gpu_kit import record, servers, steps
from integration.gpu_kit.steps import output_of
from warmpod.linux import memory_limits

# Enough for each of 16 loader threads to have work.
_REHEARSED, _LEAST = 256 << 20, 16 << 20
# Everything is in RAM: the weights, a donor's copy, its dump and its packs, or two replicas'.
_COPIES = 6
# Of the stage's time, for the plain workload should the one in torch fail.
_KEPT_BACK = 15


def stage(run):
    options = run.machine["options"]
    usual = _REHEARSED if run.is_rehearsal else record.TARGET_BYTES
    wanted = max(_LEAST, int(options["gibibytes"] * 2**30)) if options["gibibytes"] else usual
    size = wanted if options["gibibytes"] else min(wanted, _room(run))
    run.facts(machine={"parts": servers.PARTS})
    model = ""
    if options["torch"] or not run.is_rehearsal:
        with run.step("layers", run.left - _KEPT_BACK):
            run.facts(machine={"compiles_bytecode": _lacks_bytecode(run)})
            model = _made(run, "layers", size)
        if not model:
            with run.step("layers, without the optional parts", run.left - _KEPT_BACK):
                run.facts(machine={"parts": []})
                model = _made(run, "layers", size)
    # A fake GPU cannot run torch. On a real one, plain bytes still test the rest.
    if not model:
        with run.step("plain", run.left):
            model = _made(run, "plain", size)
    weights = sum(path.stat().st_size for path in run.work.model.iterdir())
    run.facts(machine={"model": model, "weights": weights, "wanted_weights": wanted})
    if size < wanted:
        run.note_missing("the whole size", f"the machine has room for only {size / 1e9:.2f} GB")


def _made(run, name, size):
    run.work.model.mkdir(exist_ok=True)
    command = servers.command(run, run.work.workload, run.work.model, "make", name, size)
    variables = servers.variables(run, run.work.workload)
    if run.machine.get("compiles_bytecode"):
        del variables["PYTHONDONTWRITEBYTECODE"]
    print(output_of(*command, env=variables))
    return name


def _room(run):
    machine = run.machine
    rooms = [machine.get("available_memory"), shutil.disk_usage(run.work.top).free]
    if "memory-cgroup" not in run.obstacles:
        rooms.append(memory_limits.room(os.getpid()))
    limits = [room // _COPIES for room in rooms if room]
    # Two copies run at once, each with its cache and its context.
    if free := machine.get("free_gpu_memory"):
        limits.append(free // 3)
    return max(_LEAST, min(limits))


def _lacks_bytecode(run):
    """uv installs none. Each cold start would then compile torch, and flatter every restore."""
    torch = importlib.machinery.PathFinder.find_spec("torch", run.machine["python_paths"])
    return bool(torch) and not os.path.exists(importlib.util.cache_from_source(torch.origin))


if __name__ == "__main__":
    steps.run(stage)
