"""Which later pod takes a pod's place, and whether a stop means that one will."""

from http import HTTPStatus

from warmpod.api import address
from warmpod.api.annotations import PREFIX, Annotations
from warmpod.api.errors import SnapshotError, printable
from warmpod.api.events import Reason
from warmpod.api.settings import Settings
from warmpod.cri_proxy.planning.create_record import JOB_INDEX, CreateRecord
from warmpod.cri_proxy.planning.podspec import PodSpec
from warmpod.kube import facts
from warmpod.kube.api import ApiError, Json
from warmpod.lifecycle.plan import Lineage
from warmpod.snapshot import fingerprint

# Seconds that the kubelet may take to pass a deletion on.
_NOTICE = 15
_OWNERS = {"StatefulSet": "apis/apps/v1", "Job": "apis/batch/v1"}
PARALLEL_JOB = "no pod of a parallel Job takes the place of a particular other one"


def obstacle(pod: PodSpec, name: str, kind: str) -> str:
    """`kind` is that of the pod's controller, or empty for a bare pod."""
    if kind not in ("", *_OWNERS):
        return (
            f"no pod of a {printable(kind)} takes the place of a particular other one, so"
            f" {PREFIX}resume needs a StatefulSet, a Job or a bare pod"
        )
    if pod.is_static and any(each.can_kill for each in pod.schedules(name)):
        return (
            "the API server does not show whether a static pod is stopped for a failed probe;"
            " remove its liveness and startup probes"
        )
    if "httpGet" in _pre_stop(pod, name):
        return (
            "its HTTP preStop hook would begin the program's shutdown before a save could be"
            " made; make that request from an exec hook"
        )
    return ""


def of(settings: Settings, record: CreateRecord, request: Annotations, pod: PodSpec) -> Lineage:
    """Raises SnapshotError."""
    owner, shared = pod.controller_reference, settings.store.shared
    kind = owner.get("kind", "")
    if problem := obstacle(pod, record.name, pod.controller.partition("/")[0]):
        raise SnapshotError(Reason.UNSUPPORTED, problem)
    if shared and address.store(shared).kind is address.StoreKind.REGISTRY:
        detail = "a registry cannot let only one pod claim a save; use a bucket or a folder"
        raise SnapshotError(Reason.NODE_NOT_SET_UP, detail)
    parts = {
        "namespace": record.pod.namespace,
        "account": pod.require_owner().uid,
        "owner": owner.get("uid", ""),
        "member": pod.annotations.get(JOB_INDEX, "") if kind == "Job" else record.pod.name,
        "container": record.name,
    }
    # A node may read these, and cannot list them. The scale of a StatefulSet has no template.
    path = f"/{_OWNERS.get(kind)}/namespaces/{record.pod.namespace}/{kind.lower()}s"
    part = "status" if kind == "Job" else "scale"
    return Lineage(
        digest=fingerprint.digest(parts),
        owner_path=f"{path}/{owner['name']}/{part}" if kind else "",
        owner_uid=owner.get("uid", ""),
        save_every=request.save_every,
        pod_created=pod.created,
        notice=_NOTICE + _pre_stop(pod, record.name).get("sleep", {}).get("seconds", 0),
    )


def is_of_unindexed_job(pod: PodSpec) -> bool:
    return pod.controller.startswith("Job/") and JOB_INDEX not in pod.annotations


def require_serial(get: facts.Get, lineage: Lineage) -> None:
    """Without an index, the pods of a Job can be told apart only if they run one at a time."""
    try:
        if get(lineage.owner_path)["spec"].get("parallelism", 1) <= 1:
            return
        cause = PARALLEL_JOB
    except ApiError as error:
        if error.code != HTTPStatus.FORBIDDEN:
            raise
        cause = "without the chart's cluster.yaml, a node cannot see how many pods a Job runs"
    raise SnapshotError(Reason.UNSUPPORTED, f"{cause}; set completionMode: Indexed")


def is_disrupted(pod: Json | None, node: Json | None, can_fail_probes: bool) -> bool:
    """Whether the kubelet stops a container because its pod must go. CRI does not say.

    The other cause is a probe that has failed. `pod` is None if it is gone.
    """
    if pod is None or not can_fail_probes or pod["metadata"].get("deletionTimestamp"):
        return True
    # For an eviction or a shutdown, the kubelet marks the node first and the pod afterwards.
    conditions = node["status"].get("conditions", []) if node else []
    return any(
        found["status"] == "True"
        if found["type"].endswith("Pressure")
        else found["status"] != "True"
        for found in conditions
        if found["type"] == "Ready" or found["type"].endswith("Pressure")
    )


def _pre_stop(pod: PodSpec, name: str) -> Json:
    hook: Json = pod.container(name).get("lifecycle", {}).get("preStop", {})
    return hook
