"""warmpod explain."""

import argparse
from typing import Any

from warmpod.api.errors import WarmpodError, quoted
from warmpod.api.settings import Settings
from warmpod.cli import output
from warmpod.cli.commands import Commands
from warmpod.lifecycle import history


def register(commands: Commands) -> None:
    why = commands.add("explain", show, "say why a pod was or was not restored", "prod/llm-7d4b")
    why.add_argument("pod", metavar="NAMESPACE/POD")


def show(settings: Settings, arguments: argparse.Namespace) -> None:
    name = arguments.pod.strip()
    pod = name if "/" in name else f"default/{name}"
    if (found := history.read(settings, pod)) is None:
        raise WarmpodError(
            f"warmpod has done nothing for pod {quoted(pod)} on this node",
            "Give NAMESPACE/POD on the pod's own node, once its container has started."
            " The annotation warmpod.io/snapshot belongs on the pod, not on its Deployment.",
        )
    if arguments.json:
        output.json({"pod": pod, "uid": found.uid, "outcomes": list(map(_fields, found.entries))})
        return
    for entry in found.entries:
        outcome = entry.outcome
        subject = f"container {entry.container}" if entry.container else "pod"
        print(f"{output.timestamp(entry.time)}  {subject}  {outcome.event.value}")
        print(f"  {outcome.message().partition(' See: warmpod explain')[0]}")
        if outcome.differences:
            print(f"  Fields that differ from the nearest snapshot, {outcome.snapshot}:")
            print(*(f"    {field}" for field in outcome.differences), sep="\n")


def _fields(entry: history.HistoryEntry) -> dict[str, Any]:
    outcome = entry.outcome
    return {
        "time": output.timestamp(entry.time),
        "container": entry.container or None,
        "event": outcome.event,
        "reason": outcome.reason,
        "message": outcome.message(),
        "snapshot": outcome.snapshot,
        "differences": outcome.differences,
    }
