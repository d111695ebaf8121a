"""kubectl warmpod ls, inspect, status, rm, pin, unpin and pull."""

import argparse
import functools
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote

import msgspec

from warmpod.api.errors import WarmpodError, first_few, printable, quoted
from warmpod.api.units import format_size
from warmpod.cli import output, workloads
from warmpod.cli.commands import ABOUT_ID, ABOUT_IDS, Commands, add_scope
from warmpod.cli.kubectl.client import AT_ONCE, Client
from warmpod.kube import facts, selectors
from warmpod.kube.api import ApiError
from warmpod.kube.objects import Action, Listed, Order
from warmpod.store import usage

_HEADINGS = (
    *("ID", "WORKLOAD", "REVISION", "CONTAINER", "IMAGE", "SIZE", "NODES", "AGE", "LAST USE"),
    *("RESTORES", "IN USE"),
)
_DONE = {
    Action.REMOVE: "Removed",
    Action.REMOVE_DRY_RUN: "Would remove",
    Action.PIN: "Pinned",
    Action.UNPIN: "Unpinned",
}
# kubectl's short names. A CronJob's snapshots are listed under Job/NAME.
_KINDS = {
    "deploy": "deployment",
    "sts": "statefulset",
    "ds": "daemonset",
    "rs": "replicaset",
    "po": "pod",
    "cj": "job",
    "cronjob": "job",
}
_LATEST = 1 << 33


class Copies(NamedTuple):
    namespace: str
    by_node: dict[str, Listed]

    @property
    def first(self) -> Listed:
        """One that is ready, if any is."""
        return max(self.by_node.values(), key=lambda copy: copy.state == "ready")

    @property
    def first_node(self) -> str:
        return next(node for node, copy in self.by_node.items() if copy is self.first)


def register(commands: Commands) -> None:
    add_scope(commands.add("ls", show_all, "list the nodes' snapshots", "-n prod"), "nAl")
    about = "show a snapshot, and what its restored pods share"
    command = commands.add("inspect", inspect, about, "3f9a1c")
    command.add_argument("id", metavar="ID", help=ABOUT_ID)
    add_scope(command, "n")
    about = "show each workload's hit rate, times to Ready and commonest miss"
    add_scope(commands.add("status", status, about, "-A"), "nAl")
    for action, about in (
        (Action.REMOVE, "remove snapshots from all nodes and the shared store"),
        (Action.PIN, "keep snapshots on their nodes until they are removed by hand"),
        (Action.UNPIN, "let pinned snapshots be removed like any other"),
    ):
        command = commands.add(action.value, functools.partial(change, action), about, "3f9a1c")
        about = f"{ABOUT_IDS}; or a workload, such as deploy/llm"
        command.add_argument("ids", metavar="ID|TYPE/NAME", nargs="*", help=about)
        add_scope(command, "nl")
        command.set_defaults(dry_run=False)
        if action is Action.REMOVE:
            command.add_argument("--dry-run", action="store_true", help="only say what would go")
    about = "have nodes fetch snapshots from the shared store before a pod needs them"
    command = commands.add("pull", pull, about, "-n prod --nodes nvidia.com/gpu.present=true")
    command.add_argument("ids", metavar="ID", nargs="*", help=f"{ABOUT_ID} (default: all)")
    add_scope(command, "n")
    command.add_argument("--node", action="append", default=[], help="this node; may be repeated")
    about = "the nodes with these labels (default: those that have run the namespace's pods)"
    command.add_argument("--nodes", metavar="SELECTOR", help=about)


def scope(client: Client, arguments: argparse.Namespace) -> str:
    return "" if arguments.all_namespaces else client.namespace


def listed(client: Client, namespace: str, selector: str = "") -> list[Copies]:
    """Newest first."""
    matches = selectors.parse(selector)
    groups: dict[tuple[str, str], dict[str, Listed]] = defaultdict(dict)
    for report in client.reports(namespace):
        for copy in filter(lambda copy: matches(copy.labels), report.snapshots):
            groups[report.metadata.namespace, copy.id][report.metadata.name] = copy
    found = (Copies(place, copies) for (place, _), copies in groups.items())
    return sorted(found, key=lambda copies: (copies.namespace, -copies.first.created))


def named(found: list[Copies], word: str, namespace: str) -> Copies:
    word = word.strip().lower()
    hits = [c for c in found if word and (c.first.id.startswith(word) or c.first.name == word)]
    if not hits:
        detail = f"No node has a snapshot {quoted(word)} in namespace {quoted(namespace)}"
        raise WarmpodError(detail, "`kubectl warmpod ls` lists them.")
    if len(hits) > 1:
        ids = first_few([printable(copies.first.id) for copies in hits], 5)
        raise WarmpodError(f"{quoted(word)} could be any of {ids}", "Give more of the id.")
    return hits[0]


def show_all(client: Client, arguments: argparse.Namespace) -> None:
    found = listed(client, scope(client, arguments), arguments.selector)
    if arguments.json:
        output.json(list(map(_fields, found)))
    elif not found:
        print("No snapshots. One is captured when a pod with warmpod.io/snapshot: auto gets ready.")
    else:
        more = ("LABELS",) * arguments.wide
        rows = [("NAMESPACE", *_HEADINGS, *more, "NOTE"), *(_row(c, arguments.wide) for c in found)]
        rows = [row[not arguments.all_namespaces :] for row in rows]
        output.table(rows[1:], rows[0], whole=1 + arguments.all_namespaces)


def _fields(copies: Copies) -> dict[str, Any]:
    first, each = copies.first, copies.by_node.values()
    used = max(copy.last_used for copy in each)
    return {
        "id": first.id,
        "namespace": copies.namespace,
        "workload": first.workload or None,
        "revision": _revision(first) or None,
        "container": first.container,
        "image": first.image or None,
        "state": first.state,
        "bytes": first.size,
        "nodes": sorted(copies.by_node),
        "created": output.timestamp(first.created) if 0 < first.created < _LATEST else None,
        "last_used": output.timestamp(used) if 0 < used < _LATEST else None,
        "restores": sum(copy.restores for copy in each),
        "in_use": any(copy.is_in_use for copy in each),
        "name": first.name or None,
        "pinned": any(copy.is_pinned for copy in each),
        "save": first.is_save,
        "labels": first.labels,
    }


def _revision(copy: Listed) -> str:
    """That of the source pod's template."""
    return next(iter(facts.template_hashes(copy.labels)), "")


def _row(copies: Copies, is_wide: bool) -> tuple[str, ...]:
    first, each, nodes = copies.first, copies.by_node.values(), sorted(copies.by_node)
    labels = ",".join(f"{key}={value}" for key, value in first.labels.items())
    notes = (
        first.name,
        "save" * first.is_save,
        "pinned" * any(c.is_pinned for c in each),
        first.state.removeprefix("ready"),
    )
    cells = (
        *(copies.namespace, first.id, first.workload, _revision(first) or "-"),
        *(first.container, first.image),
        format_size(first.size),
        ",".join(nodes) if is_wide or len(nodes) == 1 else f"{len(nodes)} nodes",
        output.age(first.created, "?"),
        output.age(max(copy.last_used for copy in each), "never"),
        str(sum(copy.restores for copy in each)),
        "yes" if any(copy.is_in_use for copy in each) else "no",
        *[labels] * is_wide,
        ", ".join(filter(None, notes)),
    )
    return tuple(cell if cell.isprintable() else printable(cell) for cell in cells)


def inspect(client: Client, arguments: argparse.Namespace) -> None:
    copies = named(listed(client, client.namespace), arguments.id, client.namespace)
    order = Order(copies.first_node, Action.INSPECT, (copies.first.id,))
    fields, text = client.ask(client.namespace, order)
    output.json(msgspec.json.decode(fields)) if arguments.json else print(text)


def summaries(client: Client, namespace: str, selector: str) -> list[usage.Summary]:
    matches = selectors.parse(selector)
    return usage.summaries(
        (report.metadata.namespace, starts)
        for report in client.reports(namespace)
        for starts in report.workloads
        if matches(starts.labels)
    )


def status(client: Client, arguments: argparse.Namespace) -> None:
    found = summaries(client, scope(client, arguments), arguments.selector)
    if arguments.json:
        output.json({"workloads": found})
    elif found:
        workloads.show(found, arguments.wide)
    else:
        print("No pod with warmpod.io/snapshot has started there.")


def change(action: Action, client: Client, arguments: argparse.Namespace) -> None:
    is_for_all = not (arguments.ids or arguments.selector.strip())
    if is_for_all and not arguments.namespace:
        raise WarmpodError("No snapshot is named", "Give an ID, or -n or -l for all that match.")
    found = listed(client, namespace := client.namespace, arguments.selector)
    workloads = [_workload(word) for word in arguments.ids if "/" in word]
    chosen = [named(found, word, namespace) for word in arguments.ids if "/" not in word]
    chosen += [copies for copies in found if copies.first.workload.lower() in workloads]
    by_node: dict[str, list[str]] = defaultdict(list)
    for copies in chosen if arguments.ids else found:
        for node in copies.by_node:
            by_node[node] += [] if is_for_all else [copies.first.id]
    # The shared store may have some that no node lists. It knows nothing of a selector.
    if action is Action.REMOVE and (is_for_all or (workloads and not arguments.selector)):
        by_node[next(iter(by_node), "") or _any_node(client)] += workloads
    action = Action.REMOVE_DRY_RUN if arguments.dry_run else action
    orders = [
        Order(node, action, tuple(ids), in_shared_store=not (is_for_all and index))
        for index, (node, ids) in enumerate(by_node.items())
    ]
    _on_each(client, orders, _DONE[action], arguments.json)


def _workload(word: str) -> str:
    """From any of kubectl's forms, such as deployments.apps/llm. It need not exist any more."""
    kind, _, name = word.strip().lower().partition("/")
    kind = kind.partition(".")[0]
    kind = kind if kind in _KINDS else kind.removesuffix("s")
    return f"{_KINDS.get(kind, kind)}/{name}"


def _any_node(client: Client) -> str:
    """One that runs warmpod."""
    for namespace in (client.namespace, ""):
        # Few users may read the reports of other namespaces.
        with suppress(ApiError):
            for report in client.reports(namespace):
                return report.metadata.name
    raise WarmpodError(
        f"No node reports on namespace {quoted(client.namespace)}, so none was asked, and the"
        " shared store may still have its snapshots",
        f"Start an annotated pod there and try again, or on a node run `warmpod rm"
        f" --shared --namespace {printable(client.namespace)}`.",
    )


def pull(client: Client, arguments: argparse.Namespace) -> None:
    nodes = list(arguments.node)
    if arguments.nodes is not None:
        found = client.get(f"/api/v1/nodes?labelSelector={quote(arguments.nodes)}")["items"]
        nodes += [node["metadata"]["name"] for node in found]
    elif not nodes:
        nodes = [report.metadata.name for report in client.reports(client.namespace)]
    if not nodes:
        raise WarmpodError("There is no node to warm", "Give --node, or --nodes with their labels.")
    orders = [Order(node, Action.PULL, tuple(arguments.ids)) for node in dict.fromkeys(nodes)]
    _on_each(client, orders, "Pulled", arguments.json)


def _on_each(client: Client, orders: list[Order], verb: str, as_json: bool) -> None:
    """A node that fails does not stop the others."""
    nodes: dict[str, set[str]] = defaultdict(set)
    with ThreadPoolExecutor(AT_ONCE) as threads:
        answers = [threads.submit(client.ask, client.namespace, order) for order in orders]
    failures = [error for answer in answers if (error := answer.exception())]
    for order, answer in zip(orders, answers, strict=True):
        for name in () if answer.exception() else answer.result()[0]:
            nodes[printable(name)].add(order.node)
    if as_json:
        output.json([{"id": name, "nodes": sorted(places)} for name, places in nodes.items()])
    else:
        for name, places in nodes.items():
            print(f"{verb} {name} on {first_few(sorted(places), 5)}")
        if not (nodes or failures):
            print("No snapshot matches")
    for failure in failures[1:]:
        print(f"kubectl warmpod: {failure}", file=sys.stderr)
    if failures:
        raise failures[0]
