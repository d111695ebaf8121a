"""The proxy's part: plan each start with the product's own code, and talk to a capture."""

import os
import socket
import subprocess
import sys
import time
from contextlib import closing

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
from warmpod.lifecycle import messages
from warmpod.lifecycle.channel import Channel
from warmpod.lifecycle.plan import CapturePlan, Lineage, Owner, Pod, RestorePlan, SaveOrder, Sleep
from warmpod.lifecycle.state import Phase
from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux import atomicfile
from warmpod.shim.starting import wrapper
from warmpod.store import secret

_ANNOTATIONS = {
    "warmpod.io/snapshot": "auto",
    "warmpod.io/ready": f"http://:{PORT}/health",
    "warmpod.io/before-capture": f"http://:{PORT}/release",
    "warmpod.io/after-restore": f"http://:{PORT}/allocate",
    "warmpod.io/verify": f"http://:{PORT}/check",
}
# What the kubelet's default runtimeRequestTimeout leaves for a restore.
_RESTORE_LIMIT = 105
_GPU_TIMEOUT = 30
_NEVER = 86400
_GRACE = 300
_LINEAGE = Lineage(digest="kit", owner_path="", owner_uid="", pod_created=0, save_every=0, notice=0)

replace = msgspec.structs.replace


def settings_for(run, name, **settings):
    return Settings().changed(
        state_dir=str(run.work.scratch / name),
        run_dir=str(run.work.scratch / "run"),
        store_min_free=Floor(),
        gpu_timeout=_GPU_TIMEOUT,
        gpu_driver_root=run.machine.get("driver_root", ""),
        **settings,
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
        self._write(container, self.catalog.without_failed_loader(plan))

    def plan_save(self, container):
        """As for a pod that is drained. The container has been restored, and runs."""
        folder = self.folder(container)
        started, options = folder.read_plan(), self._keyed(container).capture
        saved = replace(started.container, lineage=_LINEAGE)
        fields = started.fields("fingerprint") | {"container": saved}
        order = SaveOrder(deadline=time.monotonic() + _GRACE, grace=_GRACE)
        folder.move(Phase.GATED)
        return describe.for_save(CapturePlan(**fields, capture=options, on_demand=""), order)

    def plan_restore(self, container, depth, threads, save=""):
        asked, plan = time.monotonic(), self._keyed(container)
        sleep = Sleep(after=_NEVER, depth=depth)
        plan = replace(plan, container=replace(plan.container, sleep=sleep))
        plan = replace(plan, settings=plan.settings.changed(memory_threads=threads))
        if isinstance(
            chosen := self.catalog.choose(replace(self._request, source=save), plan), Outcome
        ):
            raise Failure(chosen.message())
        times = {"asked": asked, "planned": time.monotonic(), "deadline": asked + _RESTORE_LIMIT}
        plan = RestorePlan(**plan.fields("fingerprint"), snapshot=chosen.layout.path, **times)
        self._write(container, replace(plan, is_resume=bool(save)))

    def _keyed(self, container):
        self._pods += 1
        pod = Pod("kit", container.name, f"uid-{container.sandbox}", container.sandbox)
        origin = CreateRecord(pod=pod, name="server", image="the-machine", is_static=True)
        # Each pod's network has only a loopback device, which answers to all of these.
        addresses = (f"127.0.1.{self._pods}",)
        subject = describe.ContainerInfo(
            container.id, origin, self._request, container.spec, addresses, origin.image, None
        )
        plan, host = describe.with_gpus(subject, self.settings)
        return describe.for_capture(subject, plan, host, Owner(), self._secret)

    def _write(self, container, plan):
        os.makedirs((folder := self.folder(container)).path)
        folder.move(Phase.PLANNED)
        atomicfile.write(folder.plan, plan)


def outcome_in(folder):
    """Nothing here takes reports out of the state record, so the last one is the latest."""
    reports = folder.read_state().reports
    return reports[-1].outcome if reports else None


class Capture:
    """Once this is made, the container may be started."""

    def __init__(self, resident, folder, plan=None):
        self._folder, self._channel = folder, resident.channel_to("capture", folder)
        self._channel.send(plan or folder.read_plan())
        # A container that runs already is not waited for.
        if not plan and not any(isinstance(said, messages.Listening) for said in self._channel):
            raise Failure(f"the capture did not begin: {outcome_in(folder)}")

    def abandon(self):
        self._channel.close()

    def save(self):
        """Returns the id of the save, once the container has been ended."""
        for message in self._channel:
            if isinstance(message, messages.Question):
                self._channel.send(messages.Proceed())
            elif isinstance(message, messages.Done) and message.reason:
                raise Failure(f"{message.reason.value}: {message.detail}")
            elif isinstance(message, messages.Done):
                return self._folder.read_state().final_save
        raise Failure("the save ended without an outcome")

    def outcome(self):
        # `create` records an outcome if it could not start the container for a capture.
        for message in () if outcome_in(self._folder) else self._channel:
            if isinstance(message, messages.Done):
                break
            if isinstance(message, messages.Question):
                self._channel.send(messages.Proceed())
        if outcome := outcome_in(self._folder):
            return outcome
        raise Failure("the capture ended without an outcome")


class Resident:
    """The resident worker. It exits with this process."""

    def __init__(self):
        self._requests, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        command = [sys.executable, "-I", "-m", "warmpod.shim", "resident"]
        with theirs:
            subprocess.Popen(command, stdin=theirs)
        if not self._requests.recv(16):
            raise Failure("the resident worker did not start")

    def channel_to(self, command, folder):
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(
                self._requests, [f"{command} {folder.path}".encode()], [theirs.fileno()]
            )
        channel = Channel(ours, int | messages.FromWorker)
        # Its pid.
        channel.receive()
        return channel

    def fork(self, command, folder):
        with closing(self.channel_to(command, folder)) as channel:
            channel.receive()


def start_resident_helper(settings):
    """As the proxy does for a node's first GPU pod, so that no call waits for a new Python."""
    os.makedirs(settings.run_dir, exist_ok=True)
    command = resident_command(settings)
    helper = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    while not os.path.exists(settings.gpu_socket):
        if helper.poll() is not None:
            raise Failure(f"the CUDA helper ended with {helper.returncode}")
        time.sleep(0.02)
