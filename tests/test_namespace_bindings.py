"""What a snapshot records of its cluster, namespace and Secrets."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from tests.fake_api import FakeApi
from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.cri_proxy.planning import namespace_bindings
from warmpod.cri_proxy.planning.planner import Planner
from warmpod.cri_proxy.planning.podspec import PodSpec
from warmpod.cri_proxy.sharing.claims import Claims
from warmpod.kube import facts
from warmpod.kube.api import ApiError
from warmpod.lifecycle.plan import CaptureOptions
from warmpod.snapshot.manifest import NamespaceBindings

USES = {
    "env": {
        "env": [{"name": "A_key", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "key"}}}]
    },
    "envFrom": {"envFrom": [{"prefix": "A_", "secretRef": {"name": "hub"}}]},
    "volume": {"volumeMounts": [{"name": "v", "mountPath": "/folder"}]},
    "subPath": {"volumeMounts": [{"name": "v", "mountPath": "/file", "subPath": "key"}]},
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(("held", "changed"), [("new", ""), ("old", "hub")])
def test_secret_that_has_changed_since_the_start_is_found(tmp_path, use, held, changed):
    (tmp_path / "key").write_text(held)
    volumes = [{"name": "v", "secret": {"secretName": "hub"}}]
    spec = {"containers": [{"name": "main", **USES[use]}], "volumes": volumes}
    mounts = {"/folder": tmp_path, "/file": tmp_path / "key"}
    mounted = [SimpleNamespace(destination=to, source=str(path)) for to, path in mounts.items()]
    plan = SimpleNamespace(
        container=SimpleNamespace(name="main", volumes=mounted),
        capture=SimpleNamespace(ties=NamespaceBindings(secrets={"hub/key": facts.digest(b"new")})),
    )

    assert (
        namespace_bindings.changed_secret(
            plan, PodSpec({"metadata": {}, "spec": spec}), {"A_key": held}
        )
        == changed
    )


def noted_during(outage, save):
    (api := FakeApi(prod="1")).outage = outage
    place = SimpleNamespace(namespace="prod")
    container = SimpleNamespace(name="main", pod=place, volumes=(), identity={})
    plan = SimpleNamespace(
        container=container, capture=CaptureOptions(image=""), ignore_paths=(), save=save
    )
    spec = {"containers": [{"name": "main", **USES["env"]}]}
    return namespace_bindings.noted(api.get, plan, PodSpec({"metadata": {}, "spec": spec})).ties


def test_failed_call_stops_a_capture():
    with pytest.raises(ApiError):
        noted_during(ApiError("it broke", 500), save=None)


def test_capture_that_the_api_server_stops_gives_its_claim_and_lease_back():
    pushes = Mock(lease=AsyncMock(return_value="the lease"))
    planner = Mock(claims=Claims(pushes))
    planner.inspector.pods.with_bindings.side_effect = SnapshotError(Reason.POD_UNKNOWN, "no")

    with pytest.raises(SnapshotError):
        asyncio.run(Planner._capture(planner, Mock(), Mock(), with_lease=True))

    assert planner.claims.is_idle
    pushes.finish.assert_called_once_with("the lease", None)


@pytest.mark.parametrize(("status", "save"), [(403, None), (500, "an order")])
def test_what_was_read_is_kept_if_a_right_is_missing_or_it_is_a_save(status, save):
    ties = noted_during(ApiError("no", status), save)

    assert ties == NamespaceBindings("cluster", secrets={"hub/": ""})
