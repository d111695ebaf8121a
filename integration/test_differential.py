"""A program observes itself after a cold start, and again after a capture and after a restore.

Every difference needs a rule. WARMPOD_COMBINATIONS says how many seeded sets of features to try.
"""

import os
import random
import re

import pytest

from integration import cluster, expect
from integration.workloads.features import COLD, RESTORES

COMBINATIONS = int(os.environ.get("WARMPOD_COMBINATIONS", "2"))
# What changes in any process that runs.
ANYWHERE = {
    r"status/(Vm|Rss|State|SigQ|FDSize|\w+_ctxt_switches)": "It counts memory or work.",
    r"fd/\d+/it_value": "The timer runs.",
    r"(socket|connection)/(6/11|1/55)$": "TCP_INFO and SO_MEMINFO are statistics.",
    r"(socket|connection)/6/24$": "TCP_TIMESTAMP is a clock.",
    r"connection/1/49$": "SO_INCOMING_CPU is where the last packet arrived.",
    r"connection/6/21$": "TCP_QUEUE_SEQ can be read once CRIU has used the repair mode.",
}
RESTORED = {
    r"^hostname$": "A restored pod has its own name.",
    r"thread/\d+/start$|^clock/PROCESS_CPUTIME_ID": "The kernel starts them anew.",
    r"fd/\d+/(ino|mnt_id|eventfd-id)$": "Files, pipes and mounts are made anew.",
    r"^mount//proc/(keys|timer_list|kcore|\w+_(stats|debug))$": "Another /dev/null masks it.",
    r"connection/6/(2|10|26)$": "TCP measures its segment size, window and rate again.",
    r"connection/(1/15|0/33)$": "SO_REUSEPORT and the multicast TTL do nothing on a connection.",
    r"socket/1/59$": "CRIU is the peer that made a Unix socket. The workloads page says so.",
    r"(socket|connection)/1/(57|71)$": "The kernel numbers sockets and network namespaces.",
}


def combination(seed):
    """The first has every feature."""
    dice = random.Random(seed)
    return dice.sample(sorted(RESTORES), dice.randint(2, 8) if seed else len(RESTORES))


def unexplained(pod, rules):
    report = pod.get("/report")
    before, now = report["at start"], report["now"]
    assert [name for name in before if name.startswith("check/") and not before[name]] == []
    return {
        name: (before.get(name), now.get(name))
        for name in sorted(before.keys() | now.keys())
        if before.get(name) != now.get(name) and not any(re.search(rule, name) for rule in rules)
    }


@pytest.mark.slow_after_first
@pytest.mark.parametrize("seed", range(COMBINATIONS))
def test_restored_program_observes_what_a_cold_one_does(namespace, seed):
    print(chosen := combination(seed))
    pod = cluster.template("observer", *chosen)

    source = expect.captured(namespace.start(pod))
    restored = expect.restored(namespace.start(pod))

    found = [unexplained(source, ANYWHERE), unexplained(restored, ANYWHERE | RESTORED)]
    print(*(f"{name}: {pair}" for some in found for name, pair in some.items()), sep="\n")
    assert found == [{}, {}]
    expect.without_warning(restored)


@pytest.mark.slow
def test_wrong_state_starts_cold_until_the_pod_accepts_it(namespace):
    pod = cluster.template("observer", "unread_datagram")
    accepting = cluster.AUTO | {"warmpod.io/accept": "lost-data"}
    accepted = cluster.template("observer", "unread_datagram", annotations=accepting)

    expect.not_captured(namespace.start(pod), "Unsafe", "'python3' (pid 1)", "warmpod.io/accept")
    expect.captured(namespace.start(accepted))

    restored, other = namespace.start_all([accepted, pod])
    expect.restored(restored)
    expect.missed(other, "Unsafe", "datagram")


def test_snapshot_that_fails_its_trial_restore_is_not_published(namespace):
    """The fault is one that no survey could see: an image is lost after the dump."""
    lose = """case " $* " in *" checkpoint "*) /usr/sbin/runc "$@" || exit
        exec find /var/lib/warmpod/store/staging -name fs-1.img -delete;; esac"""

    with cluster.runc_after(lose):
        source = expect.not_captured(namespace.start(cluster.template("plain")), "trial restore")

    assert namespace.snapshots() == []
    assert not list(cluster.path("/sys/fs/cgroup").glob("*/warmpod-trial"))
    assert source.get("/health")


def test_dump_that_cannot_work_is_skipped_before_the_freeze(namespace):
    pod = cluster.template("observer", "stopped_child")

    with cluster.delayed("pause", 0) as frozen:
        source = expect.not_captured(namespace.start(pod), "DumpFailed", COLD["stopped_child"][2])
        assert not frozen.exists()

    assert unexplained(source, ANYWHERE) == {}
