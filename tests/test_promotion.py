"""A promotion between two clusters that share no key. A folder stands in for the registry."""

import json
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cluster_of_two import SECRET, capture, content, nodes, unwatched
from tests.fake_api import FakeApi
from warmpod.api import address
from warmpod.api.errors import WarmpodError
from warmpod.kube import facts
from warmpod.kube.api import ApiError
from warmpod.snapshot import tolerances
from warmpod.snapshot.manifest import NamespaceBindings
from warmpod.store.local import Store
from warmpod.transfer import crypto, images, promotion, signing
from warmpod.transfer.backends import connect

IMAGE = address.image("registry.invalid/llm:v2")
NAMESPACE_FILE = "file /var/run/secrets/kubernetes.io/serviceaccount/namespace"


def public(node):
    return signing.public_key(crypto.require(node.security.key_file)[0])


class Clusters:
    def __init__(self, top):
        self.registry, self.api = top / "registry", FakeApi(prod="1")
        self.ci, prod = (
            nodes(top / name)[0].changed(kubernetes_kubeconfig="") for name in ("ci", "prod")
        )
        self.prod = prod.changed(security_trusted_keys=[public(self.ci)])
        ties = NamespaceBindings(
            secrets=self.api.digests("prod", token=b"abc"), unread=(NAMESPACE_FILE,)
        )
        self.original = capture(self.ci, 300, "staging", ties=ties)

    def send(self, recipient=None, namespace="prod"):
        source = promotion.on_node(self.original)
        recipient = public(self.prod) if recipient is None else recipient
        promotion.send(self.ci, source, namespace, IMAGE, recipient, unwatched)

    def receive(self):
        source = promotion.in_registry(self.prod, IMAGE, "prod")
        target = facts.target(self.api.get, promotion.needs(source, "prod"), "prod", "llm")
        return promotion.accept(self.prod, source, "prod", target, unwatched)

    def refusal(self):
        with pytest.raises(WarmpodError) as caught:
            self.receive()
        assert [path for path in Path(self.prod.store_dir).rglob("*") if path.is_file()] == []
        return str(caught.value)

    def file(self, part):
        return next(p for p in self.registry.rglob("*") if p.is_file() and part in str(p))


@pytest.fixture
def clusters(tmp_path, monkeypatch):
    (tmp_path / "registry").mkdir()
    place, real = address.store(str(tmp_path / "registry")), connect.to
    monkeypatch.setattr(connect, "to", lambda _, node: real(place, node))
    return Clusters(tmp_path)


def test_promotion_is_refused_if_the_copy_would_name_no_namespace(clusters, monkeypatch):
    (of_node := FakeApi(prod="1")).outage = ApiError("timed out")
    monkeypatch.setattr(promotion, "Api", lambda _: of_node)
    clusters.send()

    assert "cannot tie the copy" in clusters.refusal()


@pytest.mark.parametrize("is_plain", [False, True])
def test_promotion_arrives_whole_and_belongs_to_its_target(clusters, is_plain):
    clusters.send("" if is_plain else None)

    made = clusters.receive()

    assert (SECRET in clusters.file("blobs").read_bytes()) == is_plain
    without = {"manifest.json": None}
    assert content(made) | without == content(clusters.original) | without
    manifest = made.manifest
    assert (made.namespace, manifest.owner, manifest.hint) == ("prod", "prod llm", "")
    assert manifest.portable_key["service account"] == "llm"
    assert tolerances.allows(manifest.leeway, NAMESPACE_FILE, {NAMESPACE_FILE: "b"}, {})
    assert clusters.receive().id == made.id


def test_promotion_of_a_stranger_is_refused_even_under_a_trusted_name(clusters):
    trusted = public(clusters.ci)
    crypto.save(clusters.ci.security.key_file, [crypto.new()])
    clusters.send()
    assert f"{public(clusters.ci)}', which is not trusted" in clusters.refusal()

    record = clusters.file("v2")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"signer": trusted}))

    assert "forged or altered" in clusters.refusal()


@pytest.mark.parametrize("is_plain", [False, True])
def test_altered_blob_is_refused(clusters, is_plain):
    clusters.send("" if is_plain else None)
    blob = clusters.file("blobs")
    blob.write_bytes(bytes([blob.read_bytes()[0] ^ 1]) + blob.read_bytes()[1:])

    assert "blob 0 was altered" in clusters.refusal()


def test_promotion_for_another_place_is_refused(clusters):
    clusters.send(namespace="other")
    assert "signed for namespace 'other'" in clusters.refusal()
    clusters.send(public(clusters.ci))
    assert "which this node lacks" in clusters.refusal()
    clusters.send()
    clusters.api.digests("prod", other=b"abc")
    assert "key 'token' of the Secret 'hub', which namespace 'prod' does not" in clusters.refusal()


def test_images_and_promotions_are_not_taken_for_each_other(clusters):
    clusters.send()
    with pytest.raises(WarmpodError, match="is a promotion"):
        images.look_up(clusters.prod, IMAGE, manual=True)

    images.publish(clusters.ci, clusters.original, IMAGE, crypto.new(), unwatched)

    assert "not a signed promotion" in clusters.refusal()


def test_snapshot_of_an_earlier_release_is_refused(clusters):
    with pytest.raises(WarmpodError, match="no record of the Secrets"):
        promotion.needs(promotion.on_node(capture(clusters.ci, 10)), "other")


def test_promotion_on_a_node_copies_no_bytes_and_replaces_the_last(clusters):
    source = promotion.on_node(clusters.original)
    target = facts.target(clusters.api.get, promotion.needs(source, "prod"), "prod", "llm")

    made = [promotion.accept(clusters.ci, source, "prod", target, unwatched) for _ in "12"][-1]

    assert os.path.samefile(made.layout.pack(1), clusters.original.layout.pack(1))
    assert Store(clusters.ci.store_dir).find("prod") == [made]


SAMPLES = [Path(__file__).with_name("samples") / f"promotion-{n}.json" for n in (1, 2)]
SENDER, RECEIVER = (crypto.EncryptionKey(bytes([number]) * 32) for number in (1, 2))


def opened(data):
    return signing.verify([RECEIVER], [signing.public_key(SENDER)], "prod", data, "it")


@pytest.mark.parametrize("sample", SAMPLES)
def test_promotion_of_each_format_opens(sample):
    assert opened(sample.read_bytes()) == b"the descriptor"


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.sampled_from(SAMPLES), st.integers(0, 400), st.binary(min_size=1, max_size=3))
def test_no_change_to_a_record_changes_what_it_says(sample, offset, noise):
    data = sample.read_bytes()
    try:
        body = opened(data[:offset] + noise + data[offset + len(noise) :])
    except WarmpodError:
        return
    assert body == b"the descriptor"
