"""A pod that is drained or deleted is saved, and the pod that takes its place goes on."""

import json
from contextlib import suppress

import pytest

from integration import cluster, expect, gpus, resuming, servers, sharing, sleeping
from integration.resuming import RESUME, bare, goes_on, next_pod, saved, stepper

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def s3(node, tmp_path_factory):
    store = {"shared": f"s3://{servers.BUCKET}/resume", "lease": "6s", "retention_check": "2s"}
    with sharing.s3(tmp_path_factory.mktemp("s3")) as server, cluster.with_store(**store):
        yield server


def condition(pod):
    conditions = pod.read()["status"]["conditions"]
    return next((c["reason"] for c in conditions if c["type"] == "warmpod.io/Restored"), None)


def shared_ids():
    return {found["id"] for found in cluster.warmpod_json("ls", "--shared")}


def fresh(pod, before, *words):
    expect.missed(pod, *words)
    assert pod.get("/state")["life"] != before["life"]
    return pod


def test_bare_pod_resumes_on_its_node_without_a_store_and_in_place_of_its_hook(namespace, shared):
    hook = {"preStop": {"exec": {"command": ["sh", "-c", "kill 1; sleep 5"]}}}
    template = stepper(log=shared[0], lifecycle=hook)
    first = expect.missed(bare(namespace, template), "no earlier pod has left a save")
    before = first.get("/state")
    first.delete()
    assert "on this node alone" in saved(first)

    second = bare(namespace, template)

    goes_on(second, before)
    assert "SIGTERM" not in (steps := resuming.steps_by_life(shared[1])[before["life"]])
    assert resuming.has_run_once(steps)
    cluster.wait_for(lambda: condition(second) == "Resumed", "the condition")
    cluster.wait_for(lambda: not namespace.snapshots(), "the save to go")
    expect.without_warning(second)


@slow
def test_job_goes_on_through_two_drains_of_two_nodes(namespace, s3):
    with sharing.second_node(namespace):
        resuming.job(
            namespace,
            stepper(),
            podFailurePolicy=resuming.IGNORING_DISRUPTIONS,
            podReplacementPolicy="Failed",
            backoffLimit=0,
        )
        first = next_pod(namespace).ready()
        before = first.get("/state")

        second = resuming.drain(namespace, first)
        before = goes_on(second, before)
        third = resuming.drain(namespace, second, first)

        goes_on(third, before)
        cluster.wait_for(lambda: not shared_ids(), "the saves to go")
        cluster.wait_for(lambda: not namespace.snapshots(), "this node's copy to go")


def test_save_that_cannot_end_in_time_is_not_begun(namespace, shared, s3):
    pod = bare(namespace, stepper(grace=3, log=shared[0])).ready()

    pod.delete()

    assert "set terminationGracePeriodSeconds: 10" in pod.event("NotSaved")["message"]
    (steps,) = resuming.steps_by_life(shared[1]).values()
    assert steps[-1] == "SIGTERM" and not namespace.snapshots()


@slow
def test_successor_that_comes_early_waits_for_the_save(namespace, s3, slow_dumps):
    resuming.job(namespace, stepper(), suspend=False)
    first = next_pod(namespace).ready()
    before = first.get("/state")
    # The Job would count a deletion as a failure, and make the next pod only after ten seconds.
    first.kubectl("patch", "job/job", "--type=merge", "-p", '{"spec": {"suspend": true}}')
    cluster.wait_for(slow_dumps.exists, "the dump")
    first.kubectl("patch", "job/job", "--type=merge", "-p", '{"spec": {"suspend": false}}')

    goes_on(next_pod(namespace, first), before)


@slow
def test_stateful_set_that_is_scaled_to_zero_goes_on_and_a_changed_one_does_not(namespace, s3):
    def scaled_down_and_up(pod, template, meanwhile=lambda: None):
        resuming.stateful_set(namespace, stepper(), 0)
        cluster.wait_for(lambda: "kind" not in pod.read(), "the pod to go")
        meanwhile()
        resuming.stateful_set(namespace, template)
        return next_pod(namespace, pod)

    def is_listed():
        listing = cluster.kubectl("-n", namespace.name, "get", "snapshotreports", "-ojson")
        return any(
            s.get("isSave") for r in json.loads(listing)["items"] for s in r.get("snapshots", [])
        )

    resuming.stateful_set(namespace, stepper())
    before = (first := next_pod(namespace).ready()).get("/state")
    second = scaled_down_and_up(first, stepper(), lambda: cluster.wait_for(is_listed, "a report"))
    before = goes_on(second, before)

    third = scaled_down_and_up(second, stepper(env={"MODE": "other"}))

    save = saved(second).split()[2]
    fresh(third, before, "env MODE differs", f"warmpod.io/from: {save}")
    naming = stepper(annotations={"warmpod.io/from": save})
    expect.missed(bare(namespace, naming)).delete()
    goes_on(scaled_down_and_up(third, naming), before)
    cluster.wait_for(lambda: save not in shared_ids(), "the save to go once it has been used")


@slow
def test_held_file_that_has_changed_gives_a_cold_start(namespace, shared, s3):
    template = stepper(volumes=[("/data", cluster.host_path(shared[0]))])
    command = template["spec"]["containers"][0]["command"]
    command[:0] = "sh", "-c", 'exec "$@" 7</data/held', "sh"
    (shared[1] / "held").write_text("old")
    before = (first := bare(namespace, template).ready()).get("/state")
    first.delete()
    (shared[1] / "held").write_text("new")

    fresh(bare(namespace, template), before, "FilesChanged", "/data/held", "The save is kept")


@slow
def test_crash_and_failed_probe_start_afresh_in_spite_of_a_periodic_save(namespace, shared, s3):
    alive = {"exec": {"command": ["sh", "-c", "! rm /log/hung"]}, "periodSeconds": 1}
    template = stepper(every="2s", log=shared[0], livenessProbe=alive | {"failureThreshold": 1})
    pod = bare(namespace, template).ready()
    lives = [pod.get("/state")["life"]]
    saved(pod)

    (shared[1] / "hung").touch()
    lives.append(pod.ready(restarts=1).get("/state")["life"])
    count = len([event for event in pod.events() if event["reason"] == "Saved"])
    saved(pod, count)
    with suppress(OSError):
        pod.get("/leave?status=1")
    lives.append(pod.ready(restarts=2, timeout=60).get("/state")["life"])

    assert len(set(lives)) == 3
    assert resuming.steps_by_life(shared[1])[lives[0]][-1] == "SIGTERM"


@slow
def test_periodic_save_is_skipped_if_it_would_make_a_sleep_endless(namespace):
    template = stepper(every="2s", grace=1)
    # Without -S it would have the agent, whose signal ends the call.
    nap = "python3 -S -c 'import ctypes; ctypes.CDLL(None).poll(None, 0, 600000)'"
    template["spec"]["containers"][0]["command"][:0] = "sh", "-c", f'{nap} & exec "$@"', "sh"

    pod = bare(namespace, template).ready()

    assert "set a longer warmpod.io/save-every" in pod.event("NotSaved")["message"]


@slow
def test_job_that_is_made_again_is_a_new_job(namespace, s3):
    resuming.job(namespace, stepper(every="2s"))
    before = (first := next_pod(namespace).ready()).get("/state")
    saved(first)
    first.kubectl("delete", "job/job")
    cluster.wait_for(lambda: "kind" not in first.read(), "the pod to go")

    resuming.job(namespace, stepper())

    fresh(next_pod(namespace, first), before, "no earlier pod")
    assert any("NoSuccessor" in event["message"] for event in first.events())
    cluster.wait_for(lambda: not namespace.snapshots(), "the save to go with its owner")


@slow
def test_save_goes_with_its_stateful_set(namespace, s3):
    resuming.stateful_set(namespace, stepper())
    first = next_pod(namespace).ready()
    resuming.stateful_set(namespace, stepper(), 0)
    save = saved(first).split()[2]
    assert save in shared_ids()

    first.kubectl("delete", "statefulset/set")

    cluster.wait_for(lambda: save not in shared_ids(), "the save to go with its owner")


@slow
def test_periodic_save_sends_what_changed_and_outlives_its_node(namespace, s3):
    def sent(message):
        number, unit = message.partition(". ")[2].split()[:2]
        return float(number) * {"KiB": 1 / 1024, "MiB": 1}[unit]

    template = stepper(256, every="4s")
    with sharing.second_node(namespace):
        first = bare(namespace, {**template, "spec": template["spec"] | {"nodeName": "second"}})
        before = first.ready().get("/state")
        whole, part = sent(saved(first)), sent(saved(first, 1))
        assert whole > 256 and part < 16

    goes_on(bare(namespace, template), before)


@slow
def test_deployment_is_refused_with_the_reason(namespace):
    namespace.deploy("web", stepper(grace=1))

    message = namespace.new_pod("web").ready().event("NotSaved")["message"]

    assert "no pod of a Deployment takes the place" in message


@slow
def test_parallel_job_is_refused_unless_it_is_indexed(namespace):
    resuming.job(namespace, stepper(grace=1), parallelism=2)

    message = next_pod(namespace).ready().event("NotSaved")["message"]

    assert "set completionMode: Indexed" in message


@slow
def test_each_index_of_a_job_goes_on_from_its_own_save(namespace, s3):
    def pods(*known):
        first = next_pod(namespace, *known)
        both = first, next_pod(namespace, first, *known)
        return sorted(both, key=lambda pod: pod.name)

    def suspend(value):
        patch = json.dumps({"spec": {"suspend": value}})
        cluster.kubectl("-n", namespace.name, "patch", "job/job", "--type=merge", "-p", patch)

    resuming.job(namespace, stepper(), parallelism=2, completions=2, completionMode="Indexed")
    old = pods()
    lives = [pod.ready().get("/state")["life"] for pod in old]
    suspend(True)
    for pod in old:
        saved(pod)
    suspend(False)

    new = [resuming.resumed(pod).ready() for pod in pods(*old)]

    assert [pod.get("/state")["life"] for pod in new] == lives


@slow
def test_pod_that_was_given_up_for_dead_ends_once_its_save_runs_elsewhere(namespace, s3):
    template = stepper(every="5s")
    with sharing.second_node(namespace):
        first = bare(namespace, {**template, "spec": template["spec"] | {"nodeName": "second"}})
        before = first.ready().get("/state")
        address = first.addresses[0]
        saved(first)
        with resuming.cut_off_second_node() as reconnect_proxy:
            first.kubectl("delete", "pod", "bare", "--force", "--grace-period=0")
            here = {**template, "spec": template["spec"] | {"nodeName": "node"}}
            goes_on(successor := bare(namespace, here), before)
            assert cluster.get(address, "/state")["life"] == before["life"]

            reconnect_proxy()

            cluster.wait_for(lambda: not resuming.answers(address), "the old pod to end")
        assert successor.get("/state")["life"] == before["life"] and successor.restarts == 0


@slow
def test_sleeping_process_moves_to_another_gpu(namespace, driver_faults, s3):
    annotations = RESUME | {"warmpod.io/sleep-after": "1h"}
    template = resuming.with_grace(
        gpus.on_gpus(annotations=annotations, env={"USES": "random"}), 60
    )
    gpus.give_next([0])
    first = bare(namespace, template).ready()
    before = gpus.column(first, "bytes")
    sleeping.put_to_sleep(first).delete()
    saved(first)
    gpus.give_next([5])

    second = resuming.resumed(bare(namespace, template)).ready()

    assert (gpus.column(second, "bytes"), gpus.column(second, "gpu")) == (before, [5])


@slow
def test_warm_pod_is_reseeded_once_and_then_goes_on(namespace, s3):
    template = stepper(annotations=RESUME | cluster.AUTO)
    expect.captured(namespace.start(resuming.with_grace(template, 1)))
    first = expect.restored(bare(namespace, resuming.with_grace(template, 60)))
    before = first.get("/state")
    first.delete()

    second = resuming.resumed(bare(namespace, template)).ready()

    assert not before["is_whole"] and second.get("/state")["steps"] > before["steps"]
    assert second.get("/hostname") == "bare"
