"""What in a pod's spec rules a snapshot out. The planner and `warmpod check` share these rules."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from warmpod.api.annotations import Annotations
from warmpod.api.errors import SnapshotError, printable
from warmpod.api.events import Reason
from warmpod.cri_proxy.planning import environment
from warmpod.cri_proxy.planning.podspec import PodSpec

SpecPath = tuple[str | int, ...]

NO_READY_SIGNAL = "nothing tells when the container is ready"
# The fields that put a container into a namespace that a restore cannot join, and their value.
_SHARING = {"hostNetwork": True, "hostPID": True, "shareProcessNamespace": True, "hostUsers": False}
_MIG = re.compile(r"nvidia\.com/mig-")


class Blocker(NamedTuple):
    what: str
    fix: str = ""
    # The field to change, from the pod's `spec`.
    path: SpecPath = ()
    reason: Reason = Reason.UNSUPPORTED


def using(thing: str, fix: str = "", path: SpecPath = ()) -> Blocker:
    return Blocker(f"the pod uses {thing}", fix, path)


def of_pod(pod: PodSpec, request: Annotations) -> list[Blocker]:
    """Those of the pod itself, and of each container that the annotations mean."""
    try:
        names = pod.chosen(request)
    except SnapshotError as failure:
        return [Blocker(failure.detail, "Correct it.", (), failure.reason), *_shared(pod)]
    found = (blocker for name in names for blocker in of_container(pod, name, request))
    return list(dict.fromkeys(found))


def of_container(pod: PodSpec, name: str, request: Annotations) -> list[Blocker]:
    found = [*_shared(pod), *_own(pod, name, request), *_http_hooks(pod, name)]
    if pod.ready_signal(name, request).probe is None:
        fix = "Add a readiness probe, declare its port, or set warmpod.io/ready."
        path = ("containers", pod.names.index(name))
        found.append(Blocker(NO_READY_SIGNAL, fix, path, Reason.NO_READY_SIGNAL))
    return found


def refusal(blockers: Iterable[Blocker]) -> SnapshotError | None:
    """One error that lists them all. Without a ready signal a container can still be restored."""
    found = list(blockers)
    reasons = [blocker.reason for blocker in found if blocker.reason is not Reason.NO_READY_SIGNAL]
    detail = "; ".join(dict.fromkeys(blocker.what for blocker in found))
    return SnapshotError(reasons[0], detail) if reasons else None


def _shared(pod: PodSpec) -> Iterator[Blocker]:
    for field, value in _SHARING.items():
        if pod.spec.get(field) is value:
            yield using(field if value else f"{field}: false", "Remove it.", (field,))
    if pod.spec.get("securityContext", {}).get("seLinuxOptions"):
        yield using("seLinuxOptions", "Remove them.", ("securityContext", "seLinuxOptions"))


def _own(pod: PodSpec, name: str, request: Annotations) -> Iterator[Blocker]:
    own, here = pod.container(name), ("containers", pod.names.index(name))
    for field in ("stdin", "tty"):
        if own.get(field):
            yield using(field, "Remove it.", (*here, field))
    if own.get("securityContext", {}).get("seLinuxOptions"):
        yield using("seLinuxOptions", "Remove them.", (*here, "securityContext", "seLinuxOptions"))
    for resource in filter(_MIG.match, own.get("resources", {}).get("limits", {})):
        what, limit = "the pod asks for a MIG slice", (*here, "resources", "limits", resource)
        yield Blocker(what, "Give it a whole GPU.", limit, Reason.GPU_UNSUPPORTED)
    # CRIU would restore the mount without its link to the node.
    for index, mount in enumerate(own.get("volumeMounts", [])):
        if mount.get("mountPropagation") == "Bidirectional":
            path = (*here, "volumeMounts", index, "mountPropagation")
            yield using("mountPropagation: Bidirectional", "Use HostToContainer.", path)
    variables = environment.own_variables(own.get("env", []), request.ignore_env)
    for field in ("command", "args"):
        for index, word in enumerate(own.get(field, [])):
            for variable in environment.used_in(word, variables):
                what = (
                    f"the command line holds $({printable(variable)}), and a restored pod would"
                    " keep the source pod's value; if that is harmless, list it in"
                    " warmpod.io/ignore-env"
                )
                yield Blocker(what, "", (*here, field, index))


def _http_hooks(pod: PodSpec, name: str) -> Iterator[Blocker]:
    """The hooks of the containers before this one are over by the time that its gate closes."""
    for index in range(pod.names.index(name), len(pod.names)):
        hook = pod.spec["containers"][index].get("lifecycle", {}).get("postStart", {})
        if "httpGet" in hook and not hook["httpGet"].get("host"):
            yield using(
                "an HTTP postStart hook, which could not reach a source pod",
                "Make the request from an exec hook.",
                ("containers", index, "lifecycle", "postStart"),
            )
