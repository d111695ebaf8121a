"""warmpod explain."""

import argparse
import time
from contextlib import suppress
from typing import Any

from warmpod.api.errors import WarmpodError, quoted
from warmpod.api.settings import Settings
from warmpod.api.units import format_duration
from warmpod.cli import output
from warmpod.cli.commands import Commands, add_scope, pod_of
from warmpod.lifecycle import history, sleep_calls
from warmpod.lifecycle.sleep_calls import SleepCall
from warmpod.lifecycle.state import MEANING
from warmpod.lifecycle.state_dir import StateDir

_STATUS_WAIT = 2


def register(commands: Commands) -> None:
    why = commands.add("explain", show, "say why a pod was or was not restored", "prod/llm-7d4b")
    why.add_argument("pod", metavar="NAMESPACE/POD", help="the pod")
    add_scope(why, "n")


def show(settings: Settings, arguments: argparse.Namespace) -> None:
    pod = pod_of(arguments)
    if (found := history.read(settings, pod)) is None:
        raise WarmpodError(
            f"warmpod has done nothing for pod {quoted(pod)} on this node",
            "Give NAMESPACE/POD on the pod's own node, once its container has started."
            " The annotation warmpod.io/snapshot belongs on the pod, not on its Deployment.",
        )
    folders = _latest_runs(settings, found.uid)
    phases = {name: folder.read_state().phase for name, folder in folders.items()}
    causes = {name: cause for name, folder in folders.items() if (cause := _kept_awake_by(folder))}
    if arguments.json:
        outcomes = list(map(_fields, found.entries))
        output.json(
            {
                "pod": pod,
                "uid": found.uid,
                "phases": phases,
                "kept_awake_by": causes,
                "outcomes": outcomes,
            }
        )
        return
    for entry in found.entries:
        outcome = entry.outcome
        subject = f"container {entry.container}" if entry.container else "pod"
        print(f"{output.timestamp(entry.time)}  {subject}  {outcome.event.value}")
        print(f"  {outcome.message()}")
        if outcome.differences:
            print(f"  Fields that differ from the nearest snapshot, {outcome.snapshot}:")
            print(*(f"    {field}" for field in outcome.differences), sep="\n")
    for container, phase in phases.items():
        print(f"Container {container} is in phase {phase.value}: {MEANING[phase]}.")

        if container in causes:
            print(f"  What keeps it awake: {causes[container]}.")


def _latest_runs(settings: Settings, uid: str) -> dict[str, StateDir]:
    """Of each of the pod's containers that has a plan."""
    runs = []
    for folder in StateDir.all(settings):
        with suppress(OSError, ValueError):
            if (container := folder.read_plan().container).pod.uid == uid:
                runs.append((container.attempt, container.name, folder))
    return {name: folder for _, name, folder in sorted(runs, key=lambda run: run[:2])}


def _kept_awake_by(folder: StateDir) -> str:
    status = sleep_calls.ask(folder, SleepCall.STATUS, _STATUS_WAIT)
    if not (status and status.is_awake and status.kept_awake_by):
        return ""
    if not status.may_sleep:
        return status.kept_awake_by
    seconds = max(0, time.monotonic() - status.last_used)
    return f"{status.kept_awake_by}, last seen {format_duration(seconds)} ago"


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
