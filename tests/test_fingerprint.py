"""The key in both directions: what makes a replica leaves it alone, and all else changes it."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.conftest import HOST
from warmpod.api import annotations
from warmpod.api.errors import SnapshotError
from warmpod.api.settings import Settings
from warmpod.cri_proxy import cri_pb2
from warmpod.cri_proxy.planning import create_record, describe, mounts
from warmpod.cri_proxy.planning.catalog import Catalog
from warmpod.cri_proxy.planning.create_record import CreateRecord
from warmpod.cri_proxy.planning.podspec import PodSpec
from warmpod.lifecycle.plan import Container, Owner, Pod
from warmpod.snapshot import fingerprint
from warmpod.snapshot.volumes import Volume, VolumeKind

names = st.from_regex(r"[a-z][a-z0-9]{0,8}", fullmatch=True)
values = st.text(st.characters(exclude_characters="\0", codec="utf-8"), max_size=20)
replicas = st.fixed_dictionaries(
    {
        "name": names,
        "uid": st.uuids().map(str),
        "address": st.ip_addresses(v=4).map(str),
        "services": st.sets(names, max_size=3),
        "attempt": st.integers(0, 3),
        "token": names,
    }
)
WORKLOAD = {
    "namespace": "prod",
    "container": "server",
    "image": "sha256:1",
    "service account": "default",
    "command": "--fast",
    "working directory": "/",
    "env MODEL": "small",
    "env MY_PORT": "tcp://elsewhere:1",
    "env TIER": "gold",
    "file /secret/key": "hunter2",
    "file /token/ca.crt": "certificate",
    "user": 0,
    "memory limit": 1 << 30,
    "cpu limit": 100_000,
    "security capabilities": "CAP_CHOWN",
    "security seccomp": "SCMP_ACT_ERRNO",
    "security noNewPrivileges": True,
    "security someFutureSetting": "a",
    "read-only root": False,
    "sysctls": "1024",
    "mount /data": "rw",
    "version": "1",
}
REPLICA = {
    "name": "a",
    "uid": "u",
    "address": "10.0.0.1",
    "services": (),
    "attempt": 0,
    "token": "t",
}


def plan_of(w, r, **more_annotations):
    """As the kubelet and containerd would lay out replica `r` of workload `w`."""
    with tempfile.TemporaryDirectory() as top:
        pod_dir, token_name = f"{top}/pods/{r['uid']}", f"kube-api-access-{r['token']}"
        secret, token = (
            f"{pod_dir}/volumes/kubernetes.io~secret/s",
            f"{pod_dir}/volumes/kubernetes.io~projected/{token_name}",
        )
        for path, text in (
            (f"{secret}/key", w["file /secret/key"]),
            (f"{token}/ca.crt", w["file /token/ca.crt"]),
            (f"{token}/token", r["token"]),
        ):
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_bytes(text.encode())
        sources = {
            "/secret": secret,
            "/token": token,
            "/etc/hosts": f"{pod_dir}/etc-hosts",
            "/dev/termination-log": f"{pod_dir}/containers/server/{r['token']}",
            "/dev/shm": f"/run/cri/sandboxes/box{r['name']}/shm",
            "/data": f"{pod_dir}/volumes/kubernetes.io~csi/pvc-{r['name']}/mount",
        }
        origin = CreateRecord(
            pod=Pod(w["namespace"], r["name"], r["uid"], f"box{r['name']}"),
            name=w["container"],
            attempt=r["attempt"],
            image=w["image"],
            sysctls={"net.core.somaxconn": w["sysctls"]},
            member=r.get("member", ""),
        )
        given = {"snapshot": "auto", "version": w["version"], **more_annotations}
        request = annotations.parse({f"warmpod.io/{name}": v for name, v in given.items()})
        spec, pod = oci_spec(w, r, sources), pod_spec(w, token_name)
        subject = describe.ContainerInfo(
            "c" * 64, origin, request, spec, (r["address"],), "llm", pod
        )
        return describe.for_capture(
            subject, describe.cold(subject, Settings()), HOST, Owner(), b"secret"
        )


def oci_spec(w, r, sources):
    env = {name[4:]: value for name, value in w.items() if name.startswith("env ")}
    env |= {"HOSTNAME": r.get("hostname", r["name"]), "NODE": r.get("node", "node-1")}
    env |= {"POD_NAME": r["name"], "POD_IP": r["address"], "URL": f"http://{r['address']}"}
    for service in ("kubernetes", *r["services"]):
        links = {"SERVICE_HOST": r["address"], "SERVICE_PORT": "80", "SERVICE_PORT_WEB": "80"}
        links |= {"PORT": "tcp://h:80", "PORT_80_TCP": "tcp://h:80", "PORT_80_TCP_ADDR": "h"}
        env = {f"{service.upper()}_{name}": value for name, value in links.items()} | env
    return {
        "annotations": {"io.kubernetes.cri.sandbox-name": r["name"]},
        "root": {"path": "rootfs", "readonly": w["read-only root"]},
        "process": {
            "args": ["serve", w["command"]],
            "cwd": w["working directory"],
            "env": [f"{name}={value}" for name, value in env.items()],
            "user": {"uid": w["user"]},
            "capabilities": {"bounding": [w["security capabilities"]]},
            "noNewPrivileges": w["security noNewPrivileges"],
            "someFutureSetting": w["security someFutureSetting"],
            "oomScoreAdj": r.get("score", 1000),
        },
        "mounts": [
            {
                "destination": place,
                "type": "bind",
                "source": source,
                "options": [w.get(f"mount {place}", "ro")],
            }
            for place, source in sources.items()
        ],
        "linux": {
            "devices": w.get("devices", []),
            "cgroupsPath": f"/kubepods/pod{r['uid']}",
            "namespaces": [{"type": "network", "path": f"/proc/{r['uid']}/ns/net"}],
            "resources": {"memory": {"limit": w["memory limit"]}, "cpu": {"quota": w["cpu limit"]}},
            "seccomp": {"defaultAction": w["security seccomp"]},
        },
    }


def pod_spec(w, token_name):
    env = [
        {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        {"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
        {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
        {"name": "TIER", "valueFrom": {"fieldRef": {"fieldPath": "metadata.labels['tier']"}}},
        {"name": "URL", "value": "http://$(POD_IP)"},
        {"name": "MY_PORT", "value": "x"},
    ]
    token = {
        "name": token_name,
        "projected": {"sources": [{"serviceAccountToken": {"path": "token"}}]},
    }
    container = {"name": w["container"], "env": env, "args": w.get("args", [])}
    spec = {
        "containers": [container],
        "volumes": [token],
        "serviceAccountName": w["service account"],
    }
    return PodSpec({"spec": spec})


@given(replicas, replicas)
def test_replicas_of_one_workload_have_one_key(one, other):
    assume("my" not in one["services"] | other["services"])

    assert plan_of(WORKLOAD, one).fingerprint.key == plan_of(WORKLOAD, other).fingerprint.key


@pytest.mark.parametrize("field", WORKLOAD)
@given(replica=replicas, data=st.data())
def test_any_other_change_is_named_as_its_field(field, replica, data):
    old = WORKLOAD[field]
    kinds = {bool: st.booleans(), int: st.integers(0), str: values.map(str.strip)}
    new = data.draw(kinds[type(old)].filter(lambda value: value != old))

    before, after = plan_of(WORKLOAD, REPLICA), plan_of(WORKLOAD | {field: new}, replica)

    assert fingerprint.differences(before.fingerprint.key, after.fingerprint.key) == [field]
    assert before.fingerprint.workload != after.fingerprint.workload


def test_config_map_that_changes_and_changes_back_has_another_version(tmp_path):
    volume = Volume("/config", str(tmp_path), VolumeKind.CONFIG)
    container = Container(id="", name="", pod=Pod("", "", ""), volumes=(volume,))

    def update(version, ignored=()):
        (tmp_path / version).mkdir()
        (tmp_path / version / "key").write_text("good")
        (tmp_path / "..data_tmp").symlink_to(version)
        (tmp_path / "..data_tmp").rename(tmp_path / "..data")
        return mounts.config(container, None, ignored)

    first, last = update("..1"), update("..2")

    assert first.files == last.files and first.versions != last.versions
    assert update("..3", ("/config",)) == update("..4", ("/config",))


def test_bidirectional_volume_is_refused():
    with pytest.raises(SnapshotError, match="mountPropagation: Bidirectional"):
        plan_of(WORKLOAD | {"mount /data": "rshared"}, REPLICA)


def test_no_value_of_a_variable_a_flag_or_a_secret_is_in_the_key():
    text = repr(plan_of(WORKLOAD, REPLICA).fingerprint.key)

    assert not [word for word in ("small", "--fast", "hunter2", "gold") if word in text]


def test_ignored_variables_and_paths_leave_the_key():
    ignoring = {"ignore-env": "MOD*", "ignore-paths": "/secret"}
    changed = WORKLOAD | {"env MODEL": "large", "file /secret/key": "other"}

    plan = plan_of(changed, REPLICA, **ignoring)

    assert plan.fingerprint.key == plan_of(WORKLOAD, REPLICA, **ignoring).fingerprint.key
    assert plan.container.identity["MODEL"] == "large"


def test_variables_that_only_look_like_service_links_stay_in_the_key():
    lookalike = WORKLOAD | {"env DB_SERVICE_HOST": "a", "env DB_PORT": "5432"}

    assert {"env DB_SERVICE_HOST", "env DB_PORT"} <= plan_of(
        lookalike, REPLICA
    ).fingerprint.key.keys()


def test_own_address_on_the_command_line_is_refused():
    workload = WORKLOAD | {"args": ["--advertise=$(URL)"]}

    with pytest.raises(SnapshotError, match=r"\$\(URL\)"):
        plan_of(workload, REPLICA)
    assert plan_of(WORKLOAD | {"args": ["$$(URL)"]}, REPLICA).fingerprint.key


def with_devices(uvm_major, other_major=10):
    numbers = {"/dev/nvidia0": 195, "/dev/nvidia-uvm": uvm_major, "/dev/fuse": other_major}
    devices = [{"path": path, "type": "c", "major": n, "minor": 0} for path, n in numbers.items()]
    return plan_of(WORKLOAD | {"devices": devices}, REPLICA)


def test_number_that_the_kernel_gives_the_drivers_device_is_not_in_the_key():
    assert with_devices(510).fingerprint.key == with_devices(235).fingerprint.key
    assert fingerprint.differences(
        with_devices(510).fingerprint.key, with_devices(510, 11).fingerprint.key
    ) == ["device /dev/fuse"]


def test_snapshot_with_that_number_in_its_key_still_fits_where_it_is_the_same(
    node, publish, monkeypatch
):
    plan = with_devices(510)
    written = {"device /dev/nvidia-uvm": '{"major":510,"minor":0,"path":null,"type":"c"}'}
    old = publish(
        fingerprint.digest(plan.fingerprint.key | written), **plan.fingerprint.key | written
    )

    assert choose(node, plan, monkeypatch) == old
    miss = choose(node, with_devices(235), monkeypatch)
    assert (miss.snapshot, miss.differences) == (old.id, ("device /dev/nvidia-uvm",))


def choose(node, plan, monkeypatch):
    monkeypatch.setattr(Catalog, "_changed_file", lambda *_: None)
    return Catalog(node, b"secret").choose(annotations.parse({"warmpod.io/snapshot": "auto"}), plan)


def test_memory_request_is_not_in_the_key_and_snapshots_with_it_still_fit(
    node, publish, monkeypatch
):
    plan = plan_of(WORKLOAD, REPLICA | {"score": 994})
    key = plan.fingerprint.key | {"security oomScoreAdj": "994"}
    old = publish(fingerprint.digest(key), **key)

    assert plan.fingerprint.key == plan_of(WORKLOAD, REPLICA | {"score": 985}).fingerprint.key
    assert choose(node, plan, monkeypatch) == old


def key_of(name, labels=(), notes=()):
    metadata = cri_pb2.PodSandboxMetadata(name=name)
    sandbox = cri_pb2.PodSandboxConfig(metadata=metadata, labels=labels, annotations=notes)
    record = create_record.of(cri_pb2.CreateContainerRequest(sandbox_config=sandbox))
    return plan_of(WORKLOAD, REPLICA | {"name": name, "member": record.member}).fingerprint.key


def test_each_member_of_a_set_has_its_own_key():
    def stateful(name):
        return key_of(name, {"statefulset.kubernetes.io/pod-name": name}, {})

    def indexed(name):
        job, index, _ = name.split("-")
        return key_of(name, {"job-name": job}, {"batch.kubernetes.io/job-completion-index": index})

    assert fingerprint.differences(stateful("db-0"), stateful("db-1")) == ["member"]
    assert indexed("sum-0-abcde") == indexed("sum-0-fghij") != indexed("sum-1-abcde")
    assert "member" not in key_of("web-0", {"job-name": "web"}, {})


@pytest.mark.parametrize(
    ("replica", "recurring"),
    [
        ({}, {"NODE"}),
        ({"name": "a" * 70, "hostname": "a" * 63}, {"NODE"}),
        ({"hostname": "fixed"}, {"NODE", "HOSTNAME"}),
        ({"name": "db-0", "member": "db-0"}, {"NODE", "HOSTNAME", "POD_NAME"}),
        ({"name": "sum-0-abcde", "hostname": "sum-0", "member": "sum-0"}, {"NODE", "HOSTNAME"}),
    ],
)
def test_values_that_a_later_pod_may_have_are_told_from_the_pods_own(replica, recurring):
    capture = plan_of(WORKLOAD, REPLICA | replica).capture

    assert set(capture.recurring_env) == recurring
    assert set(capture.downward_env) == {"HOSTNAME", "POD_NAME", "POD_IP", "URL"} - recurring


def test_snapshot_that_read_the_nodes_name_fits_only_on_that_node(node, publish, monkeypatch):
    here, there = (plan_of(WORKLOAD, REPLICA | {"node": name}) for name in ("node-1", "node-2"))
    facts = {"kept_env": {"NODE": "node-1"}}
    snapshot = publish(here.fingerprint.workload, facts=facts, **here.fingerprint.key)

    assert choose(node, here, monkeypatch) == snapshot
    assert choose(node, there, monkeypatch).differences == ("env NODE",)


def test_pod_says_how_it_copes_with_its_name():
    assert plan_of(WORKLOAD, REPLICA).accept == ()
    for told in ({"after-restore": "exec true"}, {"ready": "control-dir"}):
        accepted = plan_of(WORKLOAD, REPLICA, **told).accept
        assert "own-name" in accepted and "random-state" not in accepted
    assert "URL" not in plan_of(WORKLOAD, REPLICA, **{"ignore-env": "URL"}).capture.downward_env


def test_pod_certificate_is_each_pods_own_and_must_not_be_read_at_start_up(tmp_path):
    about = {"signerName": "mesh.example/ca", "keyType": "ED25519", "credentialBundlePath": "pem"}
    volume = {"name": "id", "projected": {"sources": [{"podCertificate": about}]}}
    pod = PodSpec({"spec": {"containers": [{"name": "main"}], "volumes": [volume]}})
    mounted = Volume("/id", str(tmp_path), VolumeKind.CONFIG, True, "id")
    container = Container(id="c", name="main", pod=Pod("n", "a", "u"), volumes=(mounted,))

    def config(text):
        (tmp_path / "pem").write_text(text)
        return mounts.config(container, pod, ())

    assert config("of one pod") == config("of another")
    assert config("").expiring == config("").tokens == ("/id/pem",)


def test_container_that_gets_a_network_device_of_the_node_is_refused(monkeypatch):
    def with_device(*arguments, usual=oci_spec):
        spec = usual(*arguments)
        return spec | {"linux": spec["linux"] | {"netDevices": {"ib0": {}}}}

    monkeypatch.setitem(globals(), "oci_spec", with_device)

    with pytest.raises(SnapshotError, match="network device"):
        plan_of(WORKLOAD, REPLICA)
