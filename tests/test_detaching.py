"""When a restore lets containerd's calls return."""

from types import SimpleNamespace

import pytest

from warmpod.api.settings import Settings
from warmpod.cri_proxy.planning import detaching


@pytest.mark.parametrize(
    ("probes", "has_company", "expected", "create", "start"),
    [
        ([], False, 2, 104, 104),
        ([], False, 300, 0, 104),
        ([], True, 2, 1, 1),
        (["livenessProbe"], True, 2, 1, 104),
        (["livenessProbe", "startupProbe"], True, 300, 0, 1),
    ],
)
def test_calls_return_early_only_for_the_sake_of_others(
    probes, has_company, expected, create, start
):
    container = SimpleNamespace(schedules=[SimpleNamespace(field=field) for field in probes])

    times = detaching.times(Settings(), container, has_company, 0, expected, 0, 0, 105)

    assert (times.create, times.start, times.limit) == (create, start, expected + 600)
