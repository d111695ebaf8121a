"""Take one container from its start, or as it runs, through the dump and back to serving."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress

from warmpod.api.admin import Demand
from warmpod.gpu.sharing import EngineReport
from warmpod.lifecycle.plan import Plan, StateDir, Step
from warmpod.lifecycle.timings import Clock
from warmpod.linux import atomicfile, processes
from warmpod.shim import audit
from warmpod.shim.fs.files import Files
from warmpod.shim.hooks import Hooks
from warmpod.shim.line import Line
from warmpod.shim.memory.page_sink import PageSink
from warmpod.shim.net import readiness
from warmpod.shim.net.gate import Gate
from warmpod.shim.net.pod_network import PodNetwork
from warmpod.shim.net.prober import Prober
from warmpod.shim.oci import images
from warmpod.shim.oci.runc import Runc
from warmpod.shim.pause import Pause, locked
from warmpod.snapshot import inputs, ondisk
from warmpod.snapshot.manifest import GpuState, Manifest
from warmpod.snapshot.ondisk import Layout, Snapshot


def _forebear(folder: StateDir, plan: Plan) -> Snapshot | None:
    """The snapshot that this container came from or gave, which knows how it started."""
    with suppress(FileNotFoundError):
        is_replica = plan.restore and os.path.exists(folder.restored)
        path = (is_replica and plan.restore) or atomicfile.read_text(folder.captured)
        found = ondisk.load(path, plan.container.pod.namespace, plan.container.name)
        if found.manifest and not any(f.kind == audit.UNWATCHED.kind for f in found.manifest.audit):
            ondisk.verify_file(found.layout, found.manifest, found.layout.inputs)
            return found
    return None


class SourceContainer:
    def __init__(
        self,
        folder: StateDir,
        plan: Plan,
        demand: Demand | None,
        line: Line,
        init: int,
        until_exit: ExitStack,
    ) -> None:
        self._folder, self._line, self._init = folder, line, init
        self._plan, self._demand = plan, demand
        self._forebear = _forebear(folder, plan) if demand else None
        runc = Runc(folder)
        self.clock = Clock()
        self.hooks = Hooks(folder, plan, runc, init)
        self._pause = Pause(folder, plan, runc, init)
        pod = until_exit.enter_context(PodNetwork(processes.namespace(init, "net")))
        self._prober = Prober(pod, runc, plan.container.addresses)
        self.gate = until_exit.enter_context(Gate(pod, plan.watch, plan.container.addresses[0]))
        earlier = inputs.load(self._forebear.layout.inputs) if self._forebear else {}
        self.files = Files(plan, init, self._pause.rootfs, earlier if demand else None)

    def take(self, staged: Layout, sink: PageSink | None) -> Manifest:
        plan, container, capture = self._plan, self._plan.container, self._plan.capture
        assert capture and plan.host
        cold_start = self._cold_start()
        clock = self.clock = Clock()
        with self._probes_covered(), locked(self._folder.lock) as lock:
            # Releasing an engine's cache would end the requests that it is serving.
            if not self._demand:
                self.hooks.recognise_engine()
            self.hooks.run("warmup", capture.warmup)
            engine = self.hooks.gpu_sharing()
            with self.hooks.prepared():
                reached = self.hooks.agents.rehearse()
                clock("hooks")
                paused = time.monotonic()
                gpu, pids = self._dump(staged, sink, lock, engine)
                pause = time.monotonic() - paused
        clock("hooks")
        dump = images.generalise(staged.images, container.addresses, self.files.may_differ)
        unreached = [pid for pid in pids.values() if pid not in reached]
        findings = audit.findings(plan, capture, dump, self.files.usages, unreached)
        if self._demand:
            findings += (audit.REQUESTS, *(() if self._forebear else (audit.UNWATCHED,)))
        return Manifest(
            created=time.time(),
            donor=container.pod.name,
            image=capture.image,
            key=plan.key,
            portable_key=plan.portable_key,
            owner=plan.owner.uid,
            hint=plan.hint,
            is_on_demand=self._demand is not None,
            name=self._demand.name if self._demand else "",
            host=plan.host,
            cold_start_seconds=round(cold_start, 3),
            pause_seconds=round(pause, 3),
            phases=clock.phases,
            gpu=gpu,
            engine=self.hooks.engine,
            network=dump.network,
            agents=tuple(inner for inner, pid in pids.items() if pid in reached),
            scratch=self.files.scratch,
            audit=findings,
        )

    def _cold_start(self) -> float:
        """Waits it out, unless it is long past. 0 if it is not known."""
        if self._demand:
            before = self._forebear.manifest if self._forebear else None
            return before.cold_start_seconds if before else 0
        container, limit = self._plan.container, self._plan.settings.capture.ready_timeout
        assert container.ready
        started = time.monotonic()
        readiness.wait(
            container, container.ready, self._init, self._prober, self._line, limit, self.gate.tend
        )
        return time.monotonic() - started

    def _dump(
        self, staged: Layout, sink: PageSink | None, lock: int, engine: EngineReport
    ) -> tuple[GpuState, dict[int, int]]:
        with self._pause.held(engine) as gpu:
            self.clock("pause")
            pids = processes.by_inner_pid(self._init)
            self.files.settle()
            with sink.running() if sink else nullcontext():
                self._pause.dump(staged.images, lock)
            self.clock("dump")
            self.files.save(staged, images.second_names(staged.images))
            self.clock("files")
        self.clock("resume")
        return gpu, pids

    @contextmanager
    def _probes_covered(self) -> Iterator[None]:
        """The gate answers network probes, and the proxy those that run a command."""
        self.gate.cover()
        self._line.ask(Step.MAY_I_PAUSE, Step.PAUSE)
        try:
            yield
        finally:
            self._line.say(Step.RESUMED)
