"""What a cluster holds now of the things to which a snapshot is tied."""

import base64
import hashlib
import hmac
from collections.abc import Callable
from http import HTTPStatus

from warmpod.api.errors import WarmpodError, printable, quoted
from warmpod.kube.api import Api, ApiError, Json, path_of
from warmpod.kube.objects import Needs, PromotionTarget

# Takes a path. Raises ApiError.
Get = Callable[[str], Json]


def cluster(get: Get) -> str:
    """Tells clusters apart. Every cluster has this Service, and every node may read it."""
    return str(get(path_of("services", "default", "kubernetes"))["metadata"]["uid"])


def namespace_uid(get: Get, name: str) -> str:
    """Empty if the node may not read it."""
    try:
        return str(get(path_of("namespaces", name=name))["metadata"]["uid"])
    except ApiError as error:
        if error.code != HTTPStatus.FORBIDDEN:
            raise
    return ""


def living_namespace(api: Api, name: str) -> str | None:
    """None only if the API server says that it is deleted. Else its uid, or "" if hidden."""
    try:
        try:
            metadata = api.get(path_of("namespaces", name=name))["metadata"]
            return None if metadata.get("deletionTimestamp") else str(metadata["uid"])
        except ApiError as error:
            if error.code != HTTPStatus.FORBIDDEN:
                raise
        # Any node may create events, and a deleted namespace refuses even a dry run of that.
        subject = {"kind": "Pod", "namespace": name, "name": "warmpod"}
        event = {"metadata": {"generateName": "warmpod."}, "involvedObject": subject}
        api.call("POST", f"{path_of('events', name)}?dryRun=All", event)
    except ApiError as error:
        is_missing = error.code == HTTPStatus.NOT_FOUND and f'namespaces "{name}"' in str(error)
        is_ending = error.code == HTTPStatus.FORBIDDEN and "is being terminated" in str(error)
        if is_missing or is_ending:
            return None
        raise
    return ""


def template_hashes(labels: dict[str, str]) -> list[str]:
    """Those of a Deployment, a StatefulSet or DaemonSet, an Argo Rollout, and a Knative Service."""
    names = (
        "pod-template-hash",
        "controller-revision-hash",
        "rollouts-pod-template-hash",
        "serving.knative.dev/revision",
    )
    return [labels[name] for name in names if name in labels]


def is_deleted(get: Get, path: str, uid: str) -> bool:
    """Whether the API server says so of that object. Without the chart, a node may not ask."""
    try:
        metadata = get(path)["metadata"] if path else {"uid": uid}
    except ApiError as error:
        if error.code not in (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN):
            raise
        return error.code == HTTPStatus.NOT_FOUND
    return metadata["uid"] != uid or "deletionTimestamp" in metadata


def secret(get: Get, namespace: str, name: str) -> dict[str, str]:
    """A digest of each value, by SECRET/KEY. Empty if there is no such Secret."""
    try:
        data = get(path_of("secrets", namespace, name)).get("data") or {}
    except ApiError as error:
        if error.code != HTTPStatus.NOT_FOUND or "secrets" not in str(error):
            raise
        return {}
    return {f"{name}/{key}": digest(base64.b64decode(value)) for key, value in data.items()}


def digest(value: bytes) -> str:
    return hashlib.sha256(value).hexdigest()[:32]


def proof(snapshot_id: str, digest: str) -> str:
    """For a request, which others can read. It cannot be looked up in a table of hashes."""
    return hmac.new(snapshot_id.encode(), digest.encode(), "sha256").hexdigest()[:32]


def target(get: Get, needs: Needs, namespace: str, account: str) -> PromotionTarget:
    """`get` has the operator's rights. `account` is empty for the source pod's."""
    account = account or needs.service_account
    try:
        owner = get(path_of("serviceaccounts", namespace, account))["metadata"]["uid"]
        held = [item for name in needs.secrets for item in secret(get, namespace, name).items()]
    except ApiError as error:
        is_missing = error.code == HTTPStatus.NOT_FOUND
        raise WarmpodError(
            f"Namespace {quoted(namespace)} cannot take the snapshot: {printable(str(error))}",
            "Create the namespace and the pod's service account first, or give --service-account."
            * is_missing,
        ) from None
    return PromotionTarget(account, owner, {key: proof(needs.id, digest) for key, digest in held})


def require_right(api: Api, verb: str, resource: str, namespace: str) -> None:
    wanted = {"verb": verb, "resource": resource, "namespace": namespace}
    group = "authorization.k8s.io/v1"
    review = {"apiVersion": group, "kind": "SelfSubjectAccessReview"}
    asked = review | {"spec": {"resourceAttributes": wanted}}
    if not api.call("POST", f"/apis/{group}/selfsubjectaccessreviews", asked)["status"]["allowed"]:
        raise WarmpodError(
            f"{printable(api.kubeconfig or '')} lacks the verb {verb} on the resource {resource}"
            f" in namespace {quoted(namespace)}",
            "Give a kubeconfig that has it with --kubeconfig.",
        )
