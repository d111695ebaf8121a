"""A container's supervisor, in virtual time, with workers that fail in every way."""

import asyncio
import fcntl
import functools
import gc
import inspect
import os
import tempfile
import weakref
from collections import Counter
from contextlib import suppress
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import virtual_time
from tests.fake_node import LIVENESS, NEARBY, PRE_STOP, Node
from tests.fake_workers import FAULTS, LONG_RESTORE, STEPS
from warmpod.api.errors import Overdue, SnapshotError
from warmpod.api.events import Event, Reason
from warmpod.api.settings import Settings
from warmpod.cri_proxy import cri_pb2 as cri
from warmpod.cri_proxy import forward
from warmpod.cri_proxy.supervision.registry import REMOVALS_PER_COLLECTION
from warmpod.lifecycle.state import Phase
from warmpod.lifecycle.state_dir import StateDir
from warmpod.lifecycle.steps import Step
from warmpod.linux import locks

MISS, CAPTURED, RESTORED = (
    ("SnapshotMiss", "NoSnapshot"),
    ("SnapshotCaptured", None),
    ("SnapshotRestored", None),
)
LONG_ENOUGH = 900


def on_a_node(test):
    """The test is a coroutine, and its first argument is a new Node."""

    @functools.wraps(test)
    def run(*arguments, **named):
        async def main(top):
            await test(Node(Settings(state_dir=top, run_dir=top)), *arguments, **named)

        with tempfile.TemporaryDirectory(dir="/dev/shm") as top:
            virtual_time.run(main(top))

    run.__signature__ = inspect.signature(functools.partial(test, None))
    return run


async def settled(node, container, start=True):
    """Every test ends here: the container serves or is gone, and nothing is held."""
    if start:
        node.start(container)
    await asyncio.sleep(LONG_ENOUGH)
    assert not container.held
    assert [worker.command for worker in container.workers if not worker.task.done()] == []
    assert node.proxy.holds() == []
    if container.status == "removed":
        assert not os.path.exists(container.folder.path)
    elif os.path.exists(container.folder.plan):
        state = container.folder.read_state()
        phase = Phase.STOPPED if container.status == "exited" else Phase.RUNNING
        assert (state.phase, state.reports) == (phase, ())
        if container.status == "running":
            assert not state.undo
            assert container.is_released or not container.planned.control_dir
    return node.reasons_of(container)


async def at(node, container, step):
    call = node.start(container)
    await container.reached[step].wait()
    await asyncio.sleep(0.01)
    return call


async def act(node, container, action, start):
    supervisor = node.proxy.supervisors.by_id.get(container.id)
    if action == "restart the proxy":
        node.restart_proxy()
    elif action == "cancel the start":
        start.cancel()
    elif action == "crash" and container.status == "running":
        container.exit(1)
    elif action == "delete the pod" and start.done():
        await node.exec_sync(container, PRE_STOP, 0)
        await node.stop(container)
        await node.remove(container)
    elif action == "capture" and supervisor and container.status == "running":
        with suppress(SnapshotError):
            await node.proxy.run(supervisor.capture_now(""))
    elif action == "checkpoint" and supervisor and container.status == "running":
        await node.proxy.run(supervisor.checkpoint("a request"))


ACTIONS = (
    "restart the proxy",
    "cancel the start",
    "crash",
    "delete the pod",
    "capture",
    "checkpoint",
)
PAUSES = (0, 0.1, 0.25, 0.5, 1, 2, 3, 5, 20, 100)


@settings(max_examples=int(os.environ.get("WARMPOD_EXAMPLES", "400")))
@given(
    kind=st.sampled_from(["capture", "restore", "long restore", "cold"]),
    control_dir=st.sampled_from(["", "/control"]),
    faults=st.dictionaries(
        st.sampled_from(STEPS), st.lists(st.sampled_from(FAULTS), max_size=2), max_size=3
    ),
    story=st.lists(st.tuples(st.sampled_from(PAUSES), st.sampled_from(ACTIONS)), max_size=5),
)
@on_a_node
async def test_any_order_of_failures_ends_well(node, kind, control_dir, faults, story):
    with mock.patch.object(forward.log, "exception") as failed_open:
        await play(node, node.create(kind, faults, control_dir), story)
        assert failed_open.call_args_list == []


async def play(node, container, story):
    start, acts = node.start(container), []
    for pause, action in story:
        await asyncio.sleep(pause)
        acts.append(asyncio.ensure_future(act(node, container, action, start)))
    await asyncio.sleep(125)
    # The kubelet's deadline. It removes a container that did not start.
    start.cancel()
    if container.status == "created":
        node.remove(container)
    was_planned = container.workers or os.path.exists(container.folder.plan)

    await settled(node, container, start=False)

    assert not [done.exception() for done in acts if done.done() and done.exception()]
    events = Counter(outcome.event for outcome in node.events_of(container))
    starts = events[Event.MISS] + events[Event.RESTORED] + events[Event.FALLBACK]
    assert starts == 1 if was_planned else starts <= 1
    # The two differ only if the proxy died between planning a capture and starting its worker.
    begun = sum(worker.command == "capture" for worker in container.workers)
    assert (
        begun <= events[Event.CAPTURED] + events[Event.NOT_CAPTURED] <= container.captures_planned
    )
    assert "set aside" not in node.scored or container.exit_code == 1


@pytest.mark.parametrize(
    ("kind", "events", "scored"),
    [("cold", [MISS], []), ("capture", [MISS, CAPTURED], []), ("restore", [RESTORED], ["healthy"])],
)
@on_a_node
async def test_start_without_a_fault(node, kind, events, scored):
    assert await settled(node, node.create(kind, control_dir="/control")) == events
    assert node.scored == scored


@on_a_node
async def test_failed_thaw_is_tried_until_it_works(node):
    container = node.create("capture", {Step.DUMP: ["die"], Step.RECOVER: ["die"] * 8})

    assert await settled(node, container) == [MISS, ("SnapshotNotCaptured", "InternalError")]


@on_a_node
async def test_killed_capture_on_a_full_disk_is_still_recovered_and_reported(node):
    node.has_full_disk = True
    container = node.create("capture", {Step.DUMP: ["die"]})

    assert await settled(node, container) == [MISS, ("SnapshotNotCaptured", "InternalError")]


@on_a_node
async def test_worker_that_is_stopped_inside_the_lock_does_not_block_the_proxy(node):
    container = node.create("capture", {Step.PACK: ["stop"]})
    await at(node, container, Step.PACK)
    fcntl.flock(held := os.open(container.folder.path, os.O_RDONLY), fcntl.LOCK_EX)

    with mock.patch.object(locks.time, "sleep") as blocking_sleep:
        await asyncio.sleep(60)

    os.close(held)
    assert node.reasons_of(container) == [MISS, ("SnapshotNotCaptured", "InternalError")]
    assert not blocking_sleep.called


@on_a_node
async def test_restore_is_not_reported_if_the_proxys_death_has_failed_its_start(node):
    container = node.create("restore", {Step.COMMITTED: ["hang"]})
    await at(node, container, Step.COMMITTED)

    node.restart_proxy()

    assert await settled(node, container, start=False) == [("SnapshotFallback", "Interrupted")]


@on_a_node
async def test_outcome_that_cannot_be_written_is_still_reported(node):
    container = node.create("capture", {Step.PACK: ["stop"]})
    await at(node, container, Step.PACK)

    def no_room(*_, **__):
        raise OSError(28, "No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StateDir, "update", no_room)
        await asyncio.sleep(60)

    assert node.reasons_of(container) == [MISS, ("SnapshotNotCaptured", "InternalError")]
    assert node.proxy.holds() == []


@pytest.mark.parametrize(
    ("answer", "says"), [(lambda: False, "ConfigMap or Secret"), (lambda: 1 / 0, "ZeroDivision")]
)
@on_a_node
async def test_capture_ends_whatever_the_last_check_does(node, answer, says):
    node.is_current, container = answer, node.create("capture")

    await settled(node, container)

    assert says in node.events_of(container)[-1].detail
    assert not container.reached[Step.PUBLISH].is_set()


@pytest.mark.parametrize("step", [Step.WAIT_READY, Step.HOOKS, Step.DUMP, Step.RESUME])
@on_a_node
async def test_pre_stop_command_runs_and_its_wait_is_added_to_the_grace_period(node, step):
    container, loop = node.create("capture"), asyncio.get_running_loop()
    container.dump_seconds = 8
    await at(node, container, step)
    asked = loop.time()

    reply = await node.exec_sync(container, PRE_STOP, 0)
    waited = loop.time() - asked

    assert cri.ExecSyncResponse.FromString(reply).exit_code == 0
    assert await node.stop(container, 30) == (30 + round(waited), set())
    assert (waited > 0.5) == (step is not Step.WAIT_READY)
    assert (await settled(node, container, False))[-1] == ("SnapshotNotCaptured", "Interrupted")
    assert node.scored == []


@on_a_node
async def test_grace_period_begins_when_the_container_can_hear_the_signal(node):
    container = node.create("capture")
    await at(node, container, Step.DUMP)

    assert await node.stop(container, 30) == (30, set())


@on_a_node
async def test_paused_container_is_alive_but_not_ready_and_other_commands_wait(node):
    container = node.create("capture")
    await at(node, container, Step.DUMP)

    calls = [(LIVENESS, 1), (("ready",), 1), (("ls",), 0)]
    replies = await asyncio.gather(*(node.exec_sync(container, *call) for call in calls))

    assert [cri.ExecSyncResponse.FromString(reply).exit_code for reply in replies] == [0, 1, 0]
    assert await settled(node, container, False) == [MISS, CAPTURED]


@on_a_node
async def test_one_workloads_hooks_do_not_delay_anothers_capture(node):
    slow, other = node.create("capture"), node.create("capture")
    slow.hook_seconds, slow.workload = 300, "another"
    await at(node, slow, Step.HOOKS)

    await asyncio.wait_for(at(node, other, Step.PUBLISH), 20)

    assert not slow.reached[Step.DUMP].is_set()
    assert await settled(node, slow, False) == [MISS, CAPTURED]


@on_a_node
async def test_pause_passes_the_liveness_commands_of_its_own_pod_alone(node):
    paused = node.create("capture", pod="one")
    sidecar, stranger = node.create("cold", pod="one"), node.create("cold")
    await at(node, paused, Step.DUMP)

    calls = [(sidecar, NEARBY, 1), (sidecar, ("ready",), 1), (stranger, NEARBY, 1)]
    replies = await asyncio.gather(*(node.exec_sync(*call) for call in calls))

    answered = [bool(cri.ExecSyncResponse.FromString(reply).stdout) for reply in replies]
    assert answered == [True, False, False]
    assert await settled(node, paused, False) == [MISS, CAPTURED]


@pytest.mark.parametrize("after", [0, 0.1, 0.25, 0.5])
@on_a_node
async def test_cancelled_start_gives_back_its_claim_and_lease(node, after):
    container = node.create("capture")
    start = node.start(container)
    await asyncio.sleep(after + 0.001)

    start.cancel()

    assert await settled(node, container, False) == [MISS, ("SnapshotNotCaptured", "Interrupted")]


@on_a_node
async def test_health_check_that_crashes_says_nothing_of_the_snapshot(node):
    container = node.create("restore", {Step.HEALTH_CHECK: ["die"] * 9})

    assert await settled(node, container) == [RESTORED]
    assert node.scored == []


@on_a_node
async def test_health_check_that_crashes_once_is_run_again(node):
    unready = SnapshotError(Reason.NEVER_READY, "no")
    container = node.create("restore", {Step.HEALTH_CHECK: [unready, "die"]})

    assert await settled(node, container) == [RESTORED, ("SnapshotSetAside", "ReplicaFailed")]


@pytest.mark.parametrize(
    ("fault", "pods"),
    [
        (SnapshotError(Reason.RESTORE_FAILED, "CRIU says no"), 1),
        (Overdue(Reason.RESTORE_FAILED, "too slow"), 3),
        (SnapshotError(Reason.GPU_FAILED, "a bad GPU"), 3),
        ("stop", 3),
    ],
)
@on_a_node
async def test_how_many_failed_restores_set_a_snapshot_aside(node, fault, pods):
    for _ in range(pods):
        assert node.scored == []
        container = node.create("restore", {Step.RESTORE_MEMORY: [fault]})
        ((event, _),) = await settled(node, container)
        assert (event, container.status) == ("SnapshotFallback", "running")

    assert node.scored == ["set aside"]


@on_a_node
async def test_good_restore_wipes_out_earlier_timeouts(node):
    late = {Step.RESTORE_MEMORY: [Overdue(Reason.RESTORE_FAILED, "too slow")]}
    for faults in (late, late, {}, late, late):
        await settled(node, node.create("restore", faults))

    assert "set aside" not in node.scored


@pytest.mark.parametrize(("code", "scored"), [(0, []), (1, ["set aside"])])
@on_a_node
async def test_two_early_exits_count_only_if_they_are_failures(node, code, scored):
    for attempt in range(2):
        assert node.scored == []
        container = node.create("restore", pod="job", attempt=attempt)
        await node.start(container)
        await asyncio.sleep(10)
        container.exit(code)
        await settled(node, container, False)

    assert node.scored == scored


@pytest.mark.parametrize(("fault", "says"), [("stop", "was silent"), ("hang", "did not finish")])
@on_a_node
async def test_worker_that_overruns_is_killed_and_its_container_thawed(node, fault, says):
    container = node.create("capture", {Step.DUMP: [fault]})

    await settled(node, container)

    assert says in (detail := node.events_of(container)[-1].detail)
    assert "dump step" in detail


@on_a_node
async def test_restarted_proxy_answers_probes_of_a_container_that_is_still_frozen(node):
    container = node.create("capture", {Step.DUMP: ["stop"]})
    await at(node, container, Step.DUMP)

    node.restart_proxy()

    assert cri.ExecSyncResponse.FromString(await node.exec_sync(container, LIVENESS, 1)).stdout
    assert await settled(node, container, False) == [MISS, ("SnapshotNotCaptured", "Interrupted")]


@on_a_node
async def test_long_restore_outlasts_the_kubelets_call_and_a_restart_of_the_proxy(node):
    container = node.create("long restore")

    await asyncio.wait_for(node.start(container), 10)
    await asyncio.sleep(60)
    node.restart_proxy()

    assert container.folder.read_state().phase is Phase.RESTORING
    assert await settled(node, container, False) == [RESTORED]
    assert (container.status, node.scored) == ("running", ["healthy"])


@on_a_node
async def test_container_is_not_ready_until_its_long_restore_has_ended(node):
    container = node.create("long restore")
    await node.start(container)

    during = await node.exec_sync(container, ("ready",), 1)
    await asyncio.sleep(LONG_RESTORE + 5)
    after = await node.exec_sync(container, ("ready",), 1)

    assert [cri.ExecSyncResponse.FromString(r).exit_code for r in (during, after)] == [1, 0]


@pytest.mark.parametrize("fault", FAULTS)
@on_a_node
async def test_long_restore_that_fails_late_ends_its_container(node, fault):
    container = node.create("long restore", {Step.RESTORE_MEMORY: [fault]})

    await settled(node, container)

    (outcome,) = node.events_of(container)
    assert (outcome.event, outcome.has_restarted) == (Event.FALLBACK, True)
    assert container.status == "exited"


@on_a_node
async def test_deletion_does_not_wait_for_a_long_restore(node):
    container = node.create("long restore")
    await node.start(container)

    await asyncio.wait_for(node.stop(container), 5)

    assert await settled(node, container, False) == [("SnapshotFallback", "Interrupted")]
    assert node.scored == []


@on_a_node
async def test_the_supervisors_of_removed_containers_are_freed(node):
    in_memory = weakref.WeakSet()
    # Python's own collections come at no set time.
    gc.disable()
    try:
        for _ in range(2 * REMOVALS_PER_COLLECTION):
            container = node.create("restore")
            await node.start(container)
            in_memory.add(node.proxy.supervisors.by_id[container.id])
            await node.stop(container)
            await node.remove(container)
            await settled(node, container, start=False)
        # The last one was still in use during the collection.
        assert len(in_memory) <= 1
    finally:
        gc.enable()
