"""warmpod's own capture, restores, sleeps and save, through the runtime wrapper."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import msgspec

from integration.gpu_kit import containers, observe, proxy, servers, steps, stubs
from integration.gpu_kit.containers import TO_RESTORE, TO_START, Container
from integration.gpu_kit.steps import Failure
from warmpod.api.annotations import Depth
from warmpod.api.events import Event
from warmpod.gpu import support
from warmpod.lifecycle import sleep_calls
from warmpod.lifecycle.sleep_calls import SleepCall
from warmpod.lifecycle.state import Phase
from warmpod.lifecycle.timings import Clock
from warmpod.linux import processes, procfs


class Node:
    """One store, and the containers that use it."""

    def __init__(self, run, **settings):
        self._run = run
        self._proxy = proxy.Proxy(
            proxy.settings_for(run, f"state-{os.urandom(4).hex()}", **settings)
        )
        self._resident = proxy.Resident()
        self._containers, self._answer, self._save = [], None, ""

    def _container(self, name, gpu=""):
        self._containers.append(Container(self._run, name, self._proxy.wrapper, gpu))
        return self._containers[-1]

    def capture(self, found):
        donor = self._container("donor")
        with self._logs(donor, "dump") as folder:
            self._proxy.plan_capture(donor)
            capture = proxy.Capture(self._resident, folder)
            try:
                donor.start()
                _require(capture.outcome(), Event.CAPTURED, found)
            finally:
                capture.abandon()
        (snapshot,) = self._proxy.catalog.store.find()
        manifest = snapshot.manifest
        found.update(size=manifest.size, paused=manifest.pause_seconds)
        found["cold_start"] = manifest.cold_start_seconds
        found.update(memory=msgspec.to_builtins(manifest.memory), gpu_memory=manifest.gpu.memory)
        found["left_to_criu"] = sum(
            file.size for name, file in manifest.files.items() if "pages-" in name
        )
        found["peak_memory"] = observe.peak_memory(donor.cgroup)
        found["room_needed"] = room = sum(manifest.gpu.memory_by_gpu)
        settings, weights = self._proxy.settings, self._run.machine["weights"]
        expected = 2 if "front-driver" in self._run.machine["parts"] else 1
        found["cuda_processes"] = len(manifest.gpu.pids)
        if not 1 <= len(manifest.gpu.pids) <= expected:
            raise Failure(f"the snapshot has {len(manifest.gpu.pids)} CUDA processes")
        if room <= weights:
            raise Failure(f"a restore would make room for {room} bytes, and so not for the cache")
        has_storage = support.release(manifest.host.driver) >= support.CUSTOM_STORAGE
        is_wanted = settings.gpu.custom_storage and settings.memory.loader
        if manifest.gpu.has_map != (has_storage and is_wanted):
            raise Failure(f"the snapshot has {'a' if manifest.gpu.has_map else 'no'} GPU map")
        if bool(manifest.memory.loaded) != settings.memory.loader:
            raise Failure(f"the snapshot leaves {manifest.memory.loaded} bytes to the loader")

    def ask_donor(self, found):
        self._answer = found["answer"] = self._containers[-1].ask()
        servers.require_sound(self._answer)

    def restore(self, found, depth, threads):
        self._start(found, self._container(f"replica-{threads}"), depth, threads)

    def save(self, found):
        replica = self._containers[-1]
        with self._logs(replica, "dump") as folder:
            if folder.read_state().phase is Phase.VERIFYING:
                folder.move(Phase.RUNNING)
            capture = proxy.Capture(self._resident, folder, self._proxy.plan_save(replica))
            try:
                self._save = capture.save()
            finally:
                capture.abandon()
        found["size"] = self._proxy.catalog.store.get(self._save).manifest.size
        if procfs.is_alive(replica.pid):
            raise Failure("the saved container is still running")

    def resume(self, found):
        name, gpu = self._containers[-1].name, self._run.machine.get("other_gpu", "")
        self.remove_containers()
        successor, found["moved"] = self._container(name, gpu), bool(gpu)
        self._start(found, successor, Depth.RAM, 0, self._save)
        own = set(processes.tree(successor.pid))
        devices = proxy.inventory(self._run).devices
        used = [each.gpu.device for each in devices if own & each.processes.keys()]
        if gpu and used not in ([], [gpu]):
            raise Failure(f"it was given {gpu}, and runs on {used}")

    def _start(self, found, replica, depth, threads, save=""):
        clock = Clock()
        with self._logs(replica, "restore") as folder:
            self._proxy.plan_restore(replica, depth, threads, save)
            self._resident.fork("restore", folder)
            replica.start()
            clock("start")
            _require(proxy.outcome_in(folder), Event.RESTORED, found)
        answer = found["answer"] = replica.ask()
        clock("first answer")
        outside = round(clock.phases["start"] - sum(found["phases"].values()), 4)
        found["phases"] |= {"start": outside, "first answer": clock.phases["first answer"]}
        found["peak_memory"] = observe.peak_memory(replica.cgroup)
        found["processes"] = list(map(observe.process, processes.tree(replica.pid)))
        # If the donor has not answered, a replica still knows its logits from before the capture.
        self._answer = self._answer or answer
        servers.require_same(self._answer, answer)

    def sleep(self, found):
        folder = self._proxy.folder(self._containers[-1])
        folder.move(Phase.RUNNING)
        self._resident.fork("sleep", folder)
        before = self._gpu_memory()
        with sleep_calls.asking(folder, SleepCall.SLEEP, None) as status:
            if status.problem:
                raise Failure(status.problem)
        _require(proxy.outcome_in(folder), Event.ASLEEP, found)
        found["freed"] = before - self._gpu_memory()
        found["processes"] = list(map(observe.process, processes.tree(self._containers[-1].pid)))
        if found["freed"] <= 0:
            raise Failure("it has freed no GPU memory")

    def wake(self, found):
        replica, clock = self._containers[-1], Clock()
        found["answer"] = replica.ask()
        clock("first answer")
        sleep_calls.ask(folder := self._proxy.folder(replica), SleepCall.UNINSTALL, None)
        _require(proxy.outcome_in(folder), Event.AWAKE, found)
        rest = max(0, clock.phases["first answer"] - sum(found["phases"].values()))
        found["phases"]["first answer"] = round(rest, 4)
        servers.require_same(self._answer, found["answer"])

    def _gpu_memory(self):
        return sum(device.used for device in proxy.inventory(self._run).devices)

    def remove_containers(self, keep=0):
        while len(self._containers) > keep:
            self._containers.pop(0).remove()

    def remove(self):
        self.remove_containers()
        shutil.rmtree(self._proxy.settings.state_dir)

    @contextmanager
    def _logs(self, container, action):
        folder = self._proxy.folder(container)
        try:
            with self._run.criu_log_kept_on_failure(Path(folder.criu_work, f"{action}.log")):
                yield folder
        finally:
            if os.path.exists(folder.log):
                print(Path(folder.log).read_text(errors="replace"), end="")


def _require(outcome, event, found):
    if outcome is None:
        raise Failure("the shim left no outcome")
    found.update(event=outcome.message(), phases=dict(outcome.phases))
    if outcome.event is not event:
        raise Failure(f"{outcome.event.value}: {outcome.message()}")


def set_up(run):
    with run.step("set-up", 10, TO_START):
        containers.enter(run)
        stubs.install(run, stubs.STUBS)
    if run.passed("set-up"):
        with run.step("resident helper", 20):
            proxy.start_resident_helper(proxy.settings_for(run, "state"))
    return run.passed("set-up")


def capture(run, node, suffix=""):
    with run.step(f"capture{suffix}", 130, TO_RESTORE) as found:
        node.capture(found)
    if run.passed(f"capture{suffix}"):
        with run.step(f"the donor goes on{suffix}", 15) as found:
            node.ask_donor(found)
    with run.step(f"remove the donor{suffix}", 15, observes=True):
        node.remove_containers()
    return run.passed(f"capture{suffix}")


def restore(run, node, name, depth=Depth.RAM, threads=0):
    with run.step(name, 45, TO_RESTORE) as found:
        node.restore(found, depth, threads)
    return run.passed(name)


def _sleep_and_wake(run, node, depth):
    with run.step(name := f"sleep to {depth.value}", 45, TO_RESTORE) as found:
        node.sleep(found)
    if run.passed(name):
        with run.step(f"wake from {depth.value}", 45, TO_RESTORE) as found:
            node.wake(found)


def stage(run):
    if not set_up(run):
        return
    node = Node(run)
    if not capture(run, node):
        # The stage has failed. A simpler workload can still show where, and give the times.
        run.facts(machine={"parts": []})
        node = Node(run)
        if not capture(run, node, ", without the optional parts"):
            return
    # The figure for the target comes first, in case time runs out.
    for threads, depth in ((16, None), (4, Depth.RAM), (1, Depth.DISK)):
        name = f"restore, {threads} {'thread' if threads == 1 else 'threads'}"
        is_restored = restore(run, node, name, depth or Depth.RAM, threads)
        # This one still runs, on the same GPU, while the next is restored.
        with run.step(f"remove older pods after {name}", 15, observes=True):
            node.remove_containers(keep=1)
        if is_restored and depth:
            _sleep_and_wake(run, node, depth)
    if is_restored:
        with run.step("save in place of a stop", 90, TO_RESTORE) as found:
            node.save(found)
    if run.passed("save in place of a stop"):
        with run.step("resume, on another GPU if there is one", 45, TO_RESTORE) as found:
            node.resume(found)
    with run.step("remove the pods", 20, observes=True):
        node.remove()


if __name__ == "__main__":
    steps.run(stage)
