"""kubectl warmpod explain, capture, sleep, wake and check."""

import argparse
import functools
import os
from contextlib import suppress
from typing import Any

import msgspec

from warmpod.api.annotations import CONDITION, PREFIX, are_present
from warmpod.api.errors import WarmpodError, printable, quoted
from warmpod.cli import output
from warmpod.cli.commands import Commands, add_scope
from warmpod.cli.kubectl.client import Client
from warmpod.cli.kubectl.snapshots import scope
from warmpod.kube.api import ApiError, Json, path_of
from warmpod.kube.objects import Action, Order

_ABOUT = "a pod, or TYPE/NAME of a Deployment or another object that selects pods"
_WORKLOADS = "deployments,statefulsets,daemonsets"
_EVENT_FIELDS = (("time", "lastTimestamp"), ("event", "reason"), ("message", "message"))


def register(commands: Commands) -> None:
    command = commands.add(
        "explain", explain, "say why pods were or were not restored", "deploy/llm"
    )
    command.add_argument("name", metavar="POD|TYPE/NAME", nargs="?", default="", help=_ABOUT)
    add_scope(command, "nAl")
    for action, about in (
        (Action.CAPTURE, "take a snapshot of a running pod; it may hold request data"),
        (Action.SLEEP, "put pods to sleep once their requests in flight have ended"),
        (Action.WAKE, "wake sleeping pods"),
    ):
        command = commands.add(action.value, functools.partial(act, action), about, "llm-7d4b")
        command.add_argument("name", metavar="POD|TYPE/NAME", nargs="?", default="", help=_ABOUT)
        add_scope(command, "nl")
        command.set_defaults(container="", snapshot_name="")
        if action is Action.CAPTURE:
            command.add_argument("-c", "--container", help="needed if it has several")
            about = "what warmpod.io/from can call it"
            command.add_argument("--name", dest="snapshot_name", metavar="NAME", help=about)
    about = "list what would keep the pods of manifests or live workloads from restoring"
    command = commands.add("check", check, about, "deploy/llm")
    about = "a file, - for standard input, or an object (default: the namespace's workloads)"
    command.add_argument("names", metavar="FILE|TYPE/NAME", nargs="*", help=about)
    command.add_argument("-f", "--filename", action="append", default=[], help="a file")
    add_scope(command, "nAl")


def _get(client: Client, namespace: str, what: str, selector: str = "") -> bytes:
    where = f"--namespace={namespace}" if namespace else "--all-namespaces"
    return client.run("get", where, f"--selector={selector}", "--output=json", "--", what)


def _pods(client: Client, arguments: argparse.Namespace) -> list[Json]:
    name, namespace, selector = arguments.name.strip(), scope(client, arguments), arguments.selector
    if name:
        found = _named(client, namespace, name)
        if found["kind"] == "Pod":
            return [found]
        namespace = found["metadata"]["namespace"]
        selector = ",".join(filter(None, (_selector(found), selector)))
    pods = msgspec.json.decode(_get(client, namespace, "pods", selector))["items"]
    return [pod for pod in pods if name or _is_annotated(pod)]


def _named(client: Client, namespace: str, name: str) -> Json:
    """A bare name is a pod's, or else a Deployment's. NAMESPACE/POD works as it does on a node."""
    kind, _, rest = name.rpartition("/")
    tries = [(namespace, name), (kind, f"pod/{rest}")]
    tries = tries if kind else [(namespace, f"pod/{name}"), (namespace, f"deployment/{name}")]
    try:
        return msgspec.json.decode(_get(client, *tries[0]), type=Json)
    except ApiError:
        with suppress(ApiError):
            return msgspec.json.decode(_get(client, *tries[1]), type=Json)
        raise


def _selector(workload: Json) -> str:
    written = workload.get("spec", {}).get("selector") or {}
    terms = [f"{key}={value}" for key, value in written.get("matchLabels", {}).items()]
    for term in written.get("matchExpressions", []):
        key, values = term["key"], ",".join(term.get("values", []))
        forms = {"Exists": key, "DoesNotExist": f"!{key}"}
        terms.append(forms.get(term["operator"], f"{key} {term['operator'].lower()} ({values})"))
    if not terms:
        raise WarmpodError(f"A {printable(workload['kind'])} selects no pods", "Name one of them.")
    return ",".join(terms)


def _is_annotated(pod: Json) -> bool:
    return are_present(pod["metadata"].get("annotations", {}))


def explain(client: Client, arguments: argparse.Namespace) -> None:
    pods = _pods(client, arguments)
    events: dict[str, list[Json]] = {}
    for namespace in {pod["metadata"]["namespace"] for pod in pods}:
        # The condition says enough to someone who may not read events.
        with suppress(ApiError):
            ours = client.get(f"{path_of('events', namespace)}?fieldSelector=source=warmpod")
            for event in sorted(ours["items"], key=lambda event: event["metadata"]["name"]):
                events.setdefault(event["involvedObject"].get("uid", ""), []).append(event)
    stories = [_story(pod, events.get(pod["metadata"]["uid"], [])) for pod in pods]
    if arguments.json:
        output.json(stories)
        return
    for story in stories:
        verdict = {True: "restored", False: "not restored", None: "nothing yet"}[story["restored"]]
        print(f"Pod {story['pod']} on {story['node'] or 'no node'}: {verdict}")
        print(f"  {printable(story['message'], 1200)}")
        for event in story["outcomes"]:
            if arguments.wide or event["message"] not in story["message"]:
                print(f"  {printable(' '.join(event.values()), 1200)}")
    if not stories:
        print("No pod matches.")


def _story(pod: Json, events: list[Json]) -> dict[str, Any]:
    conditions = pod["status"].get("conditions", [])
    found: Json = next((each for each in conditions if each["type"] == CONDITION), {})
    silence = (
        "Its container has not started yet, or warmpod is not installed on its node."
        if _is_annotated(pod)
        else f"It lacks the annotation {PREFIX}snapshot, which belongs in the pod's template."
    )
    return {
        "pod": f"{pod['metadata']['namespace']}/{pod['metadata']['name']}",
        "uid": pod["metadata"]["uid"],
        "node": pod["spec"].get("nodeName"),
        "restored": found["status"] == "True" if found else None,
        "reason": found.get("reason"),
        "message": found.get("message", silence),
        "outcomes": [
            {name: event.get(field) or "" for name, field in _EVENT_FIELDS} for event in events
        ],
    }


def act(action: Action, client: Client, arguments: argparse.Namespace) -> None:
    if not (arguments.name or arguments.selector):
        raise WarmpodError("No pod is named", "Give a pod, TYPE/NAME or -l.")
    pods = [pod for pod in _pods(client, arguments) if pod["status"].get("phase") == "Running"]
    if not pods:
        raise WarmpodError(f"No running pod matches {quoted(arguments.name or arguments.selector)}")
    results = []
    for pod in pods[:1] if action is Action.CAPTURE else pods:
        about = pod["spec"]["nodeName"], action, (pod["metadata"]["name"],)
        order = Order(*about, arguments.container, arguments.snapshot_name)
        fields, text = client.ask(pod["metadata"]["namespace"], order)
        results.append(fields)
        if not arguments.json:
            print(text)
    if arguments.json:
        output.json(results[0] if action is Action.CAPTURE else results)


def check(client: Client, arguments: argparse.Namespace) -> None:
    # Imported here, so that the other commands do not load the planner.
    from warmpod.cli import check

    def review(name: str) -> list[Any]:
        if name == "-" or name in arguments.filename or os.path.exists(name):
            return check.in_file(name)
        try:
            data = _get(client, scope(client, arguments), name, arguments.selector)
        except ApiError as error:
            detail = f"{quoted(name)} is no file, and kubectl says: {printable(str(error))}"
            raise WarmpodError(detail) from None
        return check.in_text(data, "<cluster>")

    names = [*arguments.filename, *arguments.names] or [_WORKLOADS]
    check.report([functools.partial(review, name) for name in names], arguments.json)
