"""A change to what the donor started from is a miss. What differs between replicas is not."""

import copy
import os

import pytest
from msgspec.structs import replace

from integration import cluster, expect
from integration.cluster import host_path, template
from integration.node import debian, images, lifecycle
from warmpod.snapshot import ondisk


def config(kind, **data):
    field = "stringData" if kind == "Secret" else "data"
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": "settings"}, field: data}


def only_restoring(pod):
    pod = copy.deepcopy(pod)
    pod["metadata"]["annotations"]["warmpod.io/snapshot"] = "restore"
    return pod


def test_each_change_to_the_spec_is_a_miss_that_names_its_field(namespace):
    base = {"env": {"MAX_MODEL_LEN": "first-value"}, "resources": {"limits": {"memory": "1Gi"}}}
    expect.captured(namespace.start(template("plain", "--fast", **base)))
    version = {**cluster.AUTO, "warmpod.io/version": "2"}
    changes = {
        "command": template("plain", "--slow", **base),
        "env MAX_MODEL_LEN": template(
            "plain", "--fast", **base | {"env": {"MAX_MODEL_LEN": "second-value"}}
        ),
        "memory limit": template(
            "plain", "--fast", **base | {"resources": {"limits": {"memory": "512Mi"}}}
        ),
        "user": template("plain", "--fast", **base, securityContext={"runAsUser": 5}),
        "security capabilities": template(
            "plain", "--fast", **base, securityContext={"capabilities": {"drop": ["CHOWN"]}}
        ),
        "mount /extra": template("plain", "--fast", **base, volumes=[("/extra", {"emptyDir": {}})]),
        "version": template("plain", "--fast", **base, annotations=version),
    }

    pods = {name: namespace.start(only_restoring(changed)) for name, changed in changes.items()}

    for name, pod in pods.items():
        expect.missed(pod, "WorkloadChanged", name)
        assert name in cluster.warmpod_json("explain", pod)["outcomes"][0]["differences"]
    told = cluster.run("warmpod", "explain", pods["env MAX_MODEL_LEN"]).stdout
    told += cluster.run("warmpod", "inspect", namespace.snapshots()[0]["id"]).stdout
    assert "    env MAX_MODEL_LEN\n" in told
    assert "-value" not in told + cluster.path("/var/log/warmpod.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "mount", "source"),
    [
        ("ConfigMap", "/config", {"configMap": {"name": "settings"}}),
        ("Secret", "/config", {"secret": {"secretName": "settings"}}),
        (
            "Secret",
            {"mountPath": "/config/key", "subPath": "key"},
            {"secret": {"secretName": "settings"}},
        ),
    ],
)
def test_changed_config_map_or_secret_is_a_miss_then_a_new_snapshot(namespace, kind, mount, source):
    namespace.apply(config(kind, key="old"))
    pod = template("loader", "/config/key", volumes=[(mount, source)])
    expect.cloned(namespace, pod)

    namespace.apply(config(kind, key="new"))

    expect.captured(expect.missed(namespace.start(pod), "file /config/key differs"))
    assert expect.restored(namespace.start(pod)).get("/weights") == "new"


@pytest.mark.slow
def test_same_tag_with_a_new_digest_is_a_miss_then_a_new_snapshot(namespace, tmp_path):
    tag = f"warmpod.test/{namespace.name}:latest"

    def push(text):
        (tmp_path / "top").mkdir(exist_ok=True)
        (tmp_path / "top/weights").write_text(text)
        images.write(tmp_path / "image.tar", tag, [debian.bookworm(), tmp_path / "top"], ["sh"])
        lifecycle.load_image(tmp_path / "image.tar")

    pod = template("loader", "/weights", image=tag)
    push("old")
    expect.captured(namespace.start(pod))
    push("new")

    expect.captured(expect.missed(namespace.start(pod), "image differs"))
    assert expect.restored(namespace.start(pod)).get("/weights") == "new"


def test_changed_model_file_is_a_miss_even_with_its_size_and_time_kept(namespace, shared):
    inside, folder = shared
    (folder / "weights").write_text("old")
    pod = template("loader", "/model/weights", volumes=[("/model", host_path(inside))])
    expect.captured(namespace.start(pod))
    before = (folder / "weights").stat()

    (folder / "weights").write_text("new")
    os.utime(folder / "weights", ns=(before.st_atime_ns, before.st_mtime_ns))

    expect.captured(
        expect.missed(namespace.start(pod), "FilesChanged", "'/model/weights' has changed")
    )
    assert expect.restored(namespace.start(pod)).get("/weights") == "new"


@pytest.mark.slow
def test_link_turned_to_another_model_or_a_new_shard_is_a_miss(namespace, shared):
    inside, folder = shared
    for version in ("v1", "v2"):
        (folder / version).mkdir()
        (folder / version / "shard").write_text(version)
    (folder / "current").symlink_to("v1")
    pod = template("loader", "/model/current", volumes=[("/model", host_path(inside))])
    expect.captured(namespace.start(pod))

    (folder / "v1/second-shard").write_text("more")
    expect.missed(namespace.start(only_restoring(pod)), "'/model/v1' has other entries")
    (folder / "v1/second-shard").unlink()
    (folder / "current").unlink()
    (folder / "current").symlink_to("v2")
    expect.missed(namespace.start(only_restoring(pod)), "'/model/current' has changed")


@pytest.mark.slow
def test_flag_alias_and_folder_that_start_up_relied_on_are_each_a_miss(namespace, shared):
    inside, folder = shared
    (folder / "flag").touch()
    script = "test -e /data/flag; mkdir -p /data/out; exec python3 -B /app/loader.py /etc/hosts"

    def aliased(address):
        aliases = {"hostAliases": [{"ip": address, "hostnames": ["db"]}]}
        volumes = [("/data", host_path(inside))]
        return template("loader", command=["sh", "-c", script], volumes=volumes, pod=aliases)

    # Only the second pod shows that the directory is not the first one's own.
    expect.not_captured(namespace.start(aliased("10.9.9.1")), "shared-file", "'/data/out'")
    expect.captured(namespace.start(aliased("10.9.9.1")))
    (folder / "unrelated.log").touch()
    same, other = (only_restoring(aliased(address)) for address in ("10.9.9.1", "10.9.9.2"))
    replica, cold = namespace.start_all([same, other])

    expect.restored(replica)
    expect.missed(cold, "'/etc/hosts' has changed")
    (folder / "out").rmdir()
    expect.missed(namespace.start(same), "'/data/out' is missing")
    (folder / "flag").unlink()
    expect.missed(namespace.start(same), "'/data/flag' is missing")


@pytest.mark.slow
def test_file_that_python_looked_for_in_vain_is_a_miss_and_another_is_not(namespace, shared):
    inside, folder = shared
    script = "import pathlib; pathlib.Path('/data/override').exists(); import plain"
    volumes = [("/data", host_path(inside))]
    pod = template("plain", command=["python3", "-Bc", script], workingDir="/app", volumes=volumes)
    expect.captured(namespace.start(pod))

    (folder / "another-model").mkdir()
    expect.restored(namespace.start(pod))
    (folder / "override").touch()
    expect.missed(namespace.start(only_restoring(pod)), "'/data/override' has appeared")


def test_config_map_that_changes_and_changes_back_during_the_load_is_not_captured(
    namespace, shared
):
    inside, folder = shared
    waits = (
        f"touch /out/{word}; until grep -q {word} /config/key; do sleep 0.1; done"
        for word in ("bad", "good")
    )
    command = ["sh", "-c", f"{'; '.join(waits)}; exec python3 -B /app/plain.py"]
    volumes = [("/out", host_path(inside)), ("/config", {"configMap": {"name": "settings"}})]
    namespace.apply(config("ConfigMap", key="good"))
    pod = namespace.start(template("plain", command=command, volumes=volumes))

    for word in ("bad", "good"):
        cluster.wait_for((folder / word).exists, f"the pod to wait for {word}")
        namespace.apply(config("ConfigMap", key=word))
        # A change to the pod makes the kubelet update its volumes at once.
        pod.kubectl("annotate", "pod", pod.name, f"{word}=now")

    expect.not_captured(pod, "ConfigMap or Secret changed")


def test_logs_of_other_replicas_and_an_equal_copy_are_no_miss(namespace, shared):
    inside, folder = shared
    (folder / "weights").write_text("same")
    script = "exec python3 -B /app/loader.py /model/weights 3>>/model/$HOSTNAME.log"
    pod = template("loader", command=["sh", "-c", script], volumes=[("/model", host_path(inside))])
    donor = expect.captured(namespace.start(pod))

    (folder / f"{donor.name}.log").write_text("a request was served")
    (folder / "another.log").write_text("by another replica")
    (folder / "copy").write_text("same")
    (folder / "copy").rename(folder / "weights")

    expect.without_warning(expect.restored(namespace.start(pod)))


@pytest.mark.slow
def test_model_that_an_init_container_fetches_is_compared_by_content(namespace):
    def fetching(text):
        pod = template("loader", "/scratch/weights", volumes=[("/scratch", {"emptyDir": {}})])
        command = ["sh", "-c", f"printf {text} > /scratch/weights"]
        main = pod["spec"]["containers"][0]
        init = {key: main[key] for key in ("image", "imagePullPolicy", "volumeMounts")}
        pod["spec"]["initContainers"] = [{"name": "fetch", "command": command, **init}]
        return pod

    expect.cloned(namespace, fetching("old"))

    assert (
        expect.missed(namespace.start(fetching("new")), "/scratch/weights").get("/weights") == "new"
    )


def test_cpu_that_lacks_a_feature_of_the_donors_starts_cold(namespace):
    expect.captured(namespace.start(template("plain")))
    folder = str(cluster.path(namespace.snapshots()[0]["path"]))
    manifest = ondisk.load(folder, "", "").manifest
    richer = replace(manifest.host, cpu_features=(*manifest.host.cpu_features, "avx9000"))
    ondisk.seal(ondisk.Layout(folder), replace(manifest, host=richer))

    expect.missed(namespace.start(template("plain")), "HostDiffers", "the CPU lacks avx9000")
