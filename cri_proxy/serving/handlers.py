"""Route an annotated pod to warmpod's copy of the runtime handler that it asked for."""

import os
from collections.abc import Iterable
from typing import Any

import msgspec

from warmpod.api import annotations
from warmpod.api.errors import SnapshotError, quoted
from warmpod.api.events import Reason
from warmpod.api.settings import Settings
from warmpod.cri_proxy import cri_pb2 as cri
from warmpod.cri_proxy.forward import RUNTIME, Rewrite

OURS = "warmpod"


def is_ours(handler: str) -> bool:
    return handler == OURS or handler.startswith(f"{OURS}-")


def routed(asked: str, status: cri.StatusResponse, settings: Settings) -> str:
    """The name of warmpod's copy of a handler. Raises unless the copy wraps the same runtime."""
    if is_ours(asked):
        return asked
    name = f"{OURS}-{asked}" if asked else OURS
    runtimes = configured(status)
    original = runtimes.get(asked)
    if name not in runtimes or not original:
        raise _not_set_up(f"containerd has no runtime handler {quoted(name)}")
    ours, theirs = (runtime.get("options") or {} for runtime in (runtimes[name], original))
    runtime = theirs.get("BinaryName") or "runc"
    wrapper = settings.wrapper_for(runtime)
    if wrapper not in map(settings.wrapper_for, settings.runtimes):
        raise _not_set_up(f"{quoted(runtime)} is not among the runtimes in warmpod's config")
    if ours.get("BinaryName") != wrapper:
        raise _not_set_up(f"containerd's handler {quoted(name)} needs BinaryName = {wrapper}")
    for setting, one, other in (
        ("SystemdCgroup", ours.get("SystemdCgroup"), theirs.get("SystemdCgroup")),
        ("runtime_type", runtimes[name].get("runtimeType"), original.get("runtimeType")),
    ):
        if (one or None) != (other or None):
            raise _not_set_up(f"containerd's handler {quoted(name)} has another {setting}")
    if not os.access(wrapper, os.X_OK):
        raise _not_set_up(f"{wrapper} is missing, or on a filesystem mounted noexec")
    # containerd asks a runtime what it can do only once, and refuses pods that need more.
    features = {handler.name: handler.features for handler in status.runtime_handlers}
    if features.get(name) != features.get(asked):
        raise _not_set_up(f"containerd was started before {wrapper} existed, and needs a restart")
    return name


def runtime_of(handler: str, status: cri.StatusResponse, settings: Settings) -> str:
    """The program that one of our handlers wraps."""
    options = configured(status).get(handler, {}).get("options") or {}
    wrapped = {settings.wrapper_for(runtime): runtime for runtime in settings.runtimes}
    return wrapped.get(options.get("BinaryName", ""), "")


def configured(status: cri.StatusResponse) -> dict[str, Any]:
    """The handlers of the running containerd, by name. "" is its default handler."""
    config = msgspec.json.decode(status.info.get("config", "{}")).get("containerd", {})
    found = config.get("runtimes") or {}
    return {"": found.get(config.get("defaultRuntimeName"), {}), **found}


def _not_set_up(detail: str) -> SnapshotError:
    return SnapshotError(Reason.NODE_NOT_SET_UP, detail)


def _reporting_originals(kind: Any, sandboxes: Any) -> Rewrite:
    def rewrite(data: bytes) -> bytes:
        if OURS.encode() not in data:
            return data
        reply = kind.FromString(data)
        return reply.SerializeToString() if _rename(sandboxes(reply)) else data

    return rewrite


def _rename(sandboxes: Iterable[Any]) -> bool:
    routed = [
        sandbox
        for sandbox in sandboxes
        if is_ours(sandbox.runtime_handler) and annotations.are_present(sandbox.annotations)
    ]
    for sandbox in routed:
        sandbox.runtime_handler = sandbox.runtime_handler[len(OURS) + 1 :]
    return bool(routed)


_IN_LIST = _reporting_originals(cri.ListPodSandboxResponse, lambda reply: reply.items)
REWRITES = {
    f"{RUNTIME}PodSandboxStatus": _reporting_originals(
        cri.PodSandboxStatusResponse, lambda reply: [reply.status]
    ),
    f"{RUNTIME}ListPodSandbox": _IN_LIST,
    f"{RUNTIME}StreamPodSandboxes": _IN_LIST,
    f"{RUNTIME}GetContainerEvents": _reporting_originals(
        cri.ContainerEventResponse, lambda reply: [reply.pod_sandbox_status]
    ),
}
