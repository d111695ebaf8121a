"""Install the kit in the work folder, and in a rehearsal the fake driver too."""

import compileall
import os
import shlex
import shutil
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

from integration.gpu_kit import backports, layout, steps
from integration.gpu_kit.steps import Missing, output_of

_VERSION = "{}.{}".format(*sys.version_info)


def stage(run):
    kit, work = Path(sys.argv[2]), run.work
    with run.step("programs", 20):
        _extract(kit / layout.PROGRAMS, work.top)
    with run.step("python", 30) as found:
        found["backports"] = list(backports.LACKING)
        _install(kit, work)
    with run.step("python, with the kit's libraries", 10):
        _use_our_libraries(work)
    with run.step("another libcuda", 20):
        _extract(kit / layout.OTHER_LIBCUDA, work.other_libcuda)
        (library,) = work.other_libcuda.iterdir()
        run.facts(machine={"other_libcuda": str(library)})
    if run.is_rehearsal:
        with run.step("fake driver", 10):
            _install_fake(kit, run)


def _extract(archive, folder):
    with tarfile.open(archive) as tar:
        tar.extraction_filter = lambda member, _: member
        tar.extractall(folder)


def _install(kit, work):
    """The wrapper runs `python -I`, which takes its path from a virtual environment alone."""
    if not (wheels := list((kit / layout.WHEELS / _VERSION).glob("*.whl"))):
        raise Missing(f"the kit has no packages for Python {_VERSION}; build it with that python3")
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as content:
            content.extractall(work.packages)
    shutil.copytree(kit / layout.SOURCE, work.source)
    shutil.copytree(work.source / "integration/gpu_kit/workload", work.workload)
    venv.create(top := work.python.parents[1], symlinks=True)
    (site,) = top.glob("lib/python*/site-packages")
    hook = f"import {backports.__name__} as it; it.apply()" if backports.LACKING else ""
    (site / "kit.pth").write_text(f"{work.source}\n{work.packages}\n{hook}\n")
    # As pip would, or each start of the shim would be timed with a compilation.
    for folder in (work.source, work.packages):
        compileall.compile_dir(folder, quiet=2)
    _try_imports(work)


def _try_imports(work):
    imports = "from warmpod.shim.capturing import capture_worker, ctr"
    imports += "; from warmpod.shim.starting import create"
    output_of(work.python, "-I", "-c", imports)


def _use_our_libraries(work):
    """As in the Helm chart's bundle. libnftables needs a newer C library than the machine's."""
    loader = [work.loader, "--library-path", work.libraries, "--argv0", work.python]
    command = shlex.join(map(str, [*loader, os.path.realpath(sys.executable)]))
    plain = work.python.rename(work.python.with_name("plain"))
    try:
        work.python.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        work.python.chmod(0o755)
        _try_imports(work)
    except BaseException:
        # All but nftables works without them.
        plain.replace(work.python)
        raise


def _install_fake(kit, run):
    _extract(kit / layout.FAKE, run.work.fake)
    own, other = (
        ("other", "driver") if run.machine["options"]["new_driver"] else ("driver", "other")
    )
    shutil.copytree(run.work.fake / own, layout.FAKE_DRIVER, symlinks=True)
    output_of("cp", "-a", f"{run.work.fake}/dev/.", "/dev")
    run.facts(machine={"other_libcuda": str((run.work.fake / other / "libcuda.so.1").resolve())})
    if fault := run.machine["options"]["fault"]:
        Path("/run/stand-in").mkdir()
        Path("/run/stand-in", fault).touch()


if __name__ == "__main__":
    steps.run(stage)
