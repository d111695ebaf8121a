"""A replica has its own name, variables, credentials and random numbers."""

import base64
import json
from types import SimpleNamespace

import pytest

from integration import cluster, expect, model
from integration.cluster import field, template
from integration.node import images

TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount/token"
KEEPS_TOKEN = {"warmpod.io/accept": "token-read"}


@pytest.fixture(scope="module")
def pods():
    namespace = cluster.Namespace()
    env = {
        "POD_NAME": field("metadata.name"),
        "POD_IP": field("status.podIP"),
        "URL": "http://$(POD_IP):8000",
        "PYTHONPATH": "/app",
    }
    items = [{"path": "name", **field("metadata.name")}]
    volumes = [("/pod", {"downwardAPI": {"items": items}})]
    pod = template("identity", env=env, volumes=volumes, annotations=cluster.AUTO | KEEPS_TOKEN)
    donor = expect.captured(namespace.start(pod))
    service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "newcomer"}}
    namespace.apply({**service, "spec": {"ports": [{"name": "web", "port": 80}]}})
    pod["spec"]["dnsConfig"] = {"searches": ["replica.test"]}
    replica, twin = map(expect.restored, namespace.start_many(pod, 2))
    yield SimpleNamespace(namespace=namespace, donor=donor, replica=replica, twin=twin)
    namespace.delete()


@pytest.mark.parametrize("url", ["/variables", "/in_worker?name=variables"])
def test_python_process_has_the_new_pods_variables(pods, url):
    variables, address = pods.replica.get(url), pods.replica.addresses[0]

    assert variables["HOSTNAME"] == variables["POD_NAME"] == pods.replica.name
    assert (variables["POD_IP"], variables["URL"]) == (address, f"http://{address}:8000")
    assert variables["NEWCOMER_SERVICE_PORT_WEB"] == "80"
    assert variables["SET_BY_PROGRAM"] == "mine"


def test_hostname_and_the_kubelets_files_are_the_new_pods(pods):
    replica = pods.replica
    claims = replica.get(f"/read?path={TOKEN}").split(".")[1]

    assert replica.get("/hostname") == replica.get("/node") == replica.name
    assert replica.get("/read?path=/pod/name") == replica.name
    assert "replica.test" in replica.get("/read?path=/etc/resolv.conf")
    claimed = json.loads(base64.urlsafe_b64decode(claims + "=="))["kubernetes.io"]["pod"]["name"]
    assert claimed == replica.name


def test_other_runtimes_find_the_values_in_a_file(pods):
    identity = json.loads(pods.replica.execute("cat", "/.warmpod/identity.json"))

    assert identity["restored"] is True
    assert identity["environment"]["POD_NAME"] == pods.replica.name


@pytest.mark.parametrize("url", ["/draw", "/in_worker?name=draw"])
def test_replicas_draw_different_random_numbers(pods, url):
    draws = [pod.get(url) for pod in (pods.donor, pods.replica, pods.twin)]

    for source in draws[0]:
        assert len({draw[source] for draw in draws}) == 3, source


def test_pods_from_a_capture_of_a_replica_have_their_own_names_and_numbers(namespace):
    serving = expect.cloned(
        namespace, template("identity", annotations=cluster.AUTO | KEEPS_TOKEN)
    )[1]
    cluster.run("warmpod", "capture", serving, "--name", "again")

    named = template("identity", annotations={"warmpod.io/from": "again"})
    copies = [serving, *map(expect.restored, namespace.start_many(named, 2))]

    assert [pod.get("/variables")["HOSTNAME"] for pod in copies] == [pod.name for pod in copies]
    draws = [pod.get("/draw") for pod in copies]
    for source in draws[0]:
        assert len({draw[source] for draw in draws}) == 3, source


def test_seed_that_the_program_chose_is_kept(pods):
    assert pods.replica.get("/draw_chosen") == pods.donor.get("/draw_chosen")


def test_images_own_sitecustomize_still_runs(pods):
    assert pods.replica.get("/customised") == "/usr/lib/python3.11/sitecustomize.py"


def test_audit_names_the_token_that_was_read(pods):
    (snapshot,) = pods.namespace.snapshots()

    (finding,) = cluster.warmpod_json("inspect", snapshot["id"])["audit"]

    assert finding["kind"] == "token-read"
    assert TOKEN in finding["what"]
    assert finding["advice"] in cluster.run("warmpod", "inspect", snapshot["id"]).stdout


@pytest.mark.slow
@pytest.mark.parametrize("seed", [[], ["7"]])
def test_numpy_and_pytorch_differ_unless_the_program_chose_their_seed(namespace, seed):
    model.load()
    donor, replica = expect.cloned(namespace, template("seeds", *seed, image=images.MODEL_SERVER))

    first, second = donor.get("/draw"), replica.get("/draw")

    assert {name for name in first if first[name] == second[name]} == (
        set(first) if seed else set()
    )


def test_pod_name_on_the_command_line_starts_cold_unless_waved_through(namespace):
    env = {"POD_NAME": field("metadata.name")}
    allowed = {**cluster.AUTO, "warmpod.io/ignore-env": "POD_NAME"}

    expect.missed(namespace.start(template("plain", "$(POD_NAME)", env=env)), "$(POD_NAME)")
    expect.cloned(namespace, template("plain", "$(POD_NAME)", env=env, annotations=allowed))


def test_program_that_copied_its_address_is_not_captured(namespace):
    env = {"POD_IP": field("status.podIP"), "COPY": "POD_IP"}

    pod = namespace.start(template("plain", env=env))

    expect.not_captured(pod, "read POD_IP at plain.py", "own-name")


@pytest.mark.slow
def test_member_restores_only_as_itself_and_with_its_own_oom_score(namespace):
    def member(name, memory):
        pod = template(
            "plain", env={"COPY": "HOSTNAME"}, resources={"requests": {"memory": memory}}
        )
        pod["metadata"] |= {"name": name, "labels": {"statefulset.kubernetes.io/pod-name": name}}
        namespace.apply({"apiVersion": "v1", "kind": "Pod", **pod})
        return cluster.Pod(namespace.name, name)

    first = expect.captured(member("rank-0", "20Mi"))
    birth, score = first.get("/birth"), first.get("/read?path=/proc/self/oom_score_adj")
    second = member("rank-1", "20Mi")
    first.delete()
    again = member("rank-0", "500Mi").ready()

    assert expect.missed(second, "member").get("/copy") == "rank-1"
    assert (again.get("/birth"), again.get("/copy")) == (birth, "rank-0")
    assert int(again.get("/read?path=/proc/self/oom_score_adj")) < int(score)
