"""kubectl warmpod promote."""

import argparse
from typing import Any

import msgspec

from warmpod.api import address
from warmpod.cli import output, promote_flags
from warmpod.cli.commands import Commands
from warmpod.cli.kubectl import nodes, snapshots
from warmpod.cli.kubectl.client import Client
from warmpod.kube import facts
from warmpod.kube.objects import Action, Needs, Order

replace = msgspec.structs.replace


def register(commands: Commands) -> None:
    about = "the node that does it (default: one that has the snapshot, or any with warmpod)"
    promote_flags.add(commands, run).add_argument("--node", default="", help=about)


def run(client: Client, arguments: argparse.Namespace) -> None:
    promote_flags.check(arguments)
    with output.progress("Promoting"):
        fields, text = _promote(client, arguments)
    output.json(fields) if arguments.json else print(text)


def _promote(client: Client, arguments: argparse.Namespace) -> tuple[Any, str]:
    word, to = arguments.source, arguments.to_namespace
    if is_arriving := address.is_image(word):
        namespace, node = to, arguments.node or _some_node(client, to)
    else:
        namespace = client.namespace
        copies = snapshots.named(snapshots.listed(client, namespace), word, namespace)
        word = copies.first.id
        node = arguments.node or copies.first_node
    order = Order(node, Action.PROMOTE, (word,), other_namespace=to)
    if arguments.image:
        recipient = promote_flags.recipient(arguments.recipient)
        return client.ask(namespace, replace(order, image=arguments.image, recipient=recipient))
    needs = msgspec.convert(client.ask(namespace, replace(order, action=Action.NEEDS))[0], Needs)
    target = facts.target(client.get, needs, to, arguments.service_account)
    if is_arriving:
        return client.ask(to, replace(order, target=target))
    acceptance = replace(order, action=Action.ACCEPT, other_namespace=namespace, target=target)
    with client.request(to, acceptance, is_for_node=False) as name:
        return client.ask(namespace, replace(order, acceptance=name))


def _some_node(client: Client, namespace: str) -> str:
    if reports := client.reports(namespace):
        return reports[0].metadata.name
    return nodes.ready(client)[0]
