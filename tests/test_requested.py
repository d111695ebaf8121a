"""What a request from kubectl may touch in a store that clusters share."""

import pytest

from tests.cluster_of_two import capture, nodes, unwatched
from warmpod.api.errors import WarmpodError
from warmpod.cli import requested
from warmpod.kube import facts
from warmpod.kube.objects import Action, Order
from warmpod.snapshot.manifest import NamespaceBindings
from warmpod.store.local import Store
from warmpod.transfer.shared import SharedStore


class Shared:
    """`node` has no copy of any of the snapshots."""

    def __init__(self, top):
        (top / "share").mkdir()
        self._source, self.node = nodes(top, str(top / "share"))
        self.ours = self._publish("here", "prod", "Deployment/llm")
        self.other_workloads = self._publish("here", "prod", "Deployment/web")
        self.other_namespaces = self._publish("here", "test", "Deployment/llm")
        self.other_clusters = self._publish("there", "prod", "Deployment/llm")

    def _publish(self, cluster, namespace, workload):
        fields = {"ties": NamespaceBindings(cluster=cluster), "controller": workload}
        image = f"{cluster}:{workload[-3:]}"
        found = capture(self._source, 10, namespace, image, owner=cluster, hint=image, **fields)
        SharedStore(self._source).publish(found, unwatched)
        return found.id

    def ask(self, action, *names):
        order = Order("node", action, names, in_shared_store=True)
        return set(requested.carry_out(self.node, "prod", order)[0])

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
