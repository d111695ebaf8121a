"""Write the weights that every later rung loads, as large as the machine has room for."""

import importlib.machinery
import importlib.util
import os
import shutil

from integration.gpu_kit import servers, steps
from integration.gpu_kit.steps import output_of
from warmpod.linux import cgroups

_USUAL, _REHEARSED, _LEAST = 8 << 30, 64 << 20, 16 << 20
# Each answer of the plain workload reads all of its bytes back.
_MOST_PLAIN = 1 << 30
# Everything is in RAM: the weights, a donor's copy, its dump and its packs, or two replicas'.
_COPIES = 6
# Of the rung's time, for the plain workload should the transformer fail.
_KEPT_BACK = 15


def rung(run):
    options, size = run.machine["options"], _size(run)
    wants_torch = options["torch"] or not run.is_rehearsal
    engines = []
    if wants_torch:
        with run.step("transformer", run.left - _KEPT_BACK):
            run.facts(machine={"compiles_bytecode": _lacks_bytecode(run)})
            engines.append(_made(run, "transformer", size))
    # A fake GPU cannot run torch. On a real one, plain bytes still test the rest.
    if run.is_rehearsal or not engines:
        with run.step("plain", _KEPT_BACK):
            if not engines:
                shutil.rmtree(run.work.model, ignore_errors=True)
            engines.append(_made(run, "plain", min(size, _MOST_PLAIN)))
    weights = sum(path.stat().st_size for path in run.work.model.rglob("*"))
    run.facts(machine={"engines": engines, "weights": weights})


def _made(run, engine, size):
    run.work.model.mkdir(exist_ok=True)
    command = servers.command(run, run.work.workload, run.work.model, "make", engine, size)
    variables = servers.variables(run, run.work.workload)
    if run.machine.get("compiles_bytecode"):
        del variables["PYTHONDONTWRITEBYTECODE"]
    print(output_of(*command, env=variables))
    return engine


def _size(run):
    machine = run.machine
    if asked := machine["options"]["gibibytes"]:
        return max(_LEAST, int(asked * 2**30))
    limits = [_REHEARSED if run.is_rehearsal else _USUAL]
    rooms = [machine.get("available_memory"), shutil.disk_usage(run.work.top).free]
    if "memory-cgroup" not in run.obstacles:
        rooms.append(cgroups.memory_room(os.getpid()))
    limits += [room // _COPIES for room in rooms if room]
    if free := machine.get("free_gpu_memory"):
        limits.append(free // 4)
    return max(_LEAST, min(limits))


def _lacks_bytecode(run):
    """uv installs none. Each cold start would then compile torch, and flatter every restore."""
    torch = importlib.machinery.PathFinder.find_spec("torch", run.machine["python_paths"])
    return bool(torch) and not os.path.exists(importlib.util.cache_from_source(torch.origin))


if __name__ == "__main__":
    steps.run(rung)
