"""Brings pods to a stop at chosen steps, strikes them all with one fault, and checks the node."""

import itertools
import json
import os
import re
import shutil
import signal
from collections import Counter
from contextlib import contextmanager, suppress

from integration import cluster, expect, gpus
from integration.faults.breakpoints import CAPTURE, FOLDER, PULL, PUSH, RESTORE, STEPS
from integration.node import paths

STORE, SHARE = "/var/lib/warmpod/store", "/var/lib/share"
# From the fault until every check holds.
RECOVERY = 60
# Each fault, and the steps at which its victim exists.
FAULTS = {
    "kill-proxy": STEPS,
    "kill-worker": STEPS,
    "stop-worker": CAPTURE + PUSH,
    "kill-cuda-helper": CAPTURE + RESTORE,
    "kill-criu": ["dump-pages", "restore-processes"],
    "kill-containerd": STEPS,
    "delete-pod": STEPS,
    "fill-disk": STEPS,
    "cancel-call": STEPS,
}
# These end the kubelet's StartContainer call, which costs a restart without warmpod too.
_END_THE_CALL = ("kill-proxy", "kill-containerd", "cancel-call")


@contextmanager
def breakpoints():
    (site,) = cluster.path(paths.INSIDE_VENV).glob("lib/python3*/site-packages")
    folder = f"{paths.INSIDE_REPO}/integration/faults"
    (site / "faults.pth").write_text(f"{folder}\nimport breakpoints\n")
    cluster.path(FOLDER).mkdir()
    cluster.restart_resident()
    try:
        yield cluster.path(FOLDER)
    finally:
        (site / "faults.pth").unlink()
        shutil.rmtree(cluster.path(FOLDER))


@contextmanager
def rig(namespace):
    gpus.offer()
    script = f"mkdir -p {STORE} {SHARE} && mount -t tmpfs -o size=4g,mode=700 tmpfs {STORE}"
    cluster.run("sh", "-c", script)
    try:
        with (
            breakpoints() as folder,
            cluster.with_store(shared=SHARE, timeout="30s", lease="2s"),
            cluster.configured("warmpod", capture={"concurrency": 16}),
        ):
            yield Rig(namespace, folder)
    finally:
        cluster.run("sh", "-c", f"umount --lazy {STORE}; rm -rf {SHARE}")


class Rig:
    def __init__(self, namespace, folder):
        self._namespace, self._folder = namespace, folder
        self._serial, self._sources = itertools.count(), {}

    def strike(self, fault, steps):
        templates = {step: self._template(step) for step in steps}
        mounts, pods = _mounts(), {}
        # That step holds the node's lock on GPU copies, which the other captures must pass first.
        last = [step for step in steps if step == "gpu-checkpoint"]
        try:
            for group in filter(None, ([step for step in steps if step not in last], last)):
                pods |= self._stopped({step: templates[step] for step in group})
            workers = [self._sign(pod, step, "at").read_text() for step, pod in pods.items()]
            self._inflict(fault, list(pods.values()), workers)
        finally:
            for file in self._folder.iterdir():
                file.unlink(missing_ok=True)

        try:
            for step, pod in pods.items():
                if fault != "delete-pod":
                    self._require_running(pod, step, fault)
        finally:
            cluster.run("mount", "-o", "remount,size=4g", STORE)
        cluster.wait_for(lambda: not self._leftovers(), self._leftovers, RECOVERY, pause=0.5)
        for step, pod in pods.items():
            _require_events(pod, step, fault)
        self._require_whole_snapshots()
        self._remove_pods()
        cluster.wait_for(lambda: _mounts() <= mounts, lambda: _mounts() - mounts, RECOVERY)
        self._forget_captures()

    def _template(self, step):
        """Its container has the step's name, by which a transfer is told to stop."""
        if step in CAPTURE + PUSH:
            return gpus.on_gpus(name=step, env={"SERIAL": str(next(self._serial))})
        name = "restored" if step in RESTORE else step
        if name not in self._sources or not self._is_usable(name):
            env = {"SERIAL": str(next(self._serial))}
            source_pod = expect.captured(self._namespace.start(gpus.on_gpus(name=name, env=env)))
            source_pod.event("SnapshotShared")
            self._sources[name] = env, self._local(name)[0]["id"]
            self._remove_pods()
        env, source = self._sources[name]
        if step in PULL and self._local(name):
            cluster.run("warmpod", "rm", source)
        return gpus.on_gpus(name=name, env=env, annotations={"warmpod.io/from": source})

    def _local(self, name):
        return [found for found in self._namespace.snapshots() if found["container"] == name]

    def _is_usable(self, name):
        states = [
            found["state"] for found in self._local(name) if found["id"] == self._sources[name][1]
        ]
        return states in ([], ["ready"])

    def _sign(self, pod, step, kind):
        return self._folder / f"{kind}-{step if step in PUSH + PULL else pod.name}"

    def _stopped(self, templates):
        names = self._namespace.next_names(len(templates))
        pods = {
            step: cluster.Pod(self._namespace.name, n)
            for step, n in zip(templates, names, strict=True)
        }
        for step, pod in pods.items():
            self._sign(pod, step, "stop").write_text(step)
        self._namespace.start_all(list(templates.values()))
        for step, pod in pods.items():
            cluster.wait_for(
                self._sign(pod, step, "at").exists, lambda p=pod, s=step: f"{s}\n{p.story()}", 90
            )
        return pods

    def _inflict(self, fault, pods, workers):
        if fault == "kill-worker":
            cluster.run("kill", "-9", *workers)
        elif fault == "stop-worker":
            cluster.run("kill", "-STOP", *workers)
        elif fault == "kill-cuda-helper":
            cluster.run("kill", "-9", *(helpers := _processes("-f", "warmpod.gpu.helper")))
            # One that is still dying would be sent the checkpoint call, which costs a restart.
            open_files = (f"/proc/{pid}/task/*/fd/*" for pid in helpers)
            closed = f"! ls {' '.join(open_files)} 2>/dev/null | grep -q ."
            cluster.run("timeout", "10", "sh", "-c", f"until {closed}; do sleep 0.01; done")
        elif fault == "kill-criu":
            # By name, because it rewrites its command line. What it has forked may die with it.
            found = _processes("-x", "criu")
            assert len(found) >= len(pods)
            cluster.run("kill", "-9", *found, check=False)
        elif fault == "delete-pod":
            pods[0].kubectl("delete", "pod", "--wait=false", *(pod.name for pod in pods))
        elif fault == "fill-disk":
            status = os.statvfs(cluster.path(STORE))
            used = (status.f_blocks - status.f_bfree) * status.f_frsize
            cluster.run("mount", "-o", f"remount,size={max(used, 4096)}", STORE)
        elif fault == "cancel-call":
            script = f"{paths.INSIDE_REPO}/integration/faults/hang_up.py"
            cluster.run("python3", script, cluster.service_pid("warmpod"))
        else:
            cluster.restart("warmpod" if fault == "kill-proxy" else "containerd", signal.SIGKILL)

    def _require_running(self, pod, step, fault):
        def is_serving():
            try:
                return pod.container().get("ready") and pod.get("/devices", timeout=10)
            except (OSError, RuntimeError):
                return False

        cluster.wait_for(is_serving, lambda: f"{pod} at {step}\n{pod.story()}", RECOVERY, pause=0.5)
        assert pod.get("/hostname") == pod.name
        if (step, fault) == ("committed", "kill-worker"):
            expect.restored(pod)
        is_starting = step in PULL + RESTORE
        # CRIU has its own code in the processes, and nobody else can take it out.
        may_restart = (is_starting and fault in _END_THE_CALL) or fault == "kill-criu"
        assert pod.restarts <= may_restart, f"{step}\n{pod.story()}"

    def _leftovers(self):
        containers, staging = (
            cluster.path("/run/warmpod/containers"),
            cluster.path(f"{STORE}/staging"),
        )
        found = [*staging.iterdir(), *containers.glob("*/dirty.*"), *tables()]
        found += cluster.workers("*", "create", "restore", "rollback", "capture", "recover")
        found += cluster.matching("-ax", "criu|runc")
        for file in containers.glob("*/state.json"):
            # Its container may just have been removed.
            with suppress(FileNotFoundError):
                state = json.loads(file.read_text())
                if state["undo"] or state["phase"] in ("Gated", "Paused", "Packing", "Restoring"):
                    found.append(f"{file}: {state}")
        return "\n".join(map(str, [*found, *_frozen()]))

    def _require_whole_snapshots(self):
        """On the node, and in the shared store."""
        pull = cluster.run("warmpod", "pull", "--namespace", self._namespace.name, check=False)
        assert pull.returncode == 0 or "has no snapshot" in pull.stderr, pull.stderr
        assert all(found["ok"] for found in cluster.warmpod_json("verify"))

    def _remove_pods(self):
        cluster.kubectl("-n", self._namespace.name, "delete", "pods", "--all", "--wait=false")

        def remaining():
            pods = cluster.api(f"namespaces/{self._namespace.name}/pods")["items"]
            return [pod["metadata"]["name"] for pod in pods]

        cluster.wait_for(lambda: not remaining(), remaining, RECOVERY)

    def _forget_captures(self):
        wanted = {source for _, source in self._sources.values()}
        for place in ([], ["--shared"]):
            if ids := {found["id"] for found in cluster.warmpod_json("ls", *place)} - wanted:
                cluster.run("warmpod", "rm", *place, *ids)


def _require_events(pod, step, fault):
    """Each start and each capture is reported once, and no fault here is the snapshot's."""

    def problem():
        events = pod.events()
        reasons = Counter(event["reason"] for event in events)
        starts = sum(reasons[reason] for reason in expect.STARTED)
        begun = sum("A snapshot will be captured" in event["message"] for event in events)
        ended = reasons["SnapshotCaptured"] + reasons["SnapshotNotCaptured"]
        # A start that was cut short before it was planned has nothing to report.
        least, most = (0, 1) if fault == "delete-pod" else (1, pod.restarts + 1)
        if not least <= starts <= most or not begun <= ended <= starts:
            return f"{pod} at {step}: {begun} captures began, and the events are {reasons}"
        if reasons["SnapshotSetAside"] or reasons["SnapshotShared"] > reasons["SnapshotCaptured"]:
            return f"{pod} at {step}: {[event['message'] for event in events]}"
        return ""

    cluster.wait_for(lambda: not problem(), problem, RECOVERY, pause=0.5)


def tables():
    """The nftables tables in every pod's network."""
    found = []
    for network in cluster.path("/run/netns").iterdir():
        command = "nsenter", f"--net=/run/netns/{network.name}", "nft", "list", "tables"
        listing = cluster.run(*command, check=False)
        assert listing.returncode == 0 or not os.path.ismount(network), listing.stderr
        found += listing.stdout.splitlines()
    return found


def _frozen():
    found, seen = [], 0
    for folder, _, names in os.walk(cluster.path("/sys/fs/cgroup")):
        for name in {"freezer.state", "cgroup.events"}.intersection(names):
            # The cgroup may just have been removed.
            with suppress(OSError), open(f"{folder}/{name}") as file:
                found += [folder] if re.search("FROZEN|FREEZING|frozen 1", file.read()) else []
                seen += 1
    assert seen, "no cgroup could be read"
    return found


def _processes(*pattern):
    return cluster.run("pgrep", *pattern).stdout.split()


def _mounts():
    return {line.split()[1] for line in cluster.run("cat", "/proc/mounts").stdout.splitlines()}
