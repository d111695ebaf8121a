"""The process that carries out one SnapshotRequest. It touches only that request's namespace."""

import io
import signal
from contextlib import redirect_stdout

import msgspec

from warmpod.api import address
from warmpod.api.errors import WarmpodError, as_snapshot_error, quoted
from warmpod.api.settings import Settings
from warmpod.cli import capture, doctor, promote, snapshots, transfer
from warmpod.cli.promote import PromotionResult
from warmpod.kube import objects
from warmpod.kube.api import Api, ApiError
from warmpod.kube.objects import DONE, REQUESTS, Action, Order, PromotionTarget, Request, Status
from warmpod.lifecycle import sleep_calls
from warmpod.lifecycle.channel import to_parent
from warmpod.linux import syscalls
from warmpod.snapshot.manifest import Manifest
from warmpod.store import index, local
from warmpod.store.local import Store
from warmpod.transfer import promotion
from warmpod.transfer.artifact import Artifact
from warmpod.transfer.shared import SharedStore


def carry_out(settings: Settings, namespace: str, order: Order) -> PromotionResult:
    first = order.names[0] if order.names else ""
    match order.action:
        case Action.CAPTURE:
            pod = f"{namespace}/{first}"
            outcome, found = capture.take(settings, pod, order.container, order.name)
            return snapshots.summary(found), f"{outcome.message()}\n{capture.advice(found)}"
        case Action.SLEEP | Action.WAKE:
            call, pod = sleep_calls.SleepCall(order.action.value), f"{namespace}/{first}"
            phases = sleep_calls.for_pod(settings, pod, call)
            state = "asleep" if order.action is Action.SLEEP else "awake"
            return {"pod": pod, "phases": phases}, f"Pod {pod} is {state}."
        case Action.INSPECT:
            return _inspect(settings, namespace, first)
        case Action.DOCTOR:
            return _doctor(settings, namespace), ""
        case Action.REMOVE | Action.REMOVE_DRY_RUN | Action.PIN | Action.UNPIN:
            return _change(settings, namespace, order), ""
        case Action.PULL:
            return _pull(settings, namespace, order.names), ""
        case Action.NEEDS | Action.PROMOTE:
            return _promote(settings, namespace, order, first)
    raise WarmpodError(f"A node does not carry out the action {order.action.value}")


def _inspect(settings: Settings, namespace: str, word: str) -> PromotionResult:
    found = Store(settings.store_dir).get(word, namespace)
    with redirect_stdout(io.StringIO()) as text:
        snapshots.show_details(found)
    # As text, because the API server drops null fields.
    return msgspec.json.encode(snapshots.inspected(found)).decode(), text.getvalue()


def _doctor(settings: Settings, namespace: str) -> object:
    from warmpod.installer.doctor import checklist

    if namespace != objects.ADMIN_NAMESPACE:
        raise WarmpodError(f"A node is examined only for a request in {objects.ADMIN_NAMESPACE}")
    return doctor.examine(checklist.everything(settings, None))


def _change(settings: Settings, namespace: str, order: Order) -> list[str]:
    """Without `order.names`, it is for all of the namespace's snapshots."""
    own = Store(settings.store_dir).find(namespace)
    found = [s for s in own if _is_named(s.id, s.manifest, order)]
    is_removal = order.action in (Action.REMOVE, Action.REMOVE_DRY_RUN)
    in_store = []
    # First, or a pod could fetch it again.
    if is_removal and order.in_shared_store and settings.store.shared:
        shared = SharedStore(settings)
        in_store = _in_shared_store(shared, namespace, order)
        if order.action is Action.REMOVE:
            for name in in_store:
                shared.remove(name)
    if order.action is Action.REMOVE:
        for snapshot in found:
            snapshots.discard(settings, snapshot)
    elif not is_removal:
        for snapshot in found:
            local.pin(snapshot, order.action is Action.PIN)
    return [*(snapshot.id for snapshot in found), *in_store]


def _in_shared_store(shared: SharedStore, namespace: str, order: Order) -> list[str]:
    are_ids = order.names and not any("/" in name for name in order.names)
    named = ((i, shared.descriptor(i)) for i in order.names if i in shared.ids(i[:12]))
    return [
        name
        for name, entry in (named if are_ids else shared.descriptors())
        if isinstance(entry, Artifact) and entry.manifest.namespace == namespace
        if _is_named(name, entry.manifest, order) and shared.is_ours(entry.manifest)
    ]


def _is_named(snapshot_id: str, manifest: Manifest | None, order: Order) -> bool:
    """By its whole id, or by its workload in lower case."""
    workload = index.workload_of(manifest).lower() if manifest else None
    return not order.names or snapshot_id in order.names or workload in order.names


def _pull(settings: Settings, namespace: str, words: tuple[str, ...]) -> list[str]:
    shared, wanted = SharedStore(settings), []
    for word in words:
        found = shared.resolve(word, namespace)
        if not (found and found.manifest.namespace == namespace and shared.is_ours(found.manifest)):
            raise WarmpodError(f"The shared store has no snapshot {quoted(word)} of this namespace")
        wanted.append(found)
    wanted = wanted or transfer.all_of(shared, namespace)
    return [shared.fetch(found, _unwatched, manual=True).id for found in wanted]


def _promote(settings: Settings, namespace: str, order: Order, word: str) -> PromotionResult:
    is_arriving = address.is_image(word)
    for text in filter(None, (word * is_arriving, order.image)):
        image = transfer.image_of(text)
        if not address.is_allowed(image, settings.store.registries, settings.store.shared):
            raise WarmpodError(
                f"The node may not call the registry {quoted(image.address.place)}",
                "List it under store.registries in the node's config.",
            )
    source = promote.find(settings, word, namespace)
    to = namespace if is_arriving else order.other_namespace
    if order.action is Action.NEEDS:
        return promotion.needs(source, to), ""
    if order.image:
        return promote.send(settings, source, to, order.image, order.recipient, _unwatched)
    target = order.target if is_arriving else _accepted(settings, namespace, order, source.id)
    if target is None:
        raise WarmpodError("The request does not say what its target holds")
    return promote.accept(settings, source, to, target, _unwatched)


def _accepted(
    settings: Settings, namespace: str, order: Order, snapshot_id: str
) -> PromotionTarget | None:
    """The request shows rights in its own namespace. Another must show them in the target."""
    path = objects.path(REQUESTS, order.other_namespace, order.acceptance)
    wanted = Action.ACCEPT, order.node, namespace, (snapshot_id,)
    try:
        spec = msgspec.convert(Api(settings).get(path), Request).spec
        if (spec.action, spec.node, spec.other_namespace, spec.names) == wanted:
            return spec.target
    except (ApiError, ValueError):
        pass
    raise WarmpodError(
        f"Namespace {quoted(order.other_namespace)} has not accepted snapshot {snapshot_id}",
        f"A promotion needs the verb create on the resource {REQUESTS} in both namespaces.",
    )


def _unwatched(_done: int, _total: int) -> None:
    pass


def main() -> None:
    syscalls.signal_when_parent_dies(signal.SIGKILL)
    channel = to_parent(tuple[Settings, Request])
    settings, request = channel.receive()
    try:
        channel.send(Status(DONE, carry_out(settings, request.metadata.namespace, request.spec)))
    except WarmpodError as error:
        channel.send(Status(DONE, error=str(error)))
    except OSError as error:
        channel.send(Status(DONE, error=str(as_snapshot_error(error))))


if __name__ == "__main__":
    main()
