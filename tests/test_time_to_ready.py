"""The rules that shorten the time until a pod is Ready."""

import asyncio
import os
import time
from types import SimpleNamespace

import pytest

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.api.probes import Probe, Protocol, Schedule
from warmpod.cri_proxy import cri_pb2 as cri
from warmpod.cri_proxy.forward import RUNTIME
from warmpod.cri_proxy.planning import head_start, waiting
from warmpod.cri_proxy.planning.waiting import Rival
from warmpod.cri_proxy.serving import started_at
from warmpod.cri_proxy.status import starts

HTTP, TCP = Probe(Protocol.HTTP, 80), Probe(Protocol.TCP, 80)


@pytest.mark.parametrize(
    ("schedules", "seconds"),
    [
        ([Schedule("readinessProbe", HTTP, 30), Schedule("livenessProbe", HTTP, 90)], 30),
        ([Schedule("readinessProbe", TCP, 5), Schedule("startupProbe", HTTP, 60)], 60),
        ([Schedule("readinessProbe", TCP, 30)], 12),
        ([Schedule("readinessProbe", HTTP, 30), Schedule("livenessProbe", None, 90)], 0),
        ([Schedule("livenessProbe", HTTP, 90)], 0),
    ],
)
def test_head_start_is_no_more_than_ready_needs_and_the_probes_prove(schedules, seconds):
    assert head_start.wanted(tuple(schedules), cold_start=12)[0] == seconds


@pytest.mark.parametrize(
    ("version", "age", "seconds"),
    [("v1.34.3", 20, 60), ("v1.35.0-eks-1", 20, 28), (None, 20, 28), ("v1.36.1", 99, 60)],
)
def test_start_is_never_put_before_that_of_a_kubelet_that_minds(tmp_path, version, age, seconds):
    async def node():
        if version is None:
            raise SnapshotError(Reason.POD_UNKNOWN, "no answer")
        return {"status": {"nodeInfo": {"kubeletVersion": version}}}

    (socket := tmp_path / "kubelet.sock").touch()
    os.utime(socket, (0, time.time() - age))
    kubelet = head_start.Kubelet(SimpleNamespace(node=node), str(socket))

    assert asyncio.run(kubelet.allowed(60)) == pytest.approx(seconds, abs=3)


def test_started_at_moves_in_every_reply_and_only_for_the_restored_container():
    folder = SimpleNamespace(read_state=lambda: SimpleNamespace(head_start=2))
    rewrites = started_at.rewrites(
        {"restored": SimpleNamespace(may_have_head_start=True, folder=folder)}, {}
    )
    statuses = [{"id": name, "started_at": 5 * 10**9} for name in ("restored", "cold")]
    statuses.append({"id": "restored", "created_at": 7})

    for method, kind in (
        ("PodSandboxStatus", cri.PodSandboxStatusResponse),
        ("GetContainerEvents", cri.ContainerEventResponse),
    ):
        data = rewrites[RUNTIME + method](kind(containers_statuses=statuses).SerializeToString())
        found = kind.FromString(data).containers_statuses
        assert [(s.started_at / 1e9, s.created_at) for s in found] == [(3, 0), (5, 0), (0, 7)]
    other = cri.ContainerStatusResponse(status=statuses[1]).SerializeToString()
    assert rewrites[f"{RUNTIME}ContainerStatus"](other) is other


@pytest.mark.parametrize(
    ("rival", "known_cold_start", "seconds"),
    [
        (Rival(1), None, 0),
        (Rival(7, is_remote=True), None, 0),
        (Rival(10), None, 30),
        (Rival(200, is_remote=True), None, 60),
        (Rival(12, cold_start=10), None, 10),
        (Rival(3, cold_start=1), None, 0),
        (Rival(20), 600, 0),
        (Rival(570), 600, 60),
    ],
)
def test_pod_waits_for_a_capture_only_where_that_can_win(rival, known_cold_start, seconds):
    earlier = SimpleNamespace(cold_start_seconds=known_cold_start, pause_seconds=1)

    assert waiting.patience(rival, earlier if known_cold_start else None, 60) == seconds


def test_cold_pod_is_ready_at_the_first_probe_after_its_delay_and_its_load():
    probes = (Schedule("readinessProbe", HTTP, 15, 5), Schedule("startupProbe", HTTP, 15, 10))

    assert [starts.cold_ready(probes, load) for load in (3, 41)] == [20, 50]
    assert starts.cold_ready((), 41) == 41
