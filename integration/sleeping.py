"""Pods that sleep, for the tests and the benchmark."""

import http.client
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

from integration import cluster, gpus
from warmpod.lifecycle import sleep_calls
from warmpod.lifecycle.sleep_calls import SleepCall
from warmpod.lifecycle.state_dir import StateDir


def annotations(after="1s", depth="ram", mode="restore"):
    return {
        "warmpod.io/snapshot": mode,
        "warmpod.io/sleep-after": after,
        "warmpod.io/sleep-to": depth,
    }


def template(after="1s", depth="ram", mode="restore", mebibytes=16, **more):
    return cluster.template(
        "idle", str(mebibytes), annotations=annotations(after, depth, mode), **more
    )


def state(pod):
    if not hasattr(pod, "state_file"):
        pod.state_file = cluster.path(f"/run/warmpod/containers/{pod.container_id}/state.json")
    return json.loads(pod.state_file.read_text())


def phase(pod):
    return state(pod)["phase"]


def asleep(pod):
    cluster.wait_for(lambda: phase(pod) == "Asleep", pod.story, 30, pause=0.02)
    return pod


def stays(pod, wanted, seconds, meanwhile=lambda: None):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        meanwhile()
        assert phase(pod) == wanted, pod.story()
        time.sleep(0.02)


def put_to_sleep(pod):
    cluster.wait_for(lambda: phase(pod) in ("Running", "Asleep"), pod.story)
    cluster.run("warmpod", "sleep", pod)
    return pod


def condition(pod):
    conditions = pod.read()["status"]["conditions"]
    return next((c["status"] for c in conditions if c["type"] == "warmpod.io/Asleep"), None)


def latest(pod, event):
    def found():
        return [o for o in cluster.warmpod_json("explain", pod)["outcomes"] if o["event"] == event]

    return cluster.wait_for(found, pod.story)[-1]


class Client:
    """One keep-alive connection. It never connects again."""

    def __init__(self, address):
        self._http = http.client.HTTPConnection(address, cluster.PORT)
        self._http.sock, self._http.auto_open = cluster.connect(address, cluster.PORT, 60), False
        self.address = list(self._http.sock.getsockname()[:2])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._http.close()

    def get(self, url, body=None):
        self._http.request("POST" if body else "GET", url, body)
        return json.loads(self._http.getresponse().read() or "null")


def requests_across_sleeps(pod, requests, sleeps):
    """Sends them at seeded moments around each sleep. Returns the server's count in each answer."""
    seeded, address, answers = random.Random(1), pod.addresses[0], []
    folder = f"/run/warmpod/containers/{pod.container_id}"

    def ask(delay, client):
        time.sleep(delay)
        return client.get("/count") if client else cluster.get(address, "/count")

    each = requests // sleeps
    with ThreadPoolExecutor(each + 1) as pool, Client(address) as first, Client(address) as second:
        for _ in range(sleeps):
            sleeping = pool.submit(call, folder, SleepCall.SLEEP)
            start = seeded.uniform(0, 0.25)
            delays = [start + seeded.expovariate(30) for _ in range(each)]
            answers += pool.map(ask, delays, [first, second, *[None] * (each - 2)])
            assert sleeping.result().problem == ""
            cluster.get(address, "/birth")
            cluster.wait_for(lambda: call(folder, SleepCall.STATUS).is_awake, "a wake", pause=0.005)
    return answers


def call(folder, kind):
    """As `warmpod sleep` does, without the start of Python."""
    return sleep_calls.ask(StateDir(str(cluster.path(folder))), kind, 60)


def sharing_a_gpu(namespace, count, depth="ram"):
    """They start one by one, and the fake's GPU 0 has room for two."""
    cluster.path(f"{gpus.SETTINGS}/gpu-mebibytes").write_text("40")
    pods = []
    for _ in range(count):
        env = {"MEBIBYTES": "16", "USES": "random"}
        pod = gpus.on_gpus(env=env, annotations=annotations("1h", depth))
        gpus.give_next([0])
        pods.append(namespace.start(pod).ready())
    return pods


def with_certificate(namespace):
    """What makes the workload serve HTTPS on port 8443 too."""
    keys = (cluster.path(f"/etc/kubernetes/server.{kind}").read_text() for kind in ("crt", "key"))
    secret = {"kind": "Secret", "metadata": {"name": "tls"}, "stringData": {"pem": "".join(keys)}}
    namespace.apply({"apiVersion": "v1", **secret})
    return {
        "env": {"CERTIFICATE": "/tls/pem"},
        "volumes": [("/tls", {"secret": {"secretName": "tls"}})],
    }
