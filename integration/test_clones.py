"""With the one annotation, a restored pod is right and has no warning, or the pod starts cold."""

import pytest

from integration import cluster, expect
from integration.cluster import AUTO, field, host_path, template
from integration.workloads import clones


@pytest.fixture(scope="module")
def peer():
    home = cluster.Namespace()
    yield home.start(template("clones", "peer", annotations={})).ready()
    home.delete()


@pytest.fixture
def case(peer, shared):
    def case(name, volumes=(), **more):
        data = [("/data", host_path(shared[0])), *volumes]
        return template("clones", name, env={"PEER": peer.addresses[0]}, volumes=data, **more)

    return case


def condition(pod, reason):
    def found():
        listed = pod.read()["status"]["conditions"]
        return [
            c for c in listed if (c["type"], c.get("reason")) == ("warmpod.io/Restored", reason)
        ]

    return cluster.wait_for(found, lambda: f"{reason} in {pod.read()['status']['conditions']}")[0]


NAME_FILE = {"downwardAPI": {"items": [{"path": "name", **field("metadata.name")}]}}
# The kind of finding, and words that name the thing.
COLD = {
    "login": ("peer-call", f"port {clones.FILES}"),
    "download_and_register": ("peer-call", f"port {clones.FILES}"),
    "datagram": ("peer-call", "port 7946"),
    "database": ("outside-connection", f"port {clones.ROWS}"),
    "own_address": ("own-name", "its own address at clones.py"),
    "own_file": ("shared-file", ".jsonl"),
    "own_directory": ("shared-file", "/data/tmp"),
    "pool": ("shared-pages", "more memory"),
    "landlock": ("sandbox", "Landlock"),
    "token": ("token-read", "serviceaccount/token"),
    "name_file": ("pod-file-read", "/about/name"),
}


def test_start_up_that_holds_for_one_pod_is_not_captured(namespace, case):
    pods = namespace.start_all([case(name, [("/about", NAME_FILE)]) for name in COLD])

    for pod, (kind, words) in zip(pods, COLD.values(), strict=True):
        expect.not_captured(pod, "(Unsafe)", words, f"list {kind} in warmpod.io/accept")
        assert words in condition(pod, "Unsafe")["message"]


def test_process_without_the_agent_would_take_its_client_for_root(namespace, case):
    accepting = {**AUTO, "warmpod.io/accept": "random-state"}
    command = ["python3", "-BS", "/app/clones.py", "peer_identity"]
    pod = case("", command=command, annotations=accepting, securityContext={"runAsUser": 1000})

    expect.not_captured(namespace.start(pod), "SO_PEERCRED", "user 1000")


@pytest.mark.slow
def test_workload_that_cannot_be_captured_shows_why_and_the_advice_works(namespace, case):
    for words in ("Unsafe", "Unsafe", "CaptureBackoff"):
        pod = expect.not_captured(namespace.start(case("login")), words)

    assert "peer-call" in condition(pod, "Unsafe")["message"]
    rows = cluster.warmpod_json("status")["workloads"]
    assert [row["misses"] for row in rows if row["namespace"] == namespace.name] == [{"Unsafe": 3}]
    hook = {**AUTO, "warmpod.io/after-restore": "python __main__:login"}
    expect.without_warning(expect.cloned(namespace, case("login", annotations=hook))[1])


def test_harmless_start_ups_restore_rightly_and_without_a_warning(namespace, case):
    as_user = {"securityContext": {"runAsUser": 1000, "runAsGroup": 2000}}
    templates = {
        "harmless_calls": case("harmless_calls"),
        "landlock_in_a_helper": case("landlock_in_a_helper"),
        "pool_with_model": case("pool_with_model", resources={"limits": {"memory": "128Mi"}}),
        "half_closed": case("half_closed"),
        "peer_identity": case("peer_identity", **as_user),
        "killed_child": case("killed_child"),
        "cpu_clock": case("cpu_clock"),
        "later_child": case("later_child"),
    }
    for pod in namespace.start_all(list(templates.values())):
        expect.captured(pod)

    pods = {name: expect.restored(namespace.start(each)) for name, each in templates.items()}

    answers = {name: expect.without_warning(pod).get("/answer") for name, pod in pods.items()}
    assert answers["pool_with_model"] == 40 << 20
    assert answers["half_closed"] == ["question?"] * 20
    assert answers["peer_identity"] == [[1000, 2000]] * 5
    assert answers["killed_child"] == -9
    assert min(answers["cpu_clock"]) >= 0
    assert answers["later_child"] == pods["later_child"].name


def test_only_the_containers_own_calls_count(namespace, case):
    def with_sidecar(name):
        pod, sidecar = case(name), case("chatter")["spec"]["containers"][0]
        del sidecar["readinessProbe"]
        pod["spec"]["containers"].append({**sidecar, "name": "sidecar"})
        return pod

    quiet, caller = namespace.start_all(
        [*map(with_sidecar, ("slow_harmless_calls", "sidecar_login"))]
    )

    expect.captured(quiet)
    expect.not_captured(caller, f"another container's port {clones.FILES}")


@pytest.mark.slow
def test_rollout_restart_downloads_again_and_scaling_restores(namespace, case, peer):
    peer.get("/answer?model=v1")
    namespace.deploy("llm", case("download"))
    first = expect.captured(namespace.new_pod("llm"))
    peer.get("/answer?model=v2")

    first.kubectl("rollout", "restart", "deployment/llm")

    second = expect.captured(namespace.new_pod("llm", first))
    assert "under another pod template" in second.event("SnapshotMiss")["message"]
    first.kubectl("scale", "deployment/llm", "--replicas=2")
    third = expect.restored(namespace.new_pod("llm", first, second))
    assert [expect.without_warning(pod).get("/answer") for pod in (second, third)] == ["v2"] * 2


@pytest.mark.slow
def test_one_pod_renews_an_old_snapshot_while_another_restores(namespace, case, peer):
    peer.get("/answer?model=v1")
    expect.captured(namespace.start(case("download")))
    peer.get("/answer?model=v2")
    impatient = case("download", annotations={**AUTO, "warmpod.io/max-age": "1s"})

    with cluster.delayed("checkpoint", 4):
        renewer = namespace.start(impatient)
        assert "SnapshotTooOld" in renewer.event("SnapshotMiss")["message"]
        meanwhile = expect.restored(namespace.start(impatient))
        expect.captured(renewer)

    later = expect.restored(namespace.start(case("download")))
    assert [pod.get("/answer") for pod in (meanwhile, renewer, later)] == ["v1", "v2", "v2"]


def test_row_that_another_writer_changes_during_the_load_is_noticed(namespace, case, shared):
    def execute(statement):
        code = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).executescript(sys.argv[2])"
        cluster.run("python3", "-c", code, f"{shared[0]}/rows.db", statement)

    execute("create table rows as select 'old' as value")
    pod = namespace.start(case("slow_reader"))
    cluster.wait_for(lambda: pod.age and "read" in pod.logs(), "the pod to read the row")

    execute("update rows set value = 'new'")

    expect.not_captured(pod, "FilesChanged", "rows.db")


@pytest.mark.parametrize("wrapper", ["export PYTHONPATH=/tmp; exec python3", "exec python3 -E"])
def test_agent_reaches_python_whatever_a_wrapper_does(namespace, case, wrapper):
    pod = case("", command=["sh", "-c", f"{wrapper} -B /app/clones.py random_numbers"])
    expect.captured(namespace.start(pod))

    pods = [expect.restored(namespace.start(pod)) for _ in range(2)]

    numbers, names = zip(*(expect.without_warning(pod).get("/answer") for pod in pods), strict=True)
    assert len(set(numbers)) == 2
    assert names == tuple(pod.name for pod in pods)


@pytest.mark.slow
def test_restore_that_the_oom_killer_ends_names_that_cause(namespace, case):
    accepting = {**AUTO, "warmpod.io/accept": "shared-pages"}
    pod = case("pool", annotations=accepting, resources={"limits": {"memory": "128Mi"}})
    with cluster.configured("warmpod", capture={"trial": False}):
        expect.captured(namespace.start(pod))

        second = expect.fell_back(namespace.start(pod), "MemoryLimit", "OOM killer")

    assert second.get("/answer") == 40 << 20
