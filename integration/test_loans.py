"""A memory limit need not hold a copy of the GPU memory. The node lends the RAM for a time."""

import pytest

from integration import cluster, cri, expect, sleeping
from integration.gpus import column, on_gpus

pytestmark = pytest.mark.usefixtures("driver_faults")
# The fake's GPU memory is charged to the container, so the limit has room for it just once.
LIMIT = 400 << 20


def tight(annotations=cluster.AUTO):
    env = {"MEBIBYTES": "256", "USES": "random"}
    return on_gpus(limits={"memory": str(LIMIT)}, env=env, annotations=annotations)


def limits(pod):
    """Those of its cgroup and of its container's."""
    uid = pod.read()["metadata"]["uid"].replace("-", "?")
    names = "(", "-name", "memory.max", "-o", "-name", "memory.limit_in_bytes", ")"
    found = cluster.run("find", "/sys/fs/cgroup", "-path", f"*pod{uid}*", *names).stdout.split()
    values = [cluster.path(path).read_text().strip() for path in found]
    return [int(value) for value in values if value.isdigit() and int(value) < 1 << 62]


def score(pod):
    return int(pod.execute("cat", "/proc/1/oom_score_adj"))


def test_pod_is_captured_restored_and_put_to_sleep_and_gets_its_limit_back(namespace):
    template = tight(sleeping.annotations("1h", mode="auto"))
    source, replica = expect.cloned(namespace, template)
    assert limits(source) == limits(replica) == [LIMIT, LIMIT]
    assert score(replica) == score(source) < 1000

    sleeping.put_to_sleep(replica)

    loan = sleeping.state(replica)["loan"]
    assert limits(replica) == [LIMIT + loan["size"]] * 2
    assert cluster.path(f"/proc/{loan['init']}/oom_score_adj").read_text() == "1000\n"
    assert column(replica, "bytes") == column(source, "bytes")
    cluster.wait_for(lambda: limits(replica) == [LIMIT, LIMIT], "the loan to end")
    assert score(replica) == score(source)


@pytest.mark.slow
def test_update_of_its_resources_does_not_take_the_loan_from_a_sleeping_pod(namespace):
    pod = sleeping.put_to_sleep(namespace.start(tight(sleeping.annotations("1h"))).ready())

    with cri.channel("proxy") as line:
        shares = {"cpu_shares": 200}
        cri.call(line, "UpdateContainerResources", container_id=pod.container_id, linux=shares)

    assert pod.get("/devices") and pod.restarts == 0
    assert limits(pod) == [LIMIT, LIMIT]


@pytest.mark.slow
def test_loan_ends_after_its_worker_has_died(namespace):
    pod = sleeping.put_to_sleep(namespace.start(tight(sleeping.annotations("1h"))).ready())
    assert limits(pod) != [LIMIT, LIMIT]

    cluster.run("kill", "-9", cluster.shim_pid("sleep", pod.container_id))

    cluster.wait_for(lambda: limits(pod) == [LIMIT, LIMIT], "the loan to end")
    assert pod.get("/devices") and pod.restarts == 0


@pytest.mark.slow
def test_ram_that_another_pod_may_still_take_is_not_lent(namespace):
    resources = {"requests": {"memory": "1Mi"}, "limits": {"memory": "1Ti"}}
    namespace.start(cluster.template("plain", annotations={}, resources=resources)).ready()

    pod = expect.not_captured(namespace.start(tight()), "MemoryLimit", "limits leave 0 B")

    assert pod.get("/devices") and limits(pod) == [LIMIT, LIMIT]
