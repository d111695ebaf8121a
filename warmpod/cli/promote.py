"""warmpod promote."""

import argparse
import os
from typing import Any

from warmpod.api import address
from warmpod.api.errors import WarmpodError, printable
from warmpod.api.settings import Settings
from warmpod.cli import output, promote_flags
from warmpod.cli.commands import Commands
from warmpod.cli.snapshots import summary
from warmpod.cli.transfer import image_of
from warmpod.kube import facts
from warmpod.kube.api import Api, ApiError
from warmpod.kube.objects import PromotionTarget
from warmpod.store.local import Store
from warmpod.transfer import promotion
from warmpod.transfer.promotion import Source
from warmpod.transfer.resumable import OnProgress

# The fields for --json, and the text without it.
PromotionResult = tuple[Any, str]


def register(commands: Commands) -> None:
    about = "your own credentials (default: $KUBECONFIG, or ~/.kube/config)"
    promote_flags.add(commands, run).add_argument("--kubeconfig", metavar="FILE", help=about)


def run(settings: Settings, arguments: argparse.Namespace) -> None:
    promote_flags.check(arguments)
    namespace, word = arguments.to_namespace, arguments.source
    source = find(settings, word, namespace if address.is_image(word) else arguments.namespace)
    needs = promotion.needs(source, namespace)
    # Whoever may create pods in a namespace can have its snapshots restored already.
    places = [source.manifest.namespace] * (not address.is_image(word))
    api = _as_operator(settings, arguments.kubeconfig)
    try:
        for place in places + [namespace] * (not arguments.image):
            facts.require_right(api, "create", "pods", place)
    except ApiError as error:
        raise WarmpodError(f"Your rights cannot be checked: {printable(str(error))}") from None
    with output.progress("Promoting", has_bar=True) as advance:
        if arguments.image:
            done = send(settings, source, namespace, arguments.image, arguments.recipient, advance)
        else:
            target = facts.target(api.get, needs, namespace, arguments.service_account)
            done = accept(settings, source, namespace, target, advance)
    output.json(done[0]) if arguments.json else print(done[1])


def find(settings: Settings, word: str, namespace: str) -> Source:
    """`namespace` is the one that has the snapshot, or for which the image was signed."""
    if address.is_image(word):
        return promotion.in_registry(settings, image_of(word), namespace)
    return promotion.on_node(Store(settings.store_dir).get(word, namespace))


def accept(
    settings: Settings,
    source: Source,
    namespace: str,
    target: PromotionTarget,
    progress: OnProgress,
) -> PromotionResult:
    made = promotion.accept(settings, source, namespace, target, progress)
    place = "in the shared store" if settings.store.shared else "on one node: no store is shared"
    text = f"Promoted snapshot {source.id} to namespace {namespace} as {made.id}. It is {place}."
    return summary(made), text


def send(
    settings: Settings,
    source: Source,
    namespace: str,
    to: str,
    recipient: str,
    progress: OnProgress,
) -> PromotionResult:
    image, recipient = image_of(to), promote_flags.recipient(recipient)
    if ":" in image.version:
        raise WarmpodError("A digest is not known before a push", "Give the image a tag.")
    sent = promotion.send(settings, source, namespace, image, recipient, progress)
    fields = {"id": source.id, "to": str(image), "bytes": sent.size, "encrypted": bool(recipient)}
    return fields | {"namespace": namespace}, (
        f"Wrote snapshot {source.id} to {image}, signed and {'NOT ' * (not recipient)}encrypted."
        f" In the other cluster, run:\n  kubectl warmpod promote {image} --to-namespace {namespace}"
    )


def _as_operator(settings: Settings, given: str | None) -> Api:
    listed = filter(os.path.exists, os.environ.get("KUBECONFIG", "").split(os.pathsep))
    path = os.path.abspath(given or next(listed, os.path.expanduser("~/.kube/config")))
    if not os.path.exists(path):
        raise WarmpodError(
            f"A promotion needs your own rights in the cluster, and there is no {printable(path)}",
            "Give --kubeconfig, or use `kubectl warmpod promote`.",
        )
    return Api(settings.changed(kubernetes_kubeconfig=path))
