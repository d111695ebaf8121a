import math

import pytest

from warmpod.api.errors import SnapshotError
from warmpod.transfer.progress import Throughput, require_worth_waiting


def gives_up_after(done_at, cold_start, most=36, total=1000):
    """The seconds that a pod waits before it starts cold, or None if the fetch ends first."""
    pace = Throughput(total, began=0, window=3)
    for tenth in range(1000):
        now, done = tenth / 10, min(total, int(done_at(tenth / 10)))
        if done == total:
            return None
        if not tenth or done != min(total, int(done_at(now - 0.1))):
            pace.note(done, now)
        try:
            require_worth_waiting("3f9a1c", pace, now, now, cold_start, most)
        except SnapshotError:
            return now
    raise AssertionError("it waited for ever")


def test_fetch_that_beats_the_cold_start_is_waited_for():
    assert gives_up_after(lambda now: 100 * now, cold_start=12) is None


@pytest.mark.parametrize("limits", [(8, 36), (math.inf, 8)], ids=["cold start", "kubelet"])
def test_fetch_that_would_take_longer_is_given_up_as_soon_as_that_is_known(limits):
    assert gives_up_after(lambda now: 100 * now, *limits) == 1


def test_store_that_sends_nothing_costs_the_timeout():
    assert gives_up_after(lambda now: 0, cold_start=600) == 3


def test_store_that_stalls_half_way_costs_the_timeout_from_then():
    assert 5 < gives_up_after(lambda now: min(100 * now, 500), cold_start=600) <= 8


def test_resumed_fetch_counts_only_what_it_moves():
    pace = Throughput(1000, began=0, window=3)
    pace.note(900, 0)
    pace.note(910, 1)

    assert (pace.moved, pace.seconds_left(1)) == (10, 9)


def test_finished_fetch_that_waits_for_a_restore_has_not_stalled():
    pace = Throughput(1000, began=0, window=3)
    pace.note(1000, 1)

    assert pace.seconds_left(60) == 0
