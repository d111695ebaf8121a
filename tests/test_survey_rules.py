"""The survey's decisions that need no process."""

import pytest

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.shim.oci import seccomp
from warmpod.shim.restoring import repairs
from warmpod.snapshot import hazards
from warmpod.snapshot.hazards import finding
from warmpod.snapshot.manifest import Finding
from warmpod.store import backoff


@pytest.mark.parametrize(
    ("pinned", "now", "expected"),
    [
        ((5,), [0, 4, 5, 6], {5}),
        ((5,), [8, 9], {9}),
        ((4, 5), [8, 9, 10], {8, 9}),
        ((5,), [3], {3}),
    ],
)
def test_pinned_thread_keeps_its_place_among_the_containers_cpus(pinned, now, expected):
    assert repairs.moved(pinned, (4, 5), now) == expected


def test_worst_grade_decides_and_only_wrong_can_be_accepted():
    harmless, wrong, hopeless = (finding(k, "it.") for k in ("numa-policy", "multicast", "task"))

    assert hazards.refusal([harmless], ()) is None
    assert hazards.refusal([harmless, wrong], ("lost-data",)).reason is Reason.UNSAFE
    assert hazards.refusal([harmless, wrong], ("multicast",)) is None
    assert hazards.refusal([wrong, hopeless], ("task",)).reason is Reason.DUMP_FAILED


def test_refusal_lists_every_kind_that_the_pod_would_have_to_accept():
    found = [finding(kind, "it.") for kind in ("random-state", "peer-call", "peer-call", "sandbox")]

    assert "list random-state, sandbox in" in hazards.refusal(found, ("peer-call",)).detail


def test_caveats_of_an_earlier_release_still_warn_unless_they_are_harmless():
    old = [Finding(kind, "It.", "Do.") for kind in ("random-state", "process-times", "token-read")]

    assert hazards.refusal(old, ()) is None
    assert hazards.unchecked(old, ("token-read",)) == old[:1]


def test_wrong_kind_of_a_later_release_is_refused():
    assert "new" in hazards.refusal([Finding("new", "It.", "Do.", is_wrong=True)], ()).detail


def test_many_findings_of_a_kind_make_one_short_one():
    (found,) = hazards.merged(finding("lost-data", f"Port {n % 50}.") for n in range(500))

    assert found.what == "Port 0. Port 1. Port 2. There are 47 more."


def test_pod_that_accepts_more_is_captured_without_delay():
    failures = backoff.Failures(9, 0, "why", None, accepted=("multicast",))

    backoff.require_due(failures, 1, ("multicast", "lost-data"))
    with pytest.raises(SnapshotError, match="no more will be made"):
        backoff.require_due(failures, 1, ("multicast",))


def socket_rules(*conditions):
    rule = {"names": ["read", "socket"], "action": "SCMP_ACT_ALLOW", "args": list(conditions)}
    profile = seccomp.for_snapshot({"seccomp": {"defaultAction": "KILL", "syscalls": [rule]}})
    rules = [rule for rule in profile["syscalls"] if "socket" in rule["names"]]
    return [(r["action"], [(c["index"], c["op"]) for c in r["args"]]) for r in rules]


def test_rule_that_allows_sockets_keeps_its_condition_and_leaves_out_multipath():
    assert socket_rules({"index": 0, "op": "SCMP_CMP_NE"}) == [
        ("SCMP_ACT_ALLOW", [(0, "SCMP_CMP_NE"), (2, "SCMP_CMP_NE")]),
        ("SCMP_ACT_ERRNO", [(2, "SCMP_CMP_EQ")]),
    ]


@pytest.mark.parametrize("indexes", [(2,), (0, 0)])
def test_rule_that_another_condition_would_widen_is_left_alone(indexes):
    conditions = [{"index": index, "op": "SCMP_CMP_EQ"} for index in indexes]

    assert socket_rules(*conditions) == [("SCMP_ACT_ALLOW", [(i, "SCMP_CMP_EQ") for i in indexes])]
