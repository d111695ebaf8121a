"""What a node tells the cluster: conditions, figures by workload, and its reports."""

import argparse
import asyncio
import shutil
from pathlib import Path
from unittest import mock

import msgspec
import pytest

from tests.cluster_of_two import capture, nodes
from warmpod.api.errors import WarmpodError
from warmpod.api.events import Event, Outcome, Reason
from warmpod.cli.kubectl import snapshots
from warmpod.cri_proxy.clients import kube
from warmpod.cri_proxy.cluster import reports, requests
from warmpod.cri_proxy.status import metrics, starts
from warmpod.cri_proxy.status.counters import COUNTERS, Totals
from warmpod.kube import objects, selectors
from warmpod.kube.api import ApiError
from warmpod.kube.objects import WorkloadStarts
from warmpod.lifecycle.history import HistoryEntry
from warmpod.store import local, usage
from warmpod.store.index import Index
from warmpod.store.local import Store

RESTORED, MISS = Outcome(Event.RESTORED, "Restored"), Outcome(Event.MISS, "no", Reason.UNSAFE)


@pytest.mark.parametrize(
    ("told", "status"),
    [
        ([("a", RESTORED)], None),
        ([("a", RESTORED), ("b", RESTORED)], ("True", "Restored")),
        ([("a", MISS)], ("False", "Unsafe")),
        ([("a", MISS), ("b", RESTORED)], ("False", "Unsafe")),
        ([("a", MISS), ("b", RESTORED), ("a", RESTORED)], ("True", "Restored")),
        ([("", MISS)], ("False", "Unsafe")),
    ],
)
def test_pod_counts_as_restored_once_all_of_its_containers_are(told, status):
    found = starts.condition(tuple(HistoryEntry(0, *entry) for entry in told), ["a", "b"])

    assert (found and (found["status"], found["reason"])) == status


def test_figures_of_several_nodes_are_added_up(tmp_path):
    node = nodes(tmp_path)[0].changed(state_dir=str(tmp_path))
    shutil.copy(Path(__file__).with_name("samples") / "usage-1.json", usage.path(node))
    other = WorkloadStarts(
        "Deployment/llm", "server", 0, {}, 1, {"HostDiffers": 2}, (9.0,), (70.0,)
    )

    (found,) = usage.summaries([*usage.read(node).workloads, ("prod", other)])

    assert (found.starts, found.hit_rate, found.commonest_miss) == (6, 0.5, "HostDiffers")
    assert (found.median_restored_seconds, found.median_cold_seconds) == (3, 65)
    assert usage.read(node).restores == {"3f9a1c3f9a1c": 2}


def test_workloads_are_bounded_in_the_record_and_in_the_metrics():
    kept = usage.Usage()
    for number in range(600):
        kept.put("prod", WorkloadStarts(f'Job/"{number}', "server", restored=1))

    registry = metrics.for_scrape(Totals(), True, "", None, kept.workloads)

    (family,) = (m for m in registry.collect() if m.name == "warmpod_workload_starts")
    assert {s.labels["workload"] for s in family.samples} == {f'Job/"{n}' for n in range(550, 600)}
    assert len(kept.workloads) == usage.MAX_WORKLOADS


class Server:
    def __init__(self):
        self.writes, self.objects = [], {}

    def node_name(self):
        return "node"

    def get(self, path):
        return {"items": list(self.objects.values()), "metadata": {"uid": "1"}}

    def call(self, method, path, body=None, kind=""):
        self.writes.append(method)
        namespace = path.split("/")[5]
        self.objects.pop(namespace, None)
        if body:
            metadata = {"name": "node", "namespace": namespace}
            self.objects[namespace] = msgspec.json.decode(
                msgspec.json.encode(body | {"metadata": metadata})
            )


def test_only_a_change_is_written_even_after_a_restart(tmp_path, monkeypatch):
    monkeypatch.setattr(
        COUNTERS, "usage", usage.Usage(workloads=[("idle", WorkloadStarts("a", "b"))])
    )
    node, server = nodes(tmp_path)[0], Server()
    store, found = Store(node.store_dir), capture(node, 10)

    def restarted():
        return reports.Publisher(node, server, Index(store), asyncio.Event())

    def writes(publisher):
        server.writes.clear()
        asyncio.run(publisher.publish())
        return server.writes

    assert writes(first := restarted()) == ["PATCH", "PATCH"]
    assert writes(first) == [] == writes(second := restarted())
    local.pin(found, True)
    assert writes(second) == ["PATCH"] and server.objects["prod"]["snapshots"][0]["isPinned"]
    store.remove(found)
    assert writes(second) == ["DELETE"]


def test_refused_report_is_written_again_and_holds_up_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(
        COUNTERS, "usage", usage.Usage(workloads=[("idle", WorkloadStarts("a", "b"))])
    )
    node, server = nodes(tmp_path)[0], Server()
    capture(node, 10)
    publisher = reports.Publisher(node, server, Index(Store(node.store_dir)), asyncio.Event())
    call = server.call

    def refusing(method, path, *more):
        if "/prod/" in path:
            raise ApiError("exceeded quota", 403)
        call(method, path, *more)

    server.call = refusing
    with pytest.raises(ApiError):
        asyncio.run(publisher.publish())
    assert list(server.objects) == ["idle"]
    server.call = call
    asyncio.run(publisher.publish())
    assert list(server.objects) == ["idle", "prod"]


def test_result_of_a_request_is_written_although_the_first_try_fails(monkeypatch):
    phases, metadata = [], {"namespace": "prod", "name": "rm-1", "resourceVersion": "1"}

    def call(method, path, body, kind):
        phases.append(body["status"].phase)
        if len(phases) == 2:
            raise ApiError("etcd", 500)
        return {"metadata": dict(metadata)}

    serving = requests.Requests(None, mock.Mock(call=call), mock.AsyncMock())
    monkeypatch.setattr(serving, "_run", mock.AsyncMock(return_value=objects.Status(objects.DONE)))
    created = {"creationTimestamp": kube.now()}
    item = {"metadata": metadata | created, "spec": {"node": "node", "action": "rm"}}

    asyncio.run(serving._serve(item, 0))

    assert phases == [objects.RUNNING, objects.DONE, objects.DONE]


def test_rm_of_a_namespace_fails_if_no_node_can_be_asked():
    client = mock.Mock(namespace="prod", reports=lambda _: [])
    arguments = argparse.Namespace(ids=[], selector="", namespace="prod", json=False)

    with pytest.raises(WarmpodError, match="shared store may still have its snapshots"):
        snapshots.change(objects.Action.REMOVE, client, arguments)


def test_report_fits_in_one_object():
    labels = {f"key-{number}": "v" * 300 for number in range(32)}
    many = usage.Usage(
        workloads=[("prod", WorkloadStarts(str(n), "c", n, labels)) for n in range(500)]
    )

    (content,) = reports.contents([], many).values()

    assert len(msgspec.json.encode(content)) < 1.1e6 and content[1][0].workload == "499"


@pytest.mark.parametrize(
    ("text", "matches"),
    [
        *((text, True) for text in ("", "app=llm", " app == llm , !tier", "app", "tier!=a")),
        *((text, True) for text in ("app in (a, llm),x notin (b)", "empty=", "a.io/b=c")),
        *((text, False) for text in ("app=", "tier", "!app", "app notin (llm)", "app=llm,x=y")),
    ],
)
def test_selector_means_what_it_does_for_kubectl(text, matches):
    assert selectors.parse(text)({"app": "llm", "empty": "", "a.io/b": "c"}) == matches


@pytest.mark.parametrize("text", ["app=a b", "=x", "app in llm", "app=llm,", "a" * 5000])
def test_wrong_selector_is_refused(text):
    with pytest.raises(WarmpodError, match="not a label selector"):
        selectors.parse(text)
