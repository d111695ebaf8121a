"""warmpod sleep and warmpod wake."""

import argparse
import functools

from warmpod.api.settings import Settings
from warmpod.cli import output
from warmpod.cli.commands import Commands, add_scope, pod_of
from warmpod.lifecycle import sleep_calls
from warmpod.lifecycle.sleep_calls import SleepCall


def register(commands: Commands) -> None:
    for call, about in (
        (SleepCall.SLEEP, "put a pod to sleep once its requests in flight have ended"),
        (SleepCall.WAKE, "wake a sleeping pod"),
    ):
        command = commands.add(call.value, functools.partial(run, call), about, "prod/llm-7d4b")
        command.add_argument("pod", metavar="NAMESPACE/POD", help="the pod")
        add_scope(command, "n")


def run(call: SleepCall, settings: Settings, arguments: argparse.Namespace) -> None:
    phases = sleep_calls.for_pod(settings, pod := pod_of(arguments), call)
    if arguments.json:
        output.json({"pod": pod, "phases": phases})
        return
    state = "asleep" if call is SleepCall.SLEEP else "awake"
    for container in phases:
        print(f"Container {container} of {pod} is {state}.")
