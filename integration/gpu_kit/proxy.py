"""The proxy's part: plan each start with the product's own code, and talk to a capture."""

import os
import subprocess
import sys
import time

import msgspec

from integration.gpu_kit.containers import PORT
from integration.gpu_kit.steps import Failure
from warmpod.api import annotations
from warmpod.api.events import Outcome
from warmpod.api.settings import Floor, Settings
from warmpod.cri_proxy.planning import describe
from warmpod.cri_proxy.planning.catalog import Catalog
from warmpod.cri_proxy.planning.create_record import CreateRecord
from warmpod.gpu.client import resident_command
from warmpod.lifecycle.plan import Pod, StateDir, Step
from warmpod.linux import atomicfile
from warmpod.shim import wrapper
from warmpod.store import secret

_ANNOTATIONS = {"warmpod.io/snapshot": "auto", "warmpod.io/ready": f"http://:{PORT}/health"}
_ANSWERS = {Step.MAY_I_PAUSE: Step.PAUSE, Step.MAY_I_PUBLISH: Step.PUBLISH}
# What the kubelet's default runtimeRequestTimeout leaves for a restore.
_RESTORE_LIMIT = 105
_GPU_TIMEOUT = 30

replace = msgspec.structs.replace


def settings_for(run, name, has_loader=True):
    return Settings().changed(
        state_dir=str(run.work.scratch / name),
        run_dir=str(run.work.scratch / "run"),
        store_min_free=Floor(),
        memory_loader=has_loader,
        gpu_timeout=_GPU_TIMEOUT,
        gpu_driver_root=run.machine.get("driver_root", ""),
    )


def inventory(run):
    return describe.inventory(settings_for(run, "survey"))


class Proxy:
    def __init__(self, settings):
        self.settings = settings
        self._secret = secret.of_node(settings)
        self.catalog = Catalog(settings, self._secret)
        self._request = annotations.parse(_ANNOTATIONS)
        self._pods = 0
        wrapper.install(settings)
        self.wrapper = settings.wrapper_for("runc")

    def folder(self, container):
        return StateDir.of(self.settings, container.id)

    def plan_capture(self, container):
        plan = self._keyed(container)
        self.catalog.require_capture_due(plan)
        packs = self.catalog.may_pack_memory(plan)
        self._write(container, replace(plan, capture=replace(plan.capture, packs_memory=packs)))

    def plan_restore(self, container):
        plan = self._keyed(container)
        if isinstance(chosen := self.catalog.choose(self._request, plan), Outcome):
            raise Failure(chosen.message())
        self._write(container, replace(plan, capture=None, restore=chosen.layout.path))

    def _keyed(self, container):
        asked = time.monotonic()
        self._pods += 1
        pod = Pod("kit", container.name, f"uid-{container.sandbox}", container.sandbox)
        origin = CreateRecord(pod=pod, name="server", image="the-machine", is_static=True)
        # Each pod's network has only a loopback device, which answers to all of these.
        addresses = (f"127.0.1.{self._pods}",)
        subject = describe.ContainerInfo(
            container.id, origin, self._request, container.spec, addresses, origin.image, None
        )
        plan = describe.with_gpus(subject, describe.cold(subject, self.settings))
        plan = describe.with_key(subject, plan, self._secret)
        return replace(plan, asked=asked, deadline=asked + _RESTORE_LIMIT)

    def _write(self, container, plan):
        os.makedirs((folder := self.folder(container)).path)
        atomicfile.write(folder.plan, replace(plan, planned=time.monotonic()))


class Capture:
    """Once this is made, the container may be started."""

    def __init__(self, folder):
        command = [sys.executable, "-I", "-m", "warmpod.shim", "capture", folder.path]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self._folder = folder
        self._process = subprocess.Popen(command, start_new_session=True, **pipes)
        if (line := self._process.stdout.readline()) != Step.LISTENING.value:
            raise Failure(f"the capture did not begin: {line.decode()}")

    def abandon(self):
        self._process.stdin.close()

    def outcome(self):
        # `create` leaves a reason here if it could not start the container as a donor.
        if refused := self._folder.read_outcome():
            return refused
        for line in self._process.stdout:
            if line.startswith(b"{"):
                return msgspec.json.decode(line, type=Outcome)
            if answer := _ANSWERS.get(Step(line)):
                self._process.stdin.write(answer.value)
        raise Failure(f"the capture ended with status {self._process.wait()}")


def start_resident_helper(settings):
    """As the proxy does for a node's first GPU pod, so that no call waits for a new Python."""
    os.makedirs(settings.run_dir, exist_ok=True)
    command = resident_command(settings)
    helper = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    while not os.path.exists(settings.gpu_socket):
        if helper.poll() is not None:
            raise Failure(f"the CUDA helper ended with {helper.returncode}")
        time.sleep(0.02)
