"""Test warmpod on this machine's GPU, within 9 minutes, and write the results to OUTDIR."""

import argparse
import json
import os
import platform
import shutil
import signal
import site
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from integration.gpu_kit import cgroups, layout, leftovers, record, rungs, sandbox
from integration.gpu_kit.ladder import Ladder, say
from integration.gpu_kit.stubs import STUBS

# The rest of the 9 minutes is for ending processes that are slow to die.
_RUNGS_END = 510
_HARD_END = 535


def _arguments():
    parser = argparse.ArgumentParser("run", description=__doc__)
    add = parser.add_argument
    add("out", metavar="OUTDIR", type=Path)
    add("--rehearse", action="store_true", help="use the fake driver, and no GPU")
    add("--gibibytes", type=float, metavar="N", help="of weights; 8, or 1/16 in a rehearsal")
    add("--without", action="append", default=[], choices=STUBS, help="act as if it were missing")
    add("--torch", action="store_true", help="rehearse the transformer too, on the CPU")
    add("--fault", metavar="NAME", help="break the fake driver, as with restore-fails")
    add("--new-driver", action="store_true", help="rehearse a driver with custom storage")
    options = parser.parse_args()
    if (options.torch or options.fault or options.new_driver) and not options.rehearse:
        parser.error("--torch, --fault and --new-driver need --rehearse")
    if (options.out / layout.RECORD).exists():
        parser.error(f"{options.out} holds the record of an earlier run; name another folder")
    return options


def main(kit):
    started, kit, options = time.monotonic(), Path(kit), _arguments()
    # Should this process itself block, the kernel ends it. The record is whole at any moment.
    signal.alarm(_HARD_END)
    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    leftovers.adopt_orphans()
    obstacles = dict.fromkeys(options.without, "--without asked for that")
    top, folders = _isolate(options.rehearse, [kit, out, Path(sys.prefix)], obstacles)
    work = _prepared(layout.Work(top), options.rehearse)
    steps = rungs.of(kit, work)
    about = json.loads((kit / layout.ABOUT).read_text())
    results = record.Record(out / layout.RECORD, options.rehearse, about, [s.name for s in steps])
    given = {"out": str(out), "cgroups": folders, "obstacles": obstacles, **_python()}
    given["options"] = {
        name: getattr(options, name) for name in ("gibibytes", "torch", "fault", "new_driver")
    }
    results.update(machine=given, versions={"python": platform.python_version()})

    def clear():
        alive = leftovers.end_all(lambda: cgroups.thaw(folders))
        cgroups.reset(folders)
        return [f"process {pid}" for pid in alive]

    ladder = Ladder(results, work, out / layout.LOG, clear)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, ladder.interrupt)
    try:
        ladder.climb(steps, started + _RUNGS_END)
    finally:
        left = [*results.data.get("left_behind", []), *cgroups.remove(folders)]
        record.trim(out / layout.CRIU_LOG)
        shutil.rmtree(top, ignore_errors=True)
    results.update(finished=True, left_behind=left, seconds=round(time.monotonic() - started, 1))
    _summarise(results, out)
    return 0 if results.has_passed() else 1


@contextmanager
def _noting(obstacles, name):
    try:
        yield
    except Exception as error:  # noqa: BLE001 - recorded, and the rungs that can still run do
        obstacles[name] = str(error)


def _isolate(is_rehearsal, wanted, obstacles):
    """Returns the work folder and the cgroups. What the kernel refuses goes into `obstacles`."""
    with _noting(obstacles, "network-namespace"):
        sandbox.unshare("net")
    with _noting(obstacles, "mount-namespace"):
        sandbox.unshare("mnt")
        sandbox.own_run(wanted, keeps_driver=not is_rehearsal)
        if is_rehearsal:
            sandbox.own_dev(wanted)
    if refused := obstacles.get("mount-namespace"):
        if is_rehearsal:
            sys.exit(f"A rehearsal needs root, for a /dev of its own: {refused}")
        return tempfile.mkdtemp(prefix=layout.USUAL_WORK.name), {}
    folders = {}
    with _noting(obstacles, "cgroups"):
        folders = cgroups.create()
    if not cgroups.counts_memory(folders):
        obstacles["memory-cgroup"] = "the caller's cgroup gives its children no memory controller"
    return layout.USUAL_WORK, folders


def _prepared(work, is_rehearsal):
    """Also sets the variables that every rung inherits."""
    (home := work.top / "home").mkdir(parents=True)
    libraries = [os.environ.get("LD_LIBRARY_PATH", "")]
    if is_rehearsal:
        libraries.insert(0, str(layout.FAKE_DRIVER))
        os.environ["FAKE_CUINIT_MS"] = "20"
    os.environ.update(
        {layout.WORK_VARIABLE: str(work.top)},
        PATH=f"{work.programs}:{os.environ.get('PATH', os.defpath)}",
        LD_LIBRARY_PATH=":".join(filter(None, libraries)),
        HOME=str(home),
        PYTHONUSERBASE=site.getuserbase(),
        TMPDIR=str(home),
        PYTHONDONTWRITEBYTECODE="1",
        PYTHONUNBUFFERED="1",
    )
    return work


def _python():
    """What a container needs to run this same Python."""
    needed = {sys.prefix, sys.base_prefix, os.path.realpath(sys.executable), *sys.path[1:]}
    return {"python": sys.executable, "python_paths": sorted(filter(os.path.exists, needed))}


def _summarise(results, out):
    say("")
    for rung, step in record.timings(results.data):
        phases = record.described(step["phases"])
        say(f"{rung:13} {step['step']:22} {sum(step['phases'].values()):6.2f} s  {phases}")
    for thing in results.data["left_behind"]:
        say(f"Left behind: {thing}")
    verdict = "Every rung passed" if results.has_passed() else "NOT every rung passed"
    say(f"\n{verdict}, in {results.data['seconds']:.0f} s. See {out / layout.RECORD}")
