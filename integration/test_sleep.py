"""Idle containers sleep, and a request wakes the same process."""

import os
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from integration import cluster, expect, gpus, sleeping
from integration.gpus import column
from integration.sleeping import Client, asleep, latest, phase, put_to_sleep, stays

TIGHT = {"periodSeconds": 1, "failureThreshold": 1, "initialDelaySeconds": 4}
FETCH = "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/health')"


def init_of(pod):
    return cluster.run("pgrep", "-f", "[/]app/idle.py", "--newest").stdout.strip()


def resident(pid):
    status = cluster.path(f"/proc/{pid}/status").read_text()
    return int(re.search(r"VmRSS:\s+(\d+)", status)[1]) >> 10


def test_request_wakes_it_on_a_new_connection_or_an_old_one_and_keeps_its_address(namespace):
    pod = namespace.start(sleeping.template()).ready()
    birth, body = pod.get("/birth"), os.urandom(3 << 20)

    with Client(pod.addresses[0]) as old:
        assert old.get("/count") == 1
        cluster.wait_for(lambda: sleeping.condition(pod) == "True", pod.story)
        assert old.get("/count") == 2
        cluster.wait_for(
            lambda: old.get("/birth") and sleeping.condition(pod) == "False", pod.story
        )
    for address in pod.addresses:
        asleep(pod)
        with Client(address) as new:
            assert new.get(f"/client?body={len(body)}", body) == new.address
    # So much traffic closes the tap for a time.
    asleep(pod)

    assert (pod.get("/birth"), pod.restarts, pod.container()["ready"]) == (birth, 0, True)
    assert "Cause: traffic on port 8000." in pod.event("Awake")["message"]
    assert 'warmpod_wake_seconds_count{depth="ram"}' in cluster.get("127.0.0.1", "/metrics", 9478)


@pytest.mark.slow
def test_probes_scrapes_and_a_load_balancers_polls_neither_keep_it_awake_nor_wake_it(namespace):
    more = sleeping.with_certificate(namespace)
    probes = [
        {"httpGet": {"path": "/health", "port": 8443, "scheme": "HTTPS"}},
        {"tcpSocket": {"port": 8000}},
        {"exec": {"command": ["python3", "-c", FETCH]}, "timeoutSeconds": 5},
    ]
    pods = namespace.start_all(
        [sleeping.template("2s", livenessProbe=probe | TIGHT, **more) for probe in probes]
    )
    pods, first = [pod.ready() for pod in pods], pods[0]

    with Client(first.addresses[0]) as scraper:

        def poll():
            assert scraper.get("/metrics") + 1 == first.get("/metrics")
            assert scraper.get("/health") < first.get("/health")
            cluster.connect(first.addresses[0], cluster.PORT).close()
            time.sleep(0.1)
            return list(map(phase, pods)) == ["Asleep"] * 3

        cluster.wait_for(poll, first.story)
        stays(first, "Asleep", 4, poll)

        assert list(map(phase, pods)) == ["Asleep"] * 3
        assert not [event for pod in pods for event in pod.events() if event["reason"] == "Awake"]
        # It is the application's own route, whatever its name.
        assert [first.get("/v1/runs/7/metrics") for _ in range(2)] == [1, 2]
        first.event("Awake")

    for pod in pods:
        assert (pod.restarts, pod.container()["ready"]) == (0, True)
        assert not [event for event in pod.events("kubelet") if "Liveness" in event["message"]]


@pytest.mark.slow
def test_reply_that_is_slow_keeps_it_awake_and_one_that_has_paused_goes_on(namespace):
    pods = [pod.ready() for pod in namespace.start_many(sleeping.template(depth="disk"), 2)]

    with ThreadPoolExecutor() as pool:
        replies = pool.map(lambda p, url: p.get(f"{url}?seconds=4"), pods, ("/slow", "/stream"))
        assert "has no reply yet" in pods[0].event("KeptAwake")["message"]
        asleep(pods[1])

        assert list(replies) == [1, []]
    assert all(map(asleep, pods))


def working(name="work", **more):
    return cluster.template("workers", name, annotations=sleeping.annotations("1s", "disk"), **more)


@pytest.mark.slow
def test_work_after_a_reply_a_stream_and_a_heartbeat_all_go_on(namespace):
    pod = asleep(namespace.start(working()).ready())
    assert re.search(r"freed [23]\d\d.* MiB of RAM", latest(pod, "Asleep")["message"])

    pod.get("/job")
    cluster.wait_for(lambda: phase(pod) == "Running", pod.story)
    causes = set()
    while "job finished" not in pod.logs():
        causes.add(cluster.warmpod_json("explain", pod)["kept_awake_by"]["main"].split(",")[0])
    assert "it uses more than 5% of a CPU" in causes
    assert any("Cause: it uses more than 5%" in event["message"] for event in pod.events())

    with cluster.connect(asleep(pod).addresses[0], 9000) as line:
        line.sendall(b"speak\n")
        words = [(word, phase(pod)) for word in line.makefile()]
    assert words[3:] == [("word\n", "Running")] * 7
    (longest_gap,) = asleep(pod).get("/results")
    assert longest_gap < 1


def test_memory_that_is_on_disk_behaves_as_ever(namespace, shared):
    pod = namespace.start(working("churn", volumes=[("/signals", cluster.host_path(shared[0]))]))
    assert re.search(r"freed \d\d.* MiB of RAM", latest(asleep(pod), "Asleep")["message"])

    (shared[1] / "go").touch()

    assert "Cause: it started a process" in pod.event("Awake")["message"]
    cluster.wait_for(lambda: "fork" in pod.logs(), pod.story)
    assert pod.get("/wrong_areas") == []


def test_container_is_killed_if_its_pages_go_with_the_worker_and_the_proxy(namespace):
    pod = asleep(namespace.start(sleeping.template(depth="disk")).ready())
    init, worker = init_of(pod), cluster.shim_pid("sleep", pod.container_id)

    with cluster.stopped("warmpod"):
        cluster.run("kill", "-9", worker)

        cluster.wait_for(lambda: not cluster.path(f"/proc/{init}").exists(), "its death")

    pod.event("WakeFailed")
    assert pod.ready(restarts=1).get("/digest")


@pytest.mark.slow
def test_server_that_crashes_below_a_shell_does_not_pass_its_probes(namespace):
    command = ["sh", "-c", "python3 /app/idle.py 1; exec sleep 1000"]
    pod = asleep(namespace.start(sleeping.template(command=command)).ready())

    cluster.run("kill", "-9", init_of(pod))

    cluster.wait_for(lambda: not pod.container()["ready"], pod.story)
    assert "nothing listens on port 8000" in pod.event("Awake")["message"]


def test_gpu_work_keeps_it_awake_and_a_cuda_call_wakes_it_but_no_probe(namespace, driver_faults):
    probe = {"httpGet": {"path": "/devices", "port": 8000}} | TIGHT
    pod = namespace.start(gpus.on_gpus(annotations=sleeping.annotations(), livenessProbe=probe))
    (right,) = pod.ready().get("/digests")

    pod.get("/compute?seconds=4")
    cluster.wait_for(lambda: "on its GPU" in latest(pod, "KeptAwake")["message"], pod.story)
    pod.get("/devices_later?seconds=9")
    stays(asleep(pod), "Asleep", 2)

    cluster.wait_for(lambda: f"later: {right}" in pod.logs(), pod.story)
    assert "calls CUDA" in latest(pod, "Awake")["message"]
    assert pod.restarts == 0


@pytest.mark.slow
def test_stop_takes_no_other_models_place(namespace, driver_faults):
    (driver_faults / "gpu-mebibytes").write_text("24")
    hook = {"preStop": {"exec": {"command": ["python3", "-c", FETCH.replace("health", "devices")]}}}
    more = {
        "env": {"MEBIBYTES": "16"},
        "annotations": sleeping.annotations("1h"),
        "lifecycle": hook,
    }
    pods = []
    for _ in range(2):
        gpus.give_next([0])
        pods.append(namespace.start(gpus.on_gpus(**more)).ready())
        cluster.wait_for(lambda: sleeping.condition(pods[-1]), pods[-1].story)
    stopped, other = pods

    asleep(stopped).delete()

    assert phase(other) == "Running"
    assert not {"Asleep", "WakeFailed"} & {event["reason"] for event in other.events()}
    assert "WakeFailed" not in {event["reason"] for event in stopped.events()}


@pytest.mark.slow
def test_wake_waits_for_a_cold_start_that_takes_its_memory_late(namespace, driver_faults):
    (driver_faults / "gpu-mebibytes").write_text("24")
    env, annotations = {"MEBIBYTES": "16"}, sleeping.annotations("1h")
    gpus.give_next([0])
    sleeper = namespace.start(gpus.on_gpus(env=env, annotations=annotations)).ready()
    right = sleeper.get("/digests")
    put_to_sleep(sleeper)
    gpus.give_next([0])
    slow = env | {"FIRST": "print('loading'); time.sleep(3)"}
    cold = namespace.start(gpus.on_gpus(env=slow, annotations=annotations))
    cluster.wait_for(lambda: "loading" in cold.story(), cold.story)

    assert sleeper.get("/digests") == right

    assert cold.ready().get("/digests")
    assert (cold.restarts, sleeper.restarts) == (0, 0)


def test_disk_gives_the_ram_back_and_writes_only_what_has_changed(namespace):
    template = sleeping.template("1h", "disk", "auto", 512)
    expect.captured(namespace.start(template)).delete()
    pod = expect.restored(namespace.start(template))
    digests, init = pod.get("/change"), init_of(pod)

    put_to_sleep(pod)

    assert resident(init) < 50
    written = re.search(r"written ([\d.]+) MiB", latest(pod, "Asleep")["message"])
    assert float(written[1]) < 32
    cluster.run("warmpod", "rm", namespace.snapshots()[0]["id"])
    assert pod.get("/digest") == digests
    assert put_to_sleep(pod).get("/digest") == digests
    assert "written 5" in latest(pod, "Asleep")["message"]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("depth", ["ram", "disk"])
def test_no_request_is_lost_or_repeated_across_sleeps(namespace, depth):
    pod = put_to_sleep(namespace.start(sleeping.template("1h", depth)).ready())

    answers = sleeping.requests_across_sleeps(pod, 150, 15)

    assert (sorted(answers), pod.restarts) == (list(range(1, 151)), 0)


@pytest.mark.slow
def test_exec_and_port_forward_wake_it_and_its_pre_stop_hook_runs(namespace, shared):
    hook = {
        "preStop": {"exec": {"command": ["sh", "-c", f'python3 -c "{FETCH}" && touch /out/ran']}}
    }
    volumes = [("/out", cluster.host_path(shared[0]))]
    pod = namespace.start(sleeping.template(depth="disk", lifecycle=hook, volumes=volumes)).ready()

    asleep(pod).execute("python3", "-c", f"{FETCH}; import time; time.sleep(3); {FETCH}")
    assert sum(event["reason"] == "Awake" for event in pod.events()) == 1
    command = [cluster.NODE_EXEC, "timeout", "30", "kubectl", "-n", namespace.name, "port-forward"]
    with subprocess.Popen(
        [*command, asleep(pod).name, "18000:8000"], stdout=subprocess.PIPE
    ) as way:
        way.stdout.readline()
        assert cluster.get("127.0.0.1", "/count", 18000) == 1
        cluster.run(
            "kill", cluster.run("pgrep", "-f", f"^kubectl -n {namespace.name}").stdout.strip()
        )
    asleep(pod).delete()

    assert (shared[1] / "ran").exists()
    cluster.wait_for(lambda: not cluster.matching("-x", "warmpod sleep"), "the workers to exit")


@pytest.mark.slow
def test_it_wakes_while_there_is_no_proxy(namespace):
    pod = namespace.start(sleeping.template(depth="disk")).ready()
    digests, hold = pod.get("/digest"), cluster.path("/run/services/warmpod.hold")
    asleep(pod)

    hold.touch()
    try:
        cluster.run("kill", "-9", cluster.service_pid("warmpod"))
        assert pod.get("/digest") == digests
    finally:
        hold.unlink()

    assert asleep(pod).get("/digest") == digests
    cluster.wait_until_kubelet_reconnects(pod)
    assert pod.restarts == 0


@pytest.mark.slow
def test_it_stays_awake_and_says_why_if_the_disk_is_full(namespace):
    with cluster.configured("warmpod", store={"min_free": "900Ti"}):
        pod = namespace.start(sleeping.template(depth="disk"))

        assert "(DiskFull)" in pod.event("NotAsleep")["message"]
        assert (pod.get("/count"), phase(pod)) == (1, "Running")
        assert "must stay free" in cluster.run("warmpod", "sleep", pod, check=False).stderr


@pytest.mark.parametrize(("after", "depth", "value"), [("5", "ram", "'5'"), ("1s", "ssd", "'ssd'")])
def test_bad_value_gives_a_pod_that_runs_and_never_sleeps(namespace, after, depth, value):
    pod = expect.missed(namespace.start(sleeping.template(after, depth)), "BadAnnotation", value)

    assert "may sleep" in cluster.run("warmpod", "sleep", pod, check=False).stderr


@pytest.mark.slow
@pytest.mark.parametrize("depth", ["ram", "disk"])
def test_five_models_take_turns_on_a_gpu_that_fits_two(namespace, driver_faults, depth):
    pods = sleeping.sharing_a_gpu(namespace, 5, depth)
    right = [column(pod, "bytes") for pod in pods]

    def awake():
        """One that gives way hands its GPU over before it has finished falling asleep."""
        return [pod for pod in pods if phase(pod) not in ("FallingAsleep", "Asleep")]

    assert awake() == pods[3:]
    list(map(asleep, pods[:3]))
    stays(pods[3], "Running", 1)
    assert list(map(phase, pods)) == ["Asleep"] * 3 + ["Running"] * 2
    # A request that has only just ended counts as a use.
    assert [column(pods[index], "bytes") for index in (3, 0)] == [right[3], right[0]]
    assert awake() == [pods[0], pods[3]]

    with ThreadPoolExecutor(5) as pool:
        answers = pool.map(lambda pod: [column(pod, "bytes") for _ in range(6)], pods)

        assert list(answers) == [[one] * 6 for one in right]
    assert [pod.restarts for pod in pods] == [0] * 5
    metrics = cluster.get("127.0.0.1", "/metrics", 9478)
    assert float(re.search(r"\nwarmpod_gpu_freed_seconds_total (\S+)", metrics)[1]) > 3


@pytest.mark.slow
def test_model_gets_its_turn_although_the_others_are_never_idle(namespace, driver_faults):
    last, *busy = sleeping.sharing_a_gpu(namespace, 3)
    right = {pod: column(pod, "bytes") for pod in (last, *busy)}

    answered = []

    def keep_busy(pod):
        while not waiting.done():
            assert column(pod, "bytes") == right[pod]
            answered.append(pod)

    def ask_last():
        cluster.wait_for(lambda: min(map(answered.count, busy)) > 4, "the others to be busy")
        return column(last, "bytes")

    with ThreadPoolExecutor(9) as pool:
        waiting = pool.submit(ask_last)
        list(pool.map(keep_busy, busy * 4))

    assert waiting.result() == right[last]


@pytest.mark.slow
def test_model_that_fails_to_give_way_goes_on_serving(namespace, driver_faults):
    waiter, *others = sleeping.sharing_a_gpu(namespace, 3)
    right = [column(pod, "bytes") for pod in others]
    (driver_faults / "lock-fails").touch()

    def has_failed(pod):
        return any(event["reason"] == "NotAsleep" for event in pod.events())

    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(column, waiter, "bytes")
        cluster.wait_for(lambda: any(map(has_failed, others)), others[0].story)

        assert [column(pod, "bytes") for pod in others] == right
        (driver_faults / "lock-fails").unlink()
        put_to_sleep(others[0])
        assert waiting.result()
    assert [pod.restarts for pod in (waiter, *others)] == [0] * 3


def test_probes_pass_during_a_slow_wake_and_a_failed_wake_restarts_it(namespace, driver_faults):
    probe = {"httpGet": {"path": "/health", "port": 8000}} | TIGHT
    template = gpus.on_gpus(annotations=sleeping.annotations("1h"), livenessProbe=probe)
    pod = namespace.start(template).ready()
    right = column(pod, "bytes")
    put_to_sleep(pod)
    (driver_faults / "copy-milliseconds").write_text("4000")

    assert (column(pod, "bytes"), pod.restarts) == (right, 0)

    (driver_faults / "copy-milliseconds").unlink()
    put_to_sleep(pod)
    (driver_faults / "restore-fails").touch()
    assert "did not wake" in cluster.run("warmpod", "wake", pod, check=False).stderr
    assert "(GpuFailed)" in pod.event("WakeFailed")["message"]
    assert pod.ready(restarts=1).get("/devices")
