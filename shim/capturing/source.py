"""Take one container from its start, or as it runs, through the dump and back to serving."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress

from warmpod.gpu import room
from warmpod.gpu.sharing import EngineReport
from warmpod.lifecycle import messages, steps
from warmpod.lifecycle.plan import CapturePlan
from warmpod.lifecycle.state import Phase, replace
from warmpod.lifecycle.state_dir import StateDir, locked
from warmpod.lifecycle.steps import Step
from warmpod.lifecycle.timings import Clock
from warmpod.linux import oom_score, processes, procfs
from warmpod.shim.capturing import audit, identity, randomness
from warmpod.shim.capturing.pause import Pause
from warmpod.shim.capturing.post_start import PostStartWatch
from warmpod.shim.fs.files import Files
from warmpod.shim.memory.page_sink import PageSink
from warmpod.shim.net import peers, readiness
from warmpod.shim.net.calls import Calls
from warmpod.shim.net.gate import Gate
from warmpod.shim.net.pod_network import PodNetwork
from warmpod.shim.net.prober import Prober
from warmpod.shim.oci import images, vmas
from warmpod.shim.oci.runc import Runc
from warmpod.shim.supervision import Supervision
from warmpod.shim.survey.container import Survey
from warmpod.shim.workload.hooks import Hooks
from warmpod.shim.workload.verify import SourceCheck
from warmpod.snapshot import hazards, inputs, ondisk
from warmpod.snapshot.manifest import (
    RULES,
    WITH_GPU_MAP,
    WITHOUT_GPU_MAP,
    Fetched,
    Finding,
    GpuState,
    Manifest,
    Repairs,
    Tolerances,
)
from warmpod.snapshot.ondisk import Layout, Snapshot

_MAX_PEERS = 16


def _parent(folder: StateDir, plan: CapturePlan) -> Snapshot | None:
    """The snapshot that this container came from or gave, which knows how it started."""
    if not (path := folder.snapshot_in_use()):
        return None
    found = ondisk.load(path, plan.container.pod.namespace, plan.container.name)
    if not found.manifest or any(f.kind == audit.UNWATCHED.kind for f in found.manifest.audit):
        return None
    with suppress(FileNotFoundError):
        ondisk.verify_file(found.layout, found.manifest, found.layout.inputs)
        return found
    return None


def _with_room_for(gpu: GpuState, use: tuple[int, ...]) -> GpuState:
    # For a container without a CUDA context, `use` is that of its neighbours.
    if not any(gpu.memory_by_gpu):
        return gpu
    return replace(gpu, memory_by_gpu=tuple(map(max, gpu.memory_by_gpu, use)))


class SourceContainer:
    def __init__(
        self,
        folder: StateDir,
        plan: CapturePlan,
        supervision: Supervision,
        init: int,
        until_exit: ExitStack,
    ) -> None:
        self._folder, self._plan, self._supervision, self._init = folder, plan, supervision, init
        self._is_on_demand = plan.on_demand is not None
        self._parent = _parent(folder, plan) if self._is_on_demand and not plan.save else None
        runc, addresses = Runc(folder), plan.container.addresses
        self._oom_score = oom_score.read(init)
        self.clock = Clock()
        self._pause_began = 0.0
        self.hooks = Hooks(folder, plan, runc, init)
        self.check = SourceCheck(self.hooks, plan)
        self.pause = Pause(folder, plan, runc, init)
        pod = until_exit.enter_context(PodNetwork(processes.namespace(init, "net")))
        self._prober = Prober(pod, runc, addresses)
        self.gate = until_exit.enter_context(
            Gate(pod, plan.liveness, addresses, self._give_way, init)
        )
        self._calls = None if self._is_on_demand else Calls(pod, plan.container, init)
        if self._calls:
            until_exit.callback(self._calls.close)
        self._began = time.time()
        self._fetched: tuple[str, ...] = ()
        self._reached: identity.Reached = {}
        survey = Survey(plan, init, self._other_findings, self._is_on_demand)
        self._survey = until_exit.enter_context(closing(survey))
        earlier = inputs.load(self._parent.layout.inputs) if self._parent else {}
        self.files = Files(plan, init, self.pause.rootfs, earlier if self._is_on_demand else None)
        self._post_start: PostStartWatch | None = None
        self._hook_findings: list[Finding] = []
        before = self._parent.manifest if self._parent else None
        if (
            plan.container.post_start
            and self._is_on_demand
            and not (before and before.has_post_start)
        ):
            unwatched = "the postStart hook has run unwatched."
            self._hook_findings = [hazards.finding(hazards.POST_START, unwatched)]
        if plan.container.post_start and not self._is_on_demand:
            self._post_start = PostStartWatch(folder, plan, init, pod, self.files.watcher)

    def _give_way(self) -> None:
        # That of another container in the pod, which is being stopped too.
        if self._plan.is_final_save:
            return
        self._supervision.cancel("the kubelet called a lifecycle hook of the pod")
        self._supervision.say(messages.Terminating())

    def _other_findings(self, connections: list[peers.Outbound]) -> Iterator[Finding]:
        """The survey asks for them before the pause, and again when the container is frozen."""
        plan, hook = self._plan, self._post_start
        yield from identity.findings(plan, self._init, self._reached, self.hooks.agents.spent)
        calls = self._calls.so_far() if self._calls else []
        yield from peers.still_open(connections, calls)
        # The hook has a finding of its own, and a pod that accepts that runs it again.
        own = (call for call in calls if not (hook and hook.may_have_made(call.own_port)))
        api_server = plan.container.identity.get("KUBERNETES_SERVICE_HOST")
        verdict = peers.judge(own, (*plan.container.addresses, *filter(None, [api_server])))
        self._fetched = verdict.fetched
        yield from verdict.findings

    def take(self, staged: Layout, sink: PageSink | None, paused: ExitStack) -> Manifest:
        """After a final save, the container stays frozen until `paused` is closed."""
        plan, container, capture = self._plan, self._plan.container, self._plan.capture
        fingerprint = plan.fingerprint
        cold_start = self._cold_start()
        clock = self.clock = Clock()
        paused.enter_context(self._probes_covered())
        lock = paused.enter_context(locked(self._folder.lock))
        hazards.require_safe(callers := self.gate.findings(), plan.accept)
        steps.begin(Step.HOOKS, self.hooks.time_limit(capture.warmup))
        self.hooks.recognise_engine()
        self.hooks.run("warmup", capture.warmup)
        engine = self.hooks.gpu_sharing()
        self._supervision.check()
        # A program that is at work gives another answer each time.
        if not plan.save:
            paused.enter_context(self.check.around_pause(self._is_back_on_gpu))
        gpu_use = paused.enter_context(self._prepared())
        steps.begin(Step.REHEARSE)
        reached = self._reached = self.hooks.agents.rehearse()
        if not self._is_on_demand:
            others = identity.busy(self._init, reached)
            misses = self.hooks.agents.misses(self.pause.command, others)
            # No agent has seen what the hook looked for.
            self.files.misses = None if container.post_start else misses
        clock("hooks")
        frozen = paused.enter_context(ExitStack())
        gpu, pids, surveyed, repairs = self._dump(staged, sink, lock, engine, frozen)
        if not plan.is_final_save:
            frozen.close()
        clock("resume")
        pause_seconds = time.monotonic() - self._pause_began
        if not plan.is_final_save:
            paused.close()
        clock("hooks")
        if self._calls:
            self._calls.close()
        self.check.save(staged)
        network = images.generalise(staged.images, container.addresses, self.files.may_differ)
        vmas.rewrite(staged.images, list(pids), self._survey.inherited)
        findings = self.files.findings
        if self._is_on_demand:
            findings += (audit.REQUESTS, *(() if self._parent else (audit.UNWATCHED,)))
        findings = hazards.merged((*callers, *surveyed, *self._hook_findings, *findings))
        hazards.require_safe(findings, plan.accept)
        variables = {name for reads in reached.values() for name in reads}
        return Manifest(
            format=WITH_GPU_MAP if gpu.has_map else WITHOUT_GPU_MAP,
            created=time.time(),
            donor=container.pod.name,
            controller=container.controller,
            labels=capture.labels,
            ties=audit.bindings(
                capture, None if self._is_on_demand else self.files.usages, variables
            ),
            image=capture.image,
            key=fingerprint.key,
            portable_key=fingerprint.portable_key,
            owner=fingerprint.owner.uid,
            hint=fingerprint.hint,
            is_on_demand=self._is_on_demand,
            name=plan.on_demand or "",
            host=fingerprint.host,
            cold_start_seconds=round(cold_start, 3),
            pause_seconds=round(pause_seconds, 3),
            phases=clock.phases,
            gpu=_with_room_for(gpu, gpu_use),
            engine=self.hooks.engine,
            answer_check=self.check.summary,
            network=network,
            fetched=self._what_was_fetched(),
            rules=RULES,
            source_env={
                name: container.identity[name]
                for name in (*capture.downward_env, *capture.recurring_env)
                if name in container.identity
            },
            agents=tuple(inner for inner, pid in pids.items() if pid in reached),
            kept_env=identity.kept_env(plan, reached),
            oom_score=self._oom_score,
            scratch=self.files.scratch,
            repairs=repairs,
            leeway=Tolerances() if self._is_on_demand else self._leeway(),
            has_post_start=bool(container.post_start) and not self._hook_findings,
            audit=findings,
        )

    def _what_was_fetched(self) -> Fetched | None:
        revision = self._plan.container.revision
        return Fetched(self._fetched[:_MAX_PEERS], self._began, revision) if self._fetched else None

    def with_later_gpu_use(self, manifest: Manifest) -> Manifest:
        """A workload that uses the control directory frees its cache before warmpod can look."""
        if not self._plan.container.control_dir:
            return manifest
        use = room.in_use(self._plan, self._init)
        return replace(manifest, gpu=_with_room_for(manifest.gpu, use))

    @contextmanager
    def _prepared(self) -> Iterator[tuple[int, ...]]:
        """Yields the GPU memory in use before a hook or the engine has freed any."""
        use = room.in_use(self._plan, self._init)
        self._folder.set(gpu_use=use)
        # Releasing an engine's cache would end the requests that it is serving.
        with self.hooks.prepared(keeps_cache=self._is_on_demand):
            yield use

    def _is_back_on_gpu(self) -> bool:
        state = self._folder.read_state()
        is_running = procfs.is_alive(self._init) and not (state.undo or state.is_killed)
        return self.pause.has_left_gpu and is_running and not self._supervision.is_cancelled

    def _leeway(self) -> Tolerances:
        unlisted = self.files.unlisted_config()
        misses = "/".join(sorted(self.files.misses or ())) if unlisted else ""
        return Tolerances(not self._survey.may_know_limit, unlisted, misses)

    def _cold_start(self) -> float:
        """Waits it out, unless it is long past. 0 if it is not known."""
        container, limit = self._plan.container, self._plan.settings.capture.ready_timeout
        if self._is_on_demand or container.ready is None:
            before = self._parent.manifest if self._parent else None
            return before.cold_start_seconds if before else 0
        steps.begin(Step.WAIT_READY, limit + container.ready.timeout)
        start_up, hook = readiness.StartUp(container, self._init, self._prober), self._post_start
        readiness.wait(
            container.ready,
            lambda: (hook and hook.check()) or start_up.check(),
            self._init,
            self._supervision,
            limit,
            lambda: hazards.require_safe(self.gate.tend(), self._plan.accept),
        )
        return start_up.seconds

    def _dump(
        self,
        staged: Layout,
        sink: PageSink | None,
        lock: int,
        engine: EngineReport,
        frozen: ExitStack,
    ) -> tuple[GpuState, dict[int, int], list[Finding], Repairs]:
        files = staged.path if sink else ""
        # The pods of a drained node cannot wait for each other.
        if not self._plan.is_final_save:
            frozen.enter_context(self._slot())
        gpu = frozen.enter_context(self.pause.held(engine, self._before_pause, staged=files))
        self._supervision.check()
        pids = processes.by_inner_pid(self._init)
        randomness.expire_openssl(pids.values())
        self.files.settle()
        if self._post_start:
            self._hook_findings = self._post_start.findings(self.files.usages, self.pause.rootfs)
            hazards.require_safe(self._hook_findings, self._plan.accept)
        self.clock("pause")
        findings, repairs = self._survey.when_frozen()
        if not self._is_on_demand:
            findings += audit.files_read(self._plan.capture, self.files.usages)
            hazards.require_safe(findings, self._plan.accept)
        self.clock("survey")
        with sink.running() if sink else nullcontext():
            self.pause.dump(staged.images, lock)
        self.clock("dump")
        # The pages of a cancelled dump were thrown away.
        self._supervision.check()
        self.pause.begin(Step.SAVE_FILES)
        self.files.save(staged, images.second_names(staged.images), bool(self._fetched))
        self.clock("files")
        return gpu, pids, findings, repairs

    def _before_pause(self) -> None:
        self.clock("pause")
        self._survey.before_pause()
        self.clock("survey")
        self._pause_began = time.monotonic()

    @contextmanager
    def _slot(self) -> Iterator[None]:
        """Only for the dump, so that one workload's hooks never delay another's capture."""
        try:
            self._supervision.ask(messages.MayFreeze())
            self.pause.begin(Step.SURVEY)
            self.clock("hooks")
            yield
        finally:
            self._supervision.say(messages.Thawed())

    @contextmanager
    def _probes_covered(self) -> Iterator[None]:
        """The gate answers network probes, and the proxy those that run a command."""
        self.gate.cover()
        self._supervision.ask(messages.MayPause())
        try:
            self._folder.move(Phase.PAUSED)
            yield
        finally:
            self._supervision.say(messages.Resumed())
