"""Test warmpod on this machine's GPU, and write the results to OUTDIR.

The default stages end within 9 minutes.
"""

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

from integration.conformance.table import CASES
from integration.gpu_kit import cgroups, layout, leftovers, record, sandbox, stages
from integration.gpu_kit.runner import Runner, say
from integration.gpu_kit.stubs import STUBS

# After the last stage, for ending processes that are slow to die.
_GRACE = 25
_RISKY = [case.name for case in CASES if case.is_risky]


def _arguments():
    parser = argparse.ArgumentParser("run", description=__doc__)
    add = parser.add_argument
    add("out", metavar="OUTDIR", type=Path)
    add("--rehearse", action="store_true", help="use the fake driver, and no GPU")
    add(
        "--stage",
        action="append",
        choices=[*stages.CHOICES, "all"],
        help=f"run only this stage; it may be repeated; the default is {', '.join(stages.DEFAULT)}",
    )
    add(
        "--risky",
        action="append",
        default=[],
        choices=_RISKY,
        metavar="CASE",
        help=f"run a case that may hang the driver, and so stop other users: {'; '.join(_RISKY)}",
    )
    add("--gibibytes", type=float, metavar="N", help="of weights, in place of 16 GB")
    add("--without", action="append", default=[], choices=STUBS, help="act as if it were missing")
    add("--torch", action="store_true", help="rehearse the model in torch too, on the CPU")
    add("--fault", metavar="NAME", help="break the fake driver, as with restore-fails")
    add("--new-driver", action="store_true", help="rehearse a driver with custom storage")
    options = parser.parse_args()
    if (options.torch or options.fault or options.new_driver) and not options.rehearse:
        parser.error("--torch, --fault and --new-driver need --rehearse")
    if (options.out / layout.RECORD).exists():
        parser.error(f"{options.out} holds the record of an earlier run; name another folder")
    chosen = options.stage or (() if options.risky else stages.DEFAULT)
    options.stage = stages.CHOICES if "all" in chosen else chosen
    return options


def main(kit):
    started, kit, options = time.monotonic(), Path(kit), _arguments()
    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    leftovers.adopt_orphans()
    obstacles = dict.fromkeys(options.without, "--without asked for that")
    top, folders = _isolate(options.rehearse, [kit, out, Path(sys.prefix)], obstacles)
    work = _prepared(layout.Work(top), options.rehearse)
    steps = stages.of(kit, work, options.stage, options.risky)
    limit = sum(stage.seconds for stage in steps) + _GRACE
    say(f"Stages: {', '.join(stage.name for stage in steps)}. They end within {limit} s.")
    # Should this process itself block, the kernel ends it. The record is whole at any moment.
    signal.alarm(limit)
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

    runner = Runner(results, work, out / layout.LOG, clear)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, runner.interrupt)
    try:
        runner.run_all(steps)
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
    except Exception as error:  # noqa: BLE001 - recorded, and the stages that can still run do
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
    """Also sets the variables that every stage inherits."""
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
    for stage, step in record.timings(results.data):
        phases = record.described(step["phases"])
        say(f"{stage:9} {step['step']:26} {sum(step['phases'].values()):6.2f} s  {phases}")
    say(f"Weights: {record.weights(results.data)}. Target: {record.against_target(results.data)}.")
    for thing in results.data["left_behind"]:
        say(f"Left behind: {thing}")
    verdict = "Every stage passed" if results.has_passed() else "NOT every stage passed"
    say(f"\n{verdict}, in {results.data['seconds']:.0f} s. See {out / layout.RECORD}")
