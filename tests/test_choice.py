import time
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from tests.conftest import HOST
from warmpod.api.annotations import Annotations, Mode
from warmpod.api.events import Reason
from warmpod.api.settings import Settings
from warmpod.cri_proxy.planning import choice
from warmpod.lifecycle.plan import ColdPlan, Container, Fingerprint, Owner, Pod, RestorePlan
from warmpod.linux import atomicfile
from warmpod.snapshot.manifest import Fetched, Tolerances
from warmpod.snapshot.ondisk import Arrival, Snapshot
from warmpod.store import local as stores

KEY = {"namespace": "prod", "container": "server"}
NOBODY = Owner()


def choose(store, host=HOST, changed=None, request=None, owner=NOBODY, pod=(), **fields):
    wanted = request or Annotations(Mode.AUTO)
    container = Container(id="", name="server", pod=Pod("prod", "llm-1", "1"), **dict(pod))
    known = Fingerprint(key=KEY | fields, workload="", portable_key={}, host=host, owner=owner)
    plan = RestorePlan(settings=Settings(), container=container, fingerprint=known, snapshot="")
    return choice.choose(wanted, plan, store.find(), lambda _: changed)


def test_snapshot_that_fits_is_chosen_even_on_a_richer_cpu(store, publish):
    found = publish()

    assert choose(store, replace(HOST, cpu_features=("amx", *HOST.cpu_features))) == found


def test_another_driver_is_named_and_not_the_mounts_that_carry_its_version(store, publish):
    publish(host=replace(HOST, driver="580.1"), **{"mount /lib/libcuda.so.580.1": "ro"})

    miss = choose(store, replace(HOST, driver="595.2"), **{"mount /lib/libcuda.so.595.2": "ro"})

    assert (miss.reason, "driver is 595.2, not 580.1" in miss.detail) == (Reason.HOST_DIFFERS, True)


def test_miss_names_the_fields_of_the_nearest_snapshot(store, publish):
    nearest = publish("1" * 32, image="a", command="x")
    publish("2" * 32, created=2, image="b", command="y")

    miss = choose(store, image="a", command="z")

    assert (miss.reason, miss.snapshot, miss.differences) == (
        Reason.WORKLOAD_CHANGED,
        nearest.id,
        ("command",),
    )


def test_event_names_every_field_that_differs(store, publish):
    publish()
    fields = {f"env {name}": "new" for name in "ABCDEF"}
    container = Container(id="", name="server", pod=Pod("prod", "llm-1", "1"))
    plan = SimpleNamespace(container=container)

    message = choice.reported(choose(store, **fields), Annotations(Mode.AUTO), plan, []).message()

    assert [message.count(field) for field in fields] == [1] * len(fields)


@pytest.mark.parametrize(
    "change",
    [
        {"architecture": "aarch64"},
        {"kernel": "7"},
        {"criu": "5"},
        {"driver": "600"},
        {"gpu_models": ("B200",)},
        {"cpu_features": ("sse2",)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_other_host_is_a_miss(store, publish, change):
    publish()

    assert choose(store, replace(HOST, **change)).reason is Reason.HOST_DIFFERS


def test_snapshot_from_before_the_present_rules_is_used_only_by_name(store, publish):
    old = publish(facts={"rules": 0})

    assert "earlier release" in choose(store).detail
    assert choose(store, request=Annotations(Mode.RESTORE, source=old.id)) == old


DAY = 86400


@pytest.mark.parametrize(
    ("fetched", "promoted", "pod", "max_age", "reason"),
    [
        (None, "", {"revision": "b"}, None, None),
        (None, "", {}, 29 * DAY, Reason.SNAPSHOT_TOO_OLD),
        (6, "", {"revision": "a"}, None, None),
        (6, "", {"revision": "b"}, None, Reason.NO_SNAPSHOT),
        (8, "", {"revision": "a"}, None, Reason.SNAPSHOT_TOO_OLD),
        (8, "", {"revision": "a"}, 9 * DAY, None),
        (6, "dev/1", {"revision": "b", "restarted_at": 1}, None, None),
        (6, "dev/1", {"revision": "b", "restarted_at": time.time()}, None, Reason.NO_SNAPSHOT),
        (8, "dev/1", {}, None, Reason.SNAPSHOT_TOO_OLD),
    ],
)
def test_what_was_fetched_lasts_for_one_template_and_a_week(
    store, publish, fetched, promoted, pod, max_age, reason
):
    what = fetched and Fetched(("10.0.0.9 port 80",), time.time() - fetched * DAY, "a")
    facts = {"fetched": what, "promoted_from": promoted}
    found = publish(created=time.time() - 30 * DAY, facts=facts)

    chosen = choose(store, request=Annotations(Mode.AUTO, max_age=max_age), pod=pod)

    assert chosen.reason is reason if reason else chosen == found
    assert choose(store, request=Annotations(Mode.RESTORE, source=found.id), pod=pod) == found


def test_named_snapshot_must_still_fit(store, publish):
    named = Annotations(Mode.RESTORE, source=publish().id)

    assert choose(store, request=named, image="new").reason is Reason.WORKLOAD_CHANGED
    assert choose(store, request=named, changed="'/w' has changed").reason is Reason.FILES_CHANGED


def test_snapshot_that_was_set_aside_is_not_chosen(store, publish):
    layout = publish().layout

    assert [stores.set_aside(layout, why) for why in ("it died", "again")] == [True, False]
    assert choose(store).detail.endswith("set aside: it died")


def test_snapshot_of_an_earlier_namespace_of_that_name_is_never_chosen(store, publish):
    found = publish(facts={"owner": "old"})

    for request in (None, Annotations(Mode.RESTORE, source=found.id)):
        assert choose(store, request=request, owner=Owner("old")) == found
        for owner in (Owner("new", 0.5), NOBODY):
            miss = choose(store, request=request, owner=owner, command="a guess")
            assert ("earlier namespace" in miss.detail, miss.differences) == (True, ())


def test_snapshot_of_an_older_release_belongs_to_an_account_that_is_older(store, publish):
    found = publish(created=100)

    assert choose(store, owner=Owner("uid", created=99)) == choose(store) == found
    for created in (101, 0):
        assert choose(store, owner=Owner("uid", created)).reason is Reason.NO_SNAPSHOT


def test_snapshot_taken_on_demand_is_used_only_where_it_is_named(store, publish):
    found = publish(facts={"is_on_demand": True, "name": "tuned"})

    assert choose(store) == choice.NOTHING
    for source in ("Tuned", found.id[:4].upper()):
        assert choose(store, request=Annotations(Mode.RESTORE, source=source)) == found


def test_image_means_the_snapshot_that_its_tag_last_led_to(store, publish):
    rolled_back, newer = publish("1" * 32), publish("2" * 32, created=2)
    for found, when in ((rolled_back, 20), (newer, 10)):
        atomicfile.write(found.layout.arrival, Arrival({"r.example/llm:latest": when}))

    assert choose(store, request=Annotations(Mode.RESTORE, source="r.example/llm")) == rolled_back


@pytest.mark.parametrize(
    ("leeway", "fields", "fits"),
    [
        (Tolerances(memory_limit=True), {"memory limit": "200"}, True),
        (Tolerances(memory_limit=True), {"memory limit": "null"}, True),
        (Tolerances(memory_limit=True), {"memory limit": "99"}, False),
        (Tolerances(), {"memory limit": "200"}, False),
        (Tolerances(unlisted=("/keys",)), {"file /keys/new": "x"}, True),
        (Tolerances(unlisted=("/keys",), misses="a/new"), {"file /keys/new": "x"}, False),
        (Tolerances(unlisted=("/keys",)), {"file /keys/old": "y"}, False),
        (Tolerances(unlisted=("/keys",)), {"file /keys2/new": "x"}, False),
        (Tolerances(), {"security oomScoreAdj": "1000"}, True),
    ],
)
def test_snapshot_fits_a_pod_that_differs_only_in_what_it_never_read(publish, leeway, fields, fits):
    key = {"memory limit": "100", "file /keys/old": "x", "security oomScoreAdj": "997"}
    found = publish(**key)
    store = SimpleNamespace(find=lambda: [changed(found, leeway=leeway)])

    assert isinstance(choose(store, **key | fields), Snapshot) is fits


def changed(snapshot, **fields):
    return replace(snapshot, manifest=replace(snapshot.manifest, **fields))


def test_snapshot_of_another_workload_is_used_if_it_fits_and_explains_no_miss(publish):
    store = SimpleNamespace(find=lambda: [other])
    other = changed(publish(image="a"), controller="Deployment/other")

    assert choose(store, image="a") == other
    assert choose(store, image="b").reason is Reason.NO_SNAPSHOT


@pytest.mark.parametrize(
    ("wanted", "controller", "is_warning"),
    [
        (Annotations(Mode.AUTO), "Deployment/llm", False),
        (Annotations(Mode.RESTORE, source="v1"), "", True),
        (Annotations(Mode.CAPTURE), "", False),
        (Annotations(Mode.CAPTURE), "Deployment/llm", True),
    ],
)
def test_miss_is_a_warning_if_the_author_cannot_have_meant_it(wanted, controller, is_warning):
    container = Container(id="", name="c", pod=Pod("", "", ""), controller=controller)
    plan = ColdPlan(settings=Settings(), container=container)

    assert choice.reported(choice.NOTHING, wanted, plan, []).is_warning is is_warning
