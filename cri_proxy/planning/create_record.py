"""What the kubelet said when it created a container, kept until it starts it."""

import msgspec

from warmpod.api.events import Outcome
from warmpod.cri_proxy import cri_pb2 as cri
from warmpod.lifecycle.plan import Lineage, Pod

_POD, _NODE = 0, 2
# A LeaderWorkerSet is made of StatefulSets, and a JobSet of indexed Jobs.
_MEMBER_LABELS = ("statefulset.kubernetes.io/pod-name", "training.kubeflow.org/replica-index")
JOB_INDEX = "batch.kubernetes.io/job-completion-index"


class CreateRecord(msgspec.Struct, frozen=True, kw_only=True):
    pod: Pod
    name: str
    attempt: int = 0
    # The digest of the image's config, which the kubelet has already resolved.
    image: str = ""
    sysctls: dict[str, str] = {}
    # What the request asks for that a restore cannot honour.
    unsupported: str = ""
    # From a file or a URL of the kubelet's, and not from the API server.
    is_static: bool = False
    # Which member of a set the pod is. Empty if the pods of its workload are interchangeable.
    member: str = ""
    has_host_ipc: bool = False
    # For a container with warmpod.io/resume: whether it has taken its place in its lineage, and
    # the id of the save that it got by that. Otherwise, why it could not.
    lineage: Lineage | None = None
    has_claimed: bool = False
    save: str = ""
    resume_failure: Outcome | None = None


def pod_of(config: cri.PodSandboxConfig, sandbox: str = "") -> Pod:
    return Pod(config.metadata.namespace, config.metadata.name, config.metadata.uid, sandbox)


def member(sandbox: cri.PodSandboxConfig) -> str:
    name = sandbox.metadata.name
    if JOB_INDEX in sandbox.annotations:
        # Each attempt at one index has its own suffix.
        return f"{sandbox.labels.get('job-name', name)}-{sandbox.annotations[JOB_INDEX]}"
    return name if any(label in sandbox.labels for label in _MEMBER_LABELS) else ""


def obstacle(sandbox: cri.PodSandboxConfig) -> str:
    shared = sandbox.linux.security_context.namespace_options
    has_users = shared.HasField("userns_options") and shared.userns_options.mode == _POD
    obstacles = {
        "hostNetwork": shared.network == _NODE,
        "hostPID": shared.pid == _NODE,
        "shareProcessNamespace": shared.pid == _POD,
        "hostUsers: false": has_users,
    }
    return " and ".join(name for name, applies in obstacles.items() if applies)


def of(request: cri.CreateContainerRequest) -> CreateRecord:
    sandbox, container = request.sandbox_config, request.config
    is_interactive = container.tty or container.stdin
    return CreateRecord(
        pod=pod_of(sandbox, request.pod_sandbox_id),
        name=container.metadata.name,
        attempt=container.metadata.attempt,
        image=container.image.image,
        sysctls=dict(sandbox.linux.sysctls),
        unsupported=obstacle(sandbox) or ("stdin or tty" if is_interactive else ""),
        is_static=sandbox.annotations.get("kubernetes.io/config.source") != "api",
        member=member(sandbox),
        has_host_ipc=sandbox.linux.security_context.namespace_options.ipc == _NODE,
    )
