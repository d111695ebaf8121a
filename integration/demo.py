"""make demo: scale a language model server up, restore its second replica, and wake that one."""

import sys
import time
from urllib.parse import urlencode

from rich.console import Console
from rich.table import Table
from rich.text import Text

from integration import cluster, model, sleeping, timing
from integration.node import images

PROMPT = "What is the capital of France?"
ANNOTATIONS = {
    **sleeping.annotations("10s", "disk", "auto"),
    "warmpod.io/verify": "http://:8000/likeliest?prompt=Paris",
}


def main():
    print(f"Preparing a server for {images.MODEL}", flush=True)
    model.load()
    cluster.kubectl("delete", "namespace", "demo", "--ignore-not-found")
    namespace = cluster.Namespace("demo")
    namespace.delete()

    print("Timing a cold start without warmpod, after one more to warm the caches", flush=True)
    for _ in range(2):
        cold, _ = timing.timed(lambda: namespace.start(model.template({})))
        cluster.kubectl("-n", namespace.name, "delete", "pods", "--all")

    print("Applying a Deployment with warmpod.io/snapshot: auto, and a check", flush=True)
    spec = {"selector": {"matchLabels": {"app": "llm"}}, "template": model.template(ANNOTATIONS)}
    deployment = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "llm"}}
    first_time, first_address = timing.timed(lambda: namespace.apply({**deployment, "spec": spec}))
    first = _replica(namespace, first_address, "SnapshotCaptured", "SnapshotNotCaptured")

    print("Scaling it to two replicas", flush=True)
    scale = ["-n", namespace.name, "scale", "deployment/llm", "--replicas=2"]
    second_time, second_address = timing.timed(lambda: cluster.kubectl(*scale))
    second = _replica(
        namespace, second_address, "SnapshotRestored", "SnapshotMiss", "SnapshotFallback"
    )

    table = Table("Start", "Healthy after", f"Answer to: {PROMPT}")
    table.add_row("Cold, without warmpod", f"{cold:.2f} s", "")
    table.add_row("First replica: cold, then captured", f"{first_time:.2f} s", Text(first["text"]))
    table.add_row(
        f"Second replica: {second['event']}", f"{second_time:.2f} s", Text(second["text"])
    )
    Console().print(table)
    if second["event"] != "SnapshotRestored" or first["text"] != second["text"]:
        sys.exit("The second replica was not restored, or gave another answer.")
    if "It gave the source pod's answer" not in second["message"]:
        sys.exit("The second replica's answer was not checked.")
    print(f"The restored replica was healthy {cold / second_time:.1f} times as fast as a cold one.")
    _sleep_and_wake(cluster.Pod(namespace.name, second["pod"]), second["text"])
    print("Look around with: integration/node-exec warmpod ls")
    print("Remove the node with: make node-down")


def _sleep_and_wake(pod, expected):
    print("Leaving it alone until it falls asleep", flush=True)
    print(f"  {pod.name}: {pod.event('Asleep')['message']}", flush=True)
    address, began = pod.addresses[0], time.monotonic()
    answer = cluster.get(address, f"/generate?{urlencode({'prompt': PROMPT})}")["text"]
    print(f"Asked again, it woke and answered within {time.monotonic() - began:.2f} s: {answer}")
    print(f"  {pod.name}: {pod.event('Awake')['message']}")
    if answer != expected:
        sys.exit("It gave another answer after its sleep.")


def _replica(namespace, address, *events):
    answer = cluster.get(address, f"/generate?{urlencode({'prompt': PROMPT})}")
    pod = cluster.Pod(namespace.name, answer["pod"])
    event = pod.event(*events)
    print(f"  {pod.name}: {event['message']}", flush=True)
    return {**answer, "event": event["reason"], "message": event["message"]}


if __name__ == "__main__":
    main()
