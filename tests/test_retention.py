"""Snapshots go with their namespace and their Secrets, and with nothing less certain."""

import pytest

from tests.cluster_of_two import capture, nodes, unwatched
from tests.fake_api import FakeApi
from warmpod.kube.api import ApiError
from warmpod.snapshot.manifest import NamespaceBindings
from warmpod.store import local, retention
from warmpod.store.gc import Why
from warmpod.store.local import Store
from warmpod.transfer import shared_retention
from warmpod.transfer.shared import SharedStore


@pytest.fixture
def node(tmp_path):
    (tmp_path / "share").mkdir()
    return nodes(tmp_path, str(tmp_path / "share"))[0]


def made(node, namespace="prod", image="llm:1", cluster="cluster", **ties):
    return capture(
        node, 10, namespace, image, ties=NamespaceBindings(cluster, **ties) if cluster else None
    )


def removed(node, api):
    return {
        r.snapshot.id: r.why for r in retention.collect(node, retention.Judge(api, True), False)
    }


@pytest.mark.parametrize("may_read", [True, False])
def test_deleted_namespace_takes_even_its_pinned_snapshots(node, may_read):
    kept, gone, api = made(node), made(node, "old"), FakeApi(prod="1")
    local.pin(gone, True)
    api.may_read = may_read

    assert removed(node, api) == {gone.id: Why.NAMESPACE}
    assert [found.id for found in Store(node.store_dir).find()] == [kept.id]
    assert Store(node.store_dir).namespaces() == ["prod"]


def test_namespace_that_was_made_anew_is_another(node):
    gone, _ = made(node, namespace_uid="1"), made(node, image="llm:2", namespace_uid="2")

    assert removed(node, FakeApi(prod="2")) == {gone.id: Why.NAMESPACE}


@pytest.mark.parametrize(
    "outage", [ApiError("timed out"), ApiError("HTTP status 404", 404), ApiError("etcd", 500)]
)
def test_nothing_goes_without_a_clear_answer(node, outage):
    made(node)
    (api := FakeApi()).outage = outage

    with pytest.raises(ApiError):
        removed(node, api)

    assert len(Store(node.store_dir).find()) == 1


def test_snapshot_of_an_earlier_release_goes_only_if_its_namespace_was_seen_here(node):
    old, _ = made(node, cluster=""), made(node, "imported", cluster="")

    assert removed(node, FakeApi(prod="1")) == {}
    assert removed(node, FakeApi()) == {old.id: Why.NAMESPACE}


def test_shared_store_keeps_the_snapshots_of_another_cluster(node):
    ours, theirs, shared = made(node), made(node, "x", cluster="another"), SharedStore(node)
    for found in (ours, theirs):
        shared.publish(found, unwatched)

    shared_retention.enforce(node, shared, retention.Judge(FakeApi(), False))

    assert shared.ids() == [theirs.id]
    assert [shared_retention.is_due(shared, name, 60) for name in "aab"] == [True, False, True]


@pytest.mark.parametrize("is_readable", [True, False])
def test_changed_secret_is_known_from_the_api_server_or_a_newer_snapshot(node, is_readable):
    api = FakeApi(prod="1")
    old = made(node, secrets=api.digests("prod", token=b"old"))
    local.pin(made(node, image="pinned:1", secrets=old.manifest.ties.secrets), True)
    assert removed(node, api) == {}
    now = api.digests("prod", token=b"new")
    if not is_readable:
        api.secrets.clear()
        assert removed(node, api) == {}
        made(node, image="llm:2", secrets=now)

    assert removed(node, api) == {old.id: Why.SECRET}
