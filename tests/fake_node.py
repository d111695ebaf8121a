"""Real supervisors and state records, with fakes for containerd, the planner and the store."""

import asyncio
import itertools
import os
from collections import defaultdict
from types import SimpleNamespace

import msgspec

from tests.cluster_of_two import HOST
from tests.fake_workers import Worker
from tests.virtual_time import as_owner
from warmpod.api.errors import SnapshotError
from warmpod.api.events import Event, Outcome, Reason
from warmpod.api.probes import Probe, Protocol
from warmpod.cri_proxy import cri_pb2 as cri
from warmpod.cri_proxy import tasks
from warmpod.cri_proxy.forward import RUNTIME
from warmpod.cri_proxy.planning.create_record import CreateRecord
from warmpod.cri_proxy.planning.planner import PlannedCapture, Start
from warmpod.cri_proxy.planning.restore_queue import RestoreQueue
from warmpod.cri_proxy.serving.intercept import Interceptor
from warmpod.cri_proxy.sharing.claims import Claims
from warmpod.cri_proxy.status.reporter import Reporter
from warmpod.cri_proxy.supervision.registry import Supervisors
from warmpod.cri_proxy.supervision.scores import Scores
from warmpod.cri_proxy.supervision.services import Services
from warmpod.lifecycle import plan as plans
from warmpod.lifecycle.state import Undo
from warmpod.lifecycle.state_dir import StateDir
from warmpod.shim.starting import rollback

PRE_STOP, LIVENESS, NEARBY = ("drain", "now"), ("alive",), ("ask-the-server",)
_FINGERPRINT = plans.Fingerprint(key={}, workload="w", portable_key={}, host=HOST)


class Container:
    """As it really is, whatever warmpod believes."""

    def __init__(self, node, number, kind, faults, control_dir, pod, attempt):
        self.id, self.kind = f"{number:064x}", kind
        self.folder = StateDir.of(node.settings, self.id)
        self.faults = {step: list(some) for step, some in faults.items()}
        name = pod or f"pod-{number}"
        pod = plans.Pod("prod", name, f"uid-{name}", f"box-{name}")
        self.record = CreateRecord(pod=pod, name="server", attempt=attempt)
        self.planned = plans.Container(
            id=self.id,
            name="server",
            pod=pod,
            control_dir=control_dir,
            health_check=Probe(Protocol.TCP, 80),
        )
        self.status, self.exit_code, self.dump_seconds = "created", None, 2
        self.hook_seconds, self.workload, self.lock_lag = 1, "w", 0
        self.is_alive = self.is_released = self.is_called = self.has_started = False
        self.held, self.workers, self.lock = set(), [], asyncio.Lock()
        self.created, self.exited = asyncio.Event(), asyncio.Event()
        self.may_start = asyncio.Event()
        self.reached = defaultdict(asyncio.Event)
        self.captures_planned = 0

    def exit(self, code):
        if self.status in ("created", "running"):
            self.status, self.exit_code, self.is_alive = "exited", code, False
            self.held.clear()
            self.exited.set()

    async def start(self):
        """What containerd and the wrapper script do."""
        if os.path.exists(self.folder.plan):
            waiting = [w for w in self.workers if w.command == "restore" and not w.task.done()]
            worker = waiting[0] if waiting else Worker(self, "create")
            self.is_called = True
            worker.task.add_done_callback(self._after_worker)
            try:
                await self.may_start.wait()
            except asyncio.CancelledError:
                worker.kill()
                self.exit(128)
                raise
        if self.status == "created":
            self.status, self.is_alive, self.has_started = "running", True, True

    def _after_worker(self, task):
        is_made = not task.cancelled() and task.result()
        if not is_made and os.path.exists(self.folder.plan):
            self._roll_back()
        self.may_start.set()

    def _roll_back(self):
        if self.folder.read_state().restored_at:
            return
        died = SnapshotError(Reason.INTERRUPTED, "the worker died")
        rollback.record(self.folder, self.folder.read_plan(), died)
        if os.path.exists(self.folder.detached):
            self.discard()
        else:
            self.folder.set(is_released=False)
            self.is_released = False

    def discard(self):
        self.exit(137)
        self.folder.undone(Undo.DISCARD)


class Node:
    """The kubelet, containerd, the API server and the store. They outlive each proxy."""

    def __init__(self, settings):
        self.settings, self._numbers = settings, itertools.count(1)
        self.containers, self.events, self.scored = {}, {}, []
        self.is_current = lambda: True
        self.has_full_disk = False
        self.proxy = None
        self.restart_proxy()

    def restart_proxy(self):
        if self.proxy:
            asyncio.get_running_loop().dead.add(self.proxy)
            for worker in self.proxy.children:
                worker.hang_up()
            for call in self.proxy.upstream:
                call.cancel()
        self.proxy = Proxy(self)
        as_owner(self.proxy, self.proxy.supervisors.adopt_all)
        self.proxy.run(self.proxy.supervisors.forget_removed())

    def create(self, kind, faults=None, control_dir="", pod="", attempt=0):
        made = Container(self, next(self._numbers), kind, faults or {}, control_dir, pod, attempt)
        self.containers[made.id] = made
        self.proxy.supervisors.note_created(made.id, made.record)
        return made

    def start(self, container):
        request = cri.StartContainerRequest(container_id=container.id)
        return self.proxy.call("StartContainer", request, lambda _: container.start())

    def exec_sync(self, container, command, timeout):
        """The command's exit code says whether the container could run it."""

        async def run(_):
            return cri.ExecSyncResponse(exit_code=99 * bool(container.held)).SerializeToString()

        request = cri.ExecSyncRequest(container_id=container.id, cmd=command, timeout=timeout)
        return self.proxy.call("ExecSync", request, run)

    def stop(self, container, grace=30):
        """Gives the grace period that containerd got, and what still held the container then."""

        async def stop(request):
            seen = cri.StopContainerRequest.FromString(request).timeout, set(container.held)
            container.exit(143)
            return seen

        request = cri.StopContainerRequest(container_id=container.id, timeout=grace)
        return self.proxy.call("StopContainer", request, stop)

    def remove(self, container):
        async def remove(_):
            container.exit(137)
            container.status = "removed"

        request = cri.StartContainerRequest(container_id=container.id)
        return self.proxy.call("RemoveContainer", request, remove)

    def events_of(self, container):
        found = sorted(self.events.items())
        return [outcome for (_, name), outcome in found if name == container.record.pod.name]

    def reasons_of(self, container):
        return [(o.event.value, o.reason and o.reason.value) for o in self.events_of(container)]

    # The API server.

    is_configured = False

    async def post(self, pod, container, outcome, time_ns):
        await asyncio.sleep(0.3)
        self.events.setdefault((time_ns, pod.name), outcome)
        await asyncio.sleep(0.3)

    # containerd.

    async def pid(self, container_id):
        status = self.containers[container_id].status
        return {"created": None, "running": int(container_id, 16)}.get(status, 0)

    async def has_started(self, container_id):
        return self.containers[container_id].has_started

    async def exit_code(self, container_id):
        return self.containers[container_id].exit_code

    async def has_container(self, container_id):
        return self.containers[container_id].status != "removed"

    # The catalog.

    store = SimpleNamespace(sweep=lambda: None)

    def set_aside(self, plan, why, reason):
        self.scored.append("set aside")

    def record_failure(self, plan, why, reason):
        if self.has_full_disk:
            raise OSError(28, "No space left on device")
        self.scored.append("backoff")

    def record_success(self, plan):
        self.scored.append("healthy")


class Proxy:
    def __init__(self, node):
        self.node, self.children, self.upstream, self.leases = node, [], [], 0
        self.claims, self.queue, self.slots = Claims(self), RestoreQueue(1, 1), asyncio.Semaphore(1)
        reporter = Reporter(node.settings, node)
        services = Services(self, node, self, Scores(node), reporter, self.slots, node)
        self.supervisors = Supervisors(node.settings, services)
        self._hooks = Interceptor(node.settings, services, self.supervisors, None, None).hooks()

    def run(self, coroutine):
        return as_owner(self, asyncio.ensure_future, coroutine)

    def call(self, method, request, answer):
        async def send(data=None):
            upstream = as_owner(None, asyncio.ensure_future, answer(data or call.request))
            self.upstream.append(upstream)
            return await upstream

        call = SimpleNamespace(request=request.SerializeToString(), seconds_left=120, send=send)
        return self.run(self._hooks[RUNTIME + method](call))

    def holds(self):
        """What a supervisor has taken and not given back."""
        held = {"lease": self.leases, "slot": self.slots.locked()}
        held |= {"claim": self.claims._held, "turn": self.queue._turns.locked()}
        return [name for name, is_held in held.items() if is_held]

    # The planner.

    async def plan(self, folder, record, seconds):
        container, start = self.node.containers[folder.container_id], Start(0, tasks.now() + 105)
        await asyncio.sleep(0.2)
        fields = self._fields(container)
        if container.kind in ("restore", "long restore"):
            start.end_turn = await self.queue.turn(10**6, 10)
            now, is_long = tasks.now(), container.kind == "long restore"
            detach = plans.Detach(now + 1, now + 3, now + 600) if is_long else None
            start.plan = plans.RestorePlan(
                **fields, snapshot="/s", deadline=start.deadline, detach=detach
            )
        else:
            start.plan = plans.ColdPlan(**fields)
            start.outcomes = [Outcome(Event.MISS, "nothing", Reason.NO_SNAPSHOT)]
        if container.kind == "capture":
            start.capture = await self.on_demand(folder, record, None)
            start.plan = start.capture.plan
        return start

    async def on_demand(self, folder, record, name):
        fields = self._fields(container := self.node.containers[folder.container_id])
        plan = plans.CapturePlan(**fields, capture=plans.CaptureOptions(image=""), on_demand=name)
        claim = await self.claims.take(plan, with_lease=True)
        container.captures_planned += 1
        return PlannedCapture(plan, None, claim)

    async def is_current(self, capture):
        return self.node.is_current()

    def _fields(self, container):
        return {
            "settings": self.node.settings,
            "container": container.planned,
            "fingerprint": msgspec.structs.replace(_FINGERPRINT, workload=container.workload),
            "liveness": plans.LivenessProbes(
                commands=(LIVENESS,), nearby=(NEARBY,), pre_stop_command=PRE_STOP
            ),
        }

    # The shared store.

    async def lease(self, fingerprint):
        self.leases += 1

    def finish(self, lease, snapshot):
        self.leases -= 1

    # The processes.

    async def spawn(self, command, folder):
        container = self.node.containers[folder.container_id]
        self.children.append(worker := Worker(container, command))
        return worker

    def _workers(self, folder, commands):
        workers = self.node.containers[folder.container_id].workers
        return [w for w in workers if w.command in commands and not w.task.done()]

    def has(self, folder, commands):
        return bool(self._workers(folder, commands))

    def kill(self, folder, commands):
        for worker in self._workers(folder, commands):
            worker.kill()

    def lower_priority(self, pid, niceness):
        pass

    async def exit_of(self, pid):
        await self.node.containers[f"{pid:064x}"].exited.wait()
