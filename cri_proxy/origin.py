"""What the kubelet said when it created a container, kept until it starts it."""

import msgspec

from cri_proxy import cri_pb2 as cri
from warmpod.plan import Pod

_POD, _NODE = 0, 2


class Origin(msgspec.Struct, frozen=True, kw_only=True):
    pod: Pod
    name: str
    attempt: int = 0
    # The digest of the image's config, which the kubelet has already resolved.
    image: str = ""
    hostname: str = ""
    sysctls: dict[str, str] = {}
    # The first thing in the request that a restore cannot honour.
    unsupported: str = ""


def pod_of(config: cri.PodSandboxConfig, sandbox: str = "") -> Pod:
    return Pod(config.metadata.namespace, config.metadata.name, config.metadata.uid, sandbox)


def of(request: cri.CreateContainerRequest) -> Origin:
    sandbox, container = request.sandbox_config, request.config
    shared = sandbox.linux.security_context.namespace_options
    has_users = shared.HasField("userns_options") and shared.userns_options.mode == _POD
    obstacles = {
        "hostNetwork": shared.network == _NODE,
        "hostPID": shared.pid == _NODE,
        "hostIPC": shared.ipc == _NODE,
        "shareProcessNamespace": shared.pid == _POD,
        "hostUsers: false": has_users,
        "tty": container.tty,
        "stdin": container.stdin,
    }
    return Origin(
        pod=pod_of(sandbox, request.pod_sandbox_id),
        name=container.metadata.name,
        attempt=container.metadata.attempt,
        image=container.image.image,
        hostname=sandbox.hostname,
        sysctls=dict(sandbox.linux.sysctls),
        unsupported=next((name for name, applies in obstacles.items() if applies), ""),
    )
