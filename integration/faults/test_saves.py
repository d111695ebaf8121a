"""Faults during a save and a resume never give two running copies, a rollback or a stuck pod."""

import os
import random
import signal
import time
from contextlib import contextmanager

import pytest

from integration import cluster, expect, resuming, sharing
from integration.faults import rig
from integration.faults.breakpoints import PULL, PUSH, RESTORE
from integration.resuming import bare, stepper

pytestmark = pytest.mark.slow
SAVE = ["rehearse", "freeze", "dump", "save-files", "pack", "publish", "hand-over", *PUSH]
# The last step is struck first, so that it stands still for longer than containerd waits for it.
RESUME = [*PULL, *(step for step in reversed(RESTORE) if step != "restore-gpu")]
SHARE = "/var/lib/share-of-saves"
FAULTS = ["proxy", "worker", "store"]
ROUNDS = int(os.environ.get("WARMPOD_FAULTS", "60")) // 10


@pytest.fixture(scope="module", autouse=True)
def store(node):
    """The folder stays. Without it, the proxy would keep retrying the last pods' ledger entries."""
    cluster.path(SHARE).mkdir(exist_ok=True)
    with cluster.with_store(shared=SHARE, lease="6s"):
        yield


@pytest.fixture
def namespaces():
    made = []
    yield lambda: made.append(cluster.Namespace()) or made[-1]
    for namespace in made:
        namespace.delete()


class Mover:
    """One program, in a namespace of its own."""

    def __init__(self, namespace, name="main"):
        self.namespace, folder = namespace, f"/var/lib/shared/{namespace.name}"
        self._log = cluster.path(folder)
        self._log.mkdir(parents=True)
        self._template = stepper(grace=120, log=folder, name=name)
        self.pod = bare(namespace, self._template, name)

    def delete(self):
        cluster.api(f"namespaces/{self.namespace.name}/pods/{self.pod.name}", method="DELETE")

    def wait_until_gone(self):
        cluster.wait_for(lambda: "kind" not in self.pod.read(), self.pod.story, 150)

    def replace(self):
        self.pod = bare(self.namespace, self._template, self.pod.name)

    def has_resumed(self):
        """After the checks that hold whether it has or not."""
        now = self.pod.ready(timeout=150).get("/state")
        lives = resuming.steps_by_life(self._log)
        assert now["is_whole"] and now["life"] == list(lives)[-1], self.pod.story()
        assert all(map(resuming.has_run_once, lives.values())), self.pod.story()
        self.got_sigterm = next(iter(lives.values()))[-1] == "SIGTERM"
        return len(lives) == 1


@contextmanager
def struck(fault, workers, may_have_ended=False):
    if fault == "proxy":
        cluster.restart("warmpod", signal.SIGKILL)
    elif fault == "worker":
        cluster.run("kill", "-KILL", *workers, check=not may_have_ended)
    else:
        cluster.run("mv", SHARE, f"{SHARE}.away")
    yield
    if fault == "store":
        # Longer than a transfer goes on trying.
        time.sleep(6)
        cluster.run("mv", f"{SHARE}.away", SHARE)


def strike_at_steps(orders, fault, movers, begin):
    signs = []
    for step, mover in movers.items():
        who = mover.namespace.name if step in PUSH else step
        (orders / f"stop-{who}").write_text(step)
        signs.append(orders / f"at-{who}")
        begin(mover)
        cluster.wait_for(signs[-1].exists, lambda s=step, m=mover: f"{s}\n{m.pod.story()}")
    with struck(fault, [sign.read_text() for sign in signs]):
        for file in orders.iterdir():
            file.unlink()


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_at_each_step_of_a_save(namespaces, fault):
    with rig.breakpoints() as orders:
        movers = {step: Mover(namespaces(), step) for step in SAVE}
        for mover in movers.values():
            mover.pod.ready()
        strike_at_steps(orders, fault, movers, Mover.delete)

    for mover in movers.values():
        mover.wait_until_gone()
        mover.replace()
    for step, mover in movers.items():
        assert mover.has_resumed() or mover.got_sigterm, step
    assert movers["hand-over"].has_resumed() and not rig.tables()


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_at_each_step_of_a_resume(namespaces, fault):
    movers = {step: Mover(namespaces(), step) for step in RESUME}
    for mover in movers.values():
        mover.pod.ready()
        mover.delete()
    for step, mover in movers.items():
        mover.wait_until_gone()
        resuming.saved(mover.pod)
        if step in PULL:
            sharing.forget_locally(mover.namespace)

    with rig.breakpoints() as orders, cluster.configured("warmpod", restore={"concurrency": 16}):
        strike_at_steps(orders, fault, movers, Mover.replace)

        for step, mover in movers.items():
            # A proxy that dies cancels the start, and the next container gets the unused save.
            must_resume = step in PULL or (fault == "proxy" and step == "restore-files")
            assert mover.has_resumed() or not must_resume, mover.pod.story()
            mover.pod.event(*expect.STARTED)


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_fault_at_a_seeded_moment(namespaces, seed):
    chance, mover = random.Random(seed), Mover(namespaces())
    container = mover.pod.ready().container_id
    mover.delete()
    time.sleep(chance.uniform(0, 1.5))

    with struck(FAULTS[seed % 3], cluster.workers(container, "capture"), may_have_ended=True):
        pass
    mover.wait_until_gone()
    mover.replace()

    assert mover.has_resumed() or mover.got_sigterm
