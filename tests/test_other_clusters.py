"""What a command may touch in a store that clusters share."""

import os
import time

import pytest
from msgspec.structs import replace

from tests.cluster_of_two import HOST, capture, nodes, unwatched
from warmpod.api.errors import WarmpodError
from warmpod.cli import main, requested
from warmpod.kube import facts
from warmpod.kube.api import ApiError
from warmpod.kube.objects import Action, Order
from warmpod.snapshot.manifest import NamespaceBindings
from warmpod.store.local import Store
from warmpod.transfer.shared import SharedStore


class Shared:
    """`node` has no copy of any of the snapshots."""

    def __init__(self, top):
        (top / "share").mkdir()
        self._source, self.node = nodes(top, str(top / "share"))
        self.node = self.node.changed(kubernetes_kubeconfig=str(top / "kubeconfig"))
        self.ours = self._publish("here", "prod", "Deployment/llm")
        self.other_workloads = self._publish("here", "prod", "Deployment/web")
        self.other_namespaces = self._publish("here", "test", "Deployment/llm")
        self.other_clusters = self._publish("there", "prod", "Deployment/llm")

    def _publish(self, cluster, namespace, workload):
        fields = {"ties": NamespaceBindings(cluster=cluster), "controller": workload}
        fields |= {"created": time.time() - 60, "labels": {"app": workload[-3:]}}
        fields["host"] = replace(HOST, architecture=os.uname().machine, kernel=os.uname().release)
        image = f"{cluster}:{workload[-3:]}"
        found = capture(self._source, 10, namespace, image, owner=cluster, hint=image, **fields)
        SharedStore(self._source).publish(found, unwatched)
        return found.id

    def ask(self, action, *names):
        order = Order("node", action, names, in_shared_store=True)
        return set(requested.carry_out(self.node, "prod", order)[0])

    def run(self, line):
        arguments = main.parser().parse_args(line.split())
        arguments.run(self.node, arguments)

    def ids(self):
        return set(SharedStore(self.node).ids())


@pytest.fixture
def shared(tmp_path, monkeypatch):
    monkeypatch.setattr(facts, "cluster", lambda _: "here")
    return Shared(tmp_path)


def test_rm_takes_only_that_workload_of_this_namespace_and_cluster(shared):
    before = shared.ids()

    assert shared.ask(Action.REMOVE_DRY_RUN, "deployment/llm") == {shared.ours}
    assert shared.ask(Action.REMOVE, shared.other_clusters, shared.other_namespaces) == set()
    assert shared.ids() == before and len(before) == 4

    assert shared.ask(Action.REMOVE, "deployment/llm") == {shared.ours}
    assert shared.ask(Action.REMOVE) == {shared.other_workloads}
    assert shared.ids() == {shared.other_namespaces, shared.other_clusters}


def test_pull_fetches_nothing_of_another_cluster(shared):
    with pytest.raises(WarmpodError, match="no snapshot"):
        shared.ask(Action.PULL, shared.other_clusters)
    assert Store(shared.node.store_dir).find() == []

    assert shared.ask(Action.PULL, shared.ours) == {shared.ours}


def test_pull_of_a_namespace_fails_if_only_another_cluster_has_its_snapshots(shared):
    shared.ask(Action.REMOVE)

    with pytest.raises(WarmpodError, match="no snapshot of namespace"):
        shared.ask(Action.PULL)


@pytest.mark.parametrize("has_joined", [True, False])
def test_pull_on_a_node_leaves_out_other_clusters_once_it_is_in_one(shared, has_joined):
    if not has_joined:
        shared.node = shared.node.changed(kubernetes_kubeconfig="")

    shared.run("pull -n prod")

    pulled = {found.id for found in Store(shared.node.store_dir).find()}
    assert pulled == {
        shared.ours,
        shared.other_workloads,
        *[shared.other_clusters] * (not has_joined),
    }


@pytest.mark.parametrize("choice", ["-n prod", "-l app=llm"])
def test_rm_on_a_node_takes_another_clusters_snapshot_only_by_its_id(shared, choice, capsys):
    shared.run(f"rm --shared {choice}")

    assert shared.ids() & {shared.ours, shared.other_clusters} == {shared.other_clusters}
    assert f"Kept {shared.other_clusters}" in capsys.readouterr().out
    shared.run(f"rm --shared {shared.other_clusters}")
    assert shared.other_clusters not in shared.ids()


def test_rm_on_a_node_removes_nothing_while_the_api_server_is_down(shared, monkeypatch):
    def down(_):
        raise ApiError("connection refused")

    monkeypatch.setattr(facts, "cluster", down)

    with pytest.raises(WarmpodError, match="connection refused"):
        shared.run("rm --shared -n prod")
    assert len(shared.ids()) == 4


def test_machine_outside_any_cluster_leaves_every_clusters_snapshots(shared):
    shared.node = shared.node.changed(kubernetes_kubeconfig="")

    shared.run("rm --shared -n prod")

    assert len(shared.ids()) == 4


def test_gc_does_not_apply_this_clusters_expiry_to_another(shared):
    shared.node = shared.node.changed(store_expire_after=1)

    shared.run("gc --shared")

    assert shared.ids() == {shared.other_clusters}
