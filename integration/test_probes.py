"""Initial delays, and pods that have no readiness probe."""

import pytest

from integration import cluster, expect, shapes
from integration.shapes import engine, probe

# No test waits for this long.
DELAY = 600


def snapshot_of(namespace, template):
    """The source pod waits out its delay."""
    source = namespace.start(template)
    assert source.event(*expect.CAPTURE_ENDED)["reason"] == "SnapshotCaptured", source.story()
    return source


@pytest.mark.slow
def test_restored_pod_skips_the_delay_of_every_kind_of_probe(namespace):
    times = {"initialDelaySeconds": DELAY, "periodSeconds": 2, "failureThreshold": 1}
    pod = engine(
        startupProbe={"exec": {"command": ["test", "-e", "/models/weights"]}, **times},
        livenessProbe={"tcpSocket": {"port": cluster.PORT}, **times},
        readinessProbe=probe(1, DELAY),
    )
    source = snapshot_of(namespace, pod)

    replica = expect.restored(namespace.start(pod))

    assert replica.age > DELAY > source.age
    assert not source.container()["ready"]
    message = replica.event("SnapshotRestored")["message"]
    assert "startupProbe.periodSeconds is 2" in message
    assert "readinessProbe.periodSeconds" not in message


@pytest.mark.slow
def test_delay_stays_after_a_fallback_and_while_the_liveness_probe_fails(namespace):
    pod = engine(readinessProbe=probe(1, DELAY))
    snapshot_of(namespace, pod)
    dying = engine(readinessProbe=probe(1, DELAY), livenessProbe=probe(1, DELAY, 1, port=9))

    unproven = namespace.start(dying)
    assert "livenessProbe does not pass yet" in unproven.event("SnapshotRestored")["message"]
    with cluster.runc_after('case " $* " in *" restore "*) exit 1;; esac'):
        (cold := namespace.start(pod)).event("SnapshotFallback")

    for late in (unproven, cold):
        assert late.age < 60
        assert (late.container()["ready"], late.restarts) == (False, 0)


@pytest.mark.slow
def test_delay_that_guards_a_load_behind_an_open_port_is_part_of_the_snapshot(namespace):
    opened = {"tcpSocket": {"port": cluster.PORT}, "initialDelaySeconds": 7, "periodSeconds": 1}
    pod = engine("serve-first", load=5, readinessProbe=opened)

    _, replica = expect.cloned(namespace, pod)

    assert replica.get("/loaded")
    assert "to skip initialDelaySeconds" in replica.event("SnapshotRestored")["message"]


@pytest.mark.slow
def test_each_kind_of_ready_signal_is_found_and_named(namespace):
    signals = {
        "its liveness probe": engine(load=2, livenessProbe=probe(1, 30)),
        "its declared port 8000": engine("listen-first", load=3),
        "the readiness probe of container relay": shapes.behind_relay(
            "initContainers", load=2, restartPolicy="Always"
        ),
    }
    sources = namespace.start_all(list(signals.values()))
    for signal, source in zip(signals, sources, strict=True):
        assert signal in expect.captured(source).event("SnapshotCaptured")["message"]

    replicas = list(map(expect.restored, namespace.start_all(list(signals.values()))))

    assert [pod.get("/birth") for pod in replicas] == [pod.get("/birth") for pod in sources]
    for found in namespace.snapshots():
        assert cluster.warmpod_json("inspect", found["id"])["cold_start_seconds"] > 2


@pytest.mark.slow
def test_first_pod_without_a_probe_refuses_connections_while_it_loads(namespace):
    pod = namespace.start(engine(load=5)).ready()

    with pytest.raises(ConnectionRefusedError):
        cluster.connect(pod.addresses[0], cluster.PORT, timeout=1)

    assert expect.captured(pod).get("/loaded")


@pytest.mark.slow
def test_time_that_a_probes_period_takes_back_is_not_counted_as_saved(namespace):
    pod = engine(load=5, startupProbe=probe(12))
    expect.captured(namespace.start(pod))
    before = cluster.warmpod_json("status")["saved_seconds"]

    expect.restored(namespace.start(pod))

    # The proxy corrects the figure once it has seen the pod turn ready.
    cluster.wait_for(
        lambda: cluster.warmpod_json("status")["saved_seconds"] - before < 3.5, "the correction"
    )
