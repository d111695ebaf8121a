"""A snapshot goes to another namespace, so that the first pod of a release restores."""

import pytest

from integration import cluster, expect, plugin, sharing
from integration.cluster import field, template

TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount/token"
WITH_SECRET = {"HF_TOKEN": plugin.from_secret("hub", "token"), "START_SECONDS": "4"}


@pytest.fixture
def prod():
    yield (made := cluster.Namespace())
    made.delete()


def test_first_pod_restores_once_its_namespace_holds_the_same_secret(namespace, prod):
    plugin.secret(namespace, "hub", token="abc", unused="1")
    source = expect.captured(namespace.start(template("plain", env=WITH_SECRET)))
    (snapshot,) = plugin.listed(namespace)
    promote = "promote", snapshot["id"], "-n", namespace.name, "--to-namespace", prod.name
    half, whole = (
        plugin.user("half", "edit", namespace),
        plugin.user("whole", "edit", namespace, prod),
    )

    assert "verb get on the resource serviceaccounts" in plugin.refusal(*promote, half)
    assert "Secret 'hub', which" in plugin.refusal(*promote, whole)
    plugin.secret(prod, "hub", token="abd")
    assert "has with another value" in cluster.run("warmpod", *promote, check=False).stderr
    assert prod.snapshots() == []
    plugin.secret(prod, "hub", token="abc")

    made = plugin.read(*promote, whole)

    assert made["promoted_from"] == f"{namespace.name}/{snapshot['id']}"
    cluster.run("warmpod", "rm", "-n", namespace.name)
    first = expect.restored(prod.start(template("plain", env=WITH_SECRET)))
    assert first.get("/birth") == source.get("/birth")
    assert first.execute("cat", TOKEN.replace("token", "namespace")) == prod.name
    expect.missed(prod.start(template("plain", env={**WITH_SECRET, "A": "b"})), "env A differs")


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"READ": TOKEN}, f"read the token '{TOKEN}'"),
        ({"READ": TOKEN.replace("token", "namespace")}, "serviceaccount/namespace'"),
        ({"WHERE": field("metadata.namespace")}, "knows its namespace from 'WHERE'"),
        ({"COPY": "DB_SERVICE_HOST"}, "knows its namespace from 'DB_SERVICE_HOST'"),
    ],
)
def test_snapshot_that_is_tied_to_its_namespace_is_refused(namespace, prod, env, words):
    about = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "db"}}
    namespace.apply({**about, "spec": {"ports": [{"port": 5432}]}})
    accepting = {**cluster.AUTO, "warmpod.io/accept": "token-read"}
    expect.captured(namespace.start(template("plain", env=env, annotations=accepting)))
    (snapshot,) = namespace.snapshots()

    done = cluster.run(
        "warmpod", "promote", snapshot["id"], "--to-namespace", prod.name, check=False
    )

    assert (done.returncode, prod.snapshots()) == (1, [])
    assert words in done.stderr


@pytest.mark.slow
def test_recipe_from_ci_through_a_registry_to_a_warm_rollout(namespace, prod, tmp_path):
    """The one node plays both clusters, each with its own cluster key and no other."""
    key, keys = cluster.path("/etc/warmpod/cluster.key"), {}
    usual = key.read_bytes() if key.exists() else b""
    for name in ("prod", "ci"):
        key.unlink(missing_ok=True)
        cluster.run("warmpod", "key", "new")
        keys[name] = key.read_bytes(), cluster.run("warmpod", "key", "public").stdout.strip()
    for place in (namespace, prod):
        plugin.secret(place, "hub", token="abc")
    cluster.path("/mnt/prod").mkdir(parents=True)
    try:
        with sharing.registry(tmp_path) as server:
            image, listed = f"{server.address}/llm:v2", [f"http://{server.address}"]
            to = "--to-namespace", prod.name
            with cluster.with_store(registries=listed):
                namespace.deploy("llm", template("plain", env=WITH_SECRET))
                birth = expect.captured(namespace.new_pod("llm")).get("/birth")
                (snapshot,) = plugin.listed(namespace, 1, "-l", "app=llm")
                sending = "promote", snapshot["id"], "-n", namespace.name, *to, "--image"
                assert "may not call" in plugin.refusal(*sending, "a.example/b", "--plain")
                plugin.run(*sending, image, "--recipient", keys["prod"][1])
                namespace.delete()
            key.write_bytes(keys["prod"][0])
            with cluster.with_store(registries=listed, shared="/mnt/prod"):
                assert "is not trusted" in plugin.refusal("promote", image, *to)
                with cluster.configured("warmpod", security={"trusted_keys": [keys["ci"][1]]}):
                    plugin.run("promote", image, *to)
                    sharing.forget_locally(prod)
                    assert "on node" in plugin.run("pull", "-n", prod.name, "--node", "node").stdout
                    prod.deploy("llm", template("plain", env=WITH_SECRET))
                    assert expect.restored(prod.new_pod("llm")).get("/birth") == birth
                    sharing.forget_locally(prod)
                    second = prod.start(template("plain", env=WITH_SECRET))
                    assert expect.restored(second).get("/birth") == birth
    finally:
        key.write_bytes(usual) if usual else key.unlink()
        cluster.run("rm", "-r", "/mnt/prod")
