"""Whether a running container still has the values that its Secrets have now."""

from types import SimpleNamespace

import pytest

from warmpod.cri_proxy.planning import namespace_bindings
from warmpod.cri_proxy.planning.podspec import PodSpec
from warmpod.kube import facts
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
