"""runc's own `checkpoint` and `restore`, as `ctr` sends them, with the GPU state added.

containerd keeps the plain files of the image folder, so a note there says what was on the GPUs.
"""

import datetime
import os
import shutil
import sys
import tempfile
from contextlib import ExitStack, suppress

import msgspec

from warmpod.api.errors import SnapshotError, WarmpodError
from warmpod.api.settings import Settings
from warmpod.gpu import device_files, devices, support, toolkit
from warmpod.gpu.client import Driver
from warmpod.gpu.gpu_restore import GpuRestore
from warmpod.lifecycle.plan import ColdPlan, Container, Plan, Pod
from warmpod.lifecycle.state_dir import StateDir, locked
from warmpod.linux import atomicfile, binds, oci, processes
from warmpod.linux.oci import Spec
from warmpod.shim.capturing import pause
from warmpod.shim.oci import spec
from warmpod.shim.oci.runc import Launch, Runc, RuncError
from warmpod.snapshot.manifest import GpuState

FORMAT = 1
NOTE = "warmpod-gpu.json"


class Note(msgspec.Struct, frozen=True):
    format: int
    gpu: GpuState
    driver: str


def main(folder: StateDir, settings_path: str, verb: str, runtime: str, *arguments: str) -> int:
    launch, settings = Launch(runtime, arguments), atomicfile.read(settings_path, Settings)
    if not {"--image-path", "--root"} <= set(arguments):
        return launch.run()
    with ExitStack() as stack:
        # A pod's container has a folder, where the proxy finds what was left undone.
        if not os.path.exists(folder.launch):
            os.makedirs(settings.run_dir, mode=0o700, exist_ok=True)
            folder = StateDir(tempfile.mkdtemp(prefix="ctr-", dir=settings.run_dir))
            stack.callback(shutil.rmtree, folder.path)
        stack.enter_context(locked(folder.lock))
        # With no plugins to find, CRIU leaves CUDA to us.
        without_plugins = {"CRIU_LIBS_DIR": stack.enter_context(tempfile.TemporaryDirectory())}
        step = _checkpoint if verb == "checkpoint" else _restore
        try:
            return step(folder, settings, Runc(folder, launch), without_plugins)
        except (WarmpodError, RuncError) as error:
            _complain(launch, f"warmpod: {error}")
            return 1


def _checkpoint(folder: StateDir, settings: Settings, runc: Runc, variables: dict[str, str]) -> int:
    state, caller = runc.state(), os.getppid()
    config = spec.read(state.bundle) if state.bundle else None
    if config is None or not devices.nodes(oci.paths(config)):
        return runc.launch.run()
    plan, driver = _plan(folder, settings, config)
    # containerd has frozen it, and a frozen process cannot answer the driver.
    runc.thaw()
    try:
        with pause.Pause(folder, plan, runc, state.pid, config).held(uses_store=False) as gpu:
            status = runc.launch.run(variables)
        if not status:
            atomicfile.write(_note(runc.launch), Note(FORMAT, gpu, driver))
        return status
    except SnapshotError as failure:
        pause.report_kill(folder, failure)
        raise
    finally:
        # containerd will thaw it, unless it has given up on the call and killed the wrapper.
        if state.status == "paused" and os.getppid() == caller and runc.pid():
            runc.freeze()


def _restore(folder: StateDir, settings: Settings, runc: Runc, variables: dict[str, str]) -> int:
    launch = runc.launch
    if not os.path.exists(_note(launch)):
        with binds.isolated():
            return launch.run()
    try:
        note = atomicfile.decode(atomicfile.read_bytes(_note(launch)), Note, FORMAT)
    except (atomicfile.Newer, ValueError) as error:
        raise WarmpodError(f"{NOTE} in the checkpoint cannot be read: {error}") from None
    if toolkit.is_nvidias(launch.binary):
        toolkit.edit(launch.binary, launch.bundle)
    config = spec.read(launch.bundle)
    plan, driver = _plan(folder, settings, config)
    needed, here = (
        f"{', '.join(gpu.model for gpu in gpus) or 'no GPU'} with driver {version}"
        for gpus, version in ((note.gpu.gpus, note.driver), (plan.container.gpus, driver))
    )
    if needed != here:
        raise WarmpodError(f"the checkpoint needs {needed}, and the container has {here}")
    with GpuRestore(plan, note.gpu) as gpus:
        gpus.begin()
        with binds.isolated():
            if status := launch.run(variables):
                return status
        try:
            pids = processes.by_inner_pid(init := runc.pid())
            gpus.join_job(init)
            files = device_files.Change(note.gpu, config, spec.rootfs(config, launch.bundle), init)
            gpus.finish(files, [pids[inner] for inner in reversed(note.gpu.pids)])
        except Exception:
            # Its CUDA calls would wait for ever.
            runc.kill()
            raise
    return 0


def _plan(folder: StateDir, settings: Settings, config: Spec) -> tuple[Plan, str]:
    with Driver(settings) as helper:
        inventory = helper.inventory()
    own = devices.assigned(paths := oci.paths(config), inventory)
    support.require_devices(inventory.driver, own, paths, oci.environment(config))
    container = Container(id="", name="", pod=Pod("", "", ""))
    with suppress(FileNotFoundError):
        container = folder.read_plan().container
    container = msgspec.structs.replace(container, gpus=tuple(device.gpu for device in own))
    return ColdPlan(settings=settings, container=container), inventory.driver


def _note(launch: Launch) -> str:
    return os.path.join(launch.option("--image-path"), NOTE)


def _complain(launch: Launch, message: str) -> None:
    """containerd reports a checkpoint's stderr, and the last error in a restore's log."""
    print(message, file=sys.stderr)
    now = datetime.datetime.now(datetime.timezone.utc).isoformat()
    if "--log" in launch.arguments:
        with open(launch.option("--log"), "ab") as log:
            log.write(msgspec.json.encode({"level": "error", "msg": message, "time": now}) + b"\n")
