import pytest
from msgspec.structs import replace

from cri_proxy import choice
from tests.conftest import HOST
from warmpod import store as stores
from warmpod.annotations import Mode, Request
from warmpod.reasons import Reason

KEY = {"namespace": "prod", "container": "server"}


def choose(store, host=HOST, changed=None, request=None, **fields):
    wanted = request or Request(Mode.AUTO)
    return choice.choose(wanted, KEY | fields, host, store.find(), lambda _: changed)


def test_snapshot_that_fits_is_chosen_even_on_a_richer_cpu(store, publish):
    found = publish()

    assert choose(store, replace(HOST, cpu_features=("amx", *HOST.cpu_features))) == found


def test_miss_names_the_fields_of_the_nearest_snapshot(store, publish):
    nearest = publish("1" * 32, image="a", command="x")
    publish("2" * 32, created=2, image="b", command="y")

    miss = choose(store, image="a", command="z")

    assert (miss.reason, miss.snapshot, miss.differences) == (
        Reason.WORKLOAD_CHANGED,
        nearest.id,
        ("command",),
    )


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


def test_named_snapshot_must_still_fit(store, publish):
    named = Request(Mode.RESTORE, source=publish().id)

    assert choose(store, request=named, image="new").reason is Reason.WORKLOAD_CHANGED
    assert choose(store, request=named, changed="'/w' has changed").reason is Reason.FILES_CHANGED


def test_snapshot_that_was_set_aside_is_not_chosen(store, publish):
    layout = publish().layout

    assert [stores.set_aside(layout, why) for why in ("it died", "again")] == [True, False]
    assert choose(store).detail.endswith("set aside: it died")
