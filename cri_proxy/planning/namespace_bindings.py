"""What ties a container to its namespace and cluster. Promotion and retention go by it."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from http import HTTPStatus

import msgspec

from warmpod.cri_proxy.planning import environment
from warmpod.cri_proxy.planning.podspec import PodSpec
from warmpod.kube import facts
from warmpod.kube.api import ApiError, Json
from warmpod.lifecycle.plan import CaptureOptions, CapturePlan
from warmpod.linux import atomicfile
from warmpod.snapshot.manifest import NamespaceBindings
from warmpod.snapshot.volumes import is_ignored

_NAMESPACE, _AUTHORITY, _RESOLVER = "metadata.namespace", "kube-root-ca.crt", "/etc/resolv.conf"


def noted(get: facts.Get, plan: CapturePlan, pod: PodSpec) -> CaptureOptions:
    """It blocks, and raises ApiError."""
    container, namespace = plan.container, plan.container.pod.namespace
    written, cluster, uid = pod.container(container.name), "", ""
    with _or_unknown(plan):
        cluster = facts.cluster(get)
        uid = facts.namespace_uid(get, namespace)
    secrets: dict[str, str] = {}
    for name, keys in _secrets(pod, written).items():
        used = {f"{name}/": ""}
        with _or_unknown(plan):
            held = facts.secret(get, namespace, name)
            used = {k: v for k, v in held.items() if {"", k.partition("/")[2]} & keys}
        secrets |= used
    variables = (
        entry["name"]
        for entry in written.get("env", [])
        if _field(entry.get("valueFrom", {})) == _NAMESPACE
        if entry["name"] not in container.identity
    )
    naming, authority = [], []
    for top, source in _sources(pod, written):
        items = source.get("downwardAPI", {}).get("items", [])
        naming += [f"{top}/{item['path']}" for item in items if _field(item) == _NAMESPACE]
        authority += [f"{top}/ca.crt"] * (source.get("configMap", {}).get("name") == _AUTHORITY)
    for volume in container.volumes:
        if volume.destination == _RESOLVER and volume.is_kubelets:
            with suppress(OSError):
                naming += [_RESOLVER] * (
                    f" {namespace}.svc." in atomicfile.read_text(volume.source)
                )
    return msgspec.structs.replace(
        plan.capture,
        labels=pod.labels,
        ties=NamespaceBindings(cluster, uid, secrets, namespace=tuple(variables)),
        namespace_files=tuple(path for path in naming if not is_ignored(path, plan.ignore_paths)),
        cluster_files=tuple(authority),
        service_env=environment.service_addresses(container.identity),
    )


@contextmanager
def _or_unknown(plan: CapturePlan) -> Iterator[None]:
    """Skip what the node may never read. A save cannot be made later, so it skips any failure."""
    try:
        yield
    except ApiError as error:
        if error.code != HTTPStatus.FORBIDDEN and not plan.save:
            raise


def changed_secret(plan: CapturePlan, pod: PodSpec, variables: Mapping[str, str]) -> str:
    """A Secret whose recorded value is not the one that the running container has, if any."""
    written = pod.container(plan.container.name)
    recorded = plan.capture.ties.secrets if plan.capture.ties else {}
    held = [*_in_variables(written, recorded, variables), *_in_files(plan, pod, written, recorded)]
    changed = (key for key, value in held if recorded.get(key) not in (None, facts.digest(value)))
    return next(changed, "").partition("/")[0]


def _in_variables(
    container: Json, keys: Collection[str], variables: Mapping[str, str]
) -> Iterator[tuple[str, bytes]]:
    """SECRET/KEY, and its value. A later source of a variable overrides an earlier one."""
    origins: dict[str, str] = {}
    for entry in container.get("envFrom", []):
        # The keys of a ConfigMap are not known here, so it may override any.
        origins = origins if "secretRef" in entry else {}
        for key in keys:
            if key.partition("/")[0] == entry.get("secretRef", {}).get("name"):
                origins[entry.get("prefix", "") + key.partition("/")[2]] = key
    for entry in container.get("env", []):
        used = entry.get("valueFrom", {}).get("secretKeyRef")
        origins[entry["name"]] = f"{used['name']}/{used['key']}" if used else ""
    return (
        (key, os.fsencode(variables[name])) for name, key in origins.items() if name in variables
    )


def _in_files(
    plan: CapturePlan, pod: PodSpec, container: Json, keys: Collection[str]
) -> Iterator[tuple[str, bytes]]:
    """The kubelet updates a mounted Secret late, and one with a subPath never."""
    places = {volume.destination: volume.source for volume in plan.container.volumes}
    mounts = container.get("volumeMounts", [])
    parts = {os.path.normpath(mount["mountPath"]): mount.get("subPath", "") for mount in mounts}
    for top, source in _sources(pod, container):
        used = source.get("secret", {})
        name = used.get("secretName") or used.get("name")
        own = [key.partition("/")[2] for key in keys if key.partition("/")[0] == name]
        for item in used.get("items") or [{"key": key, "path": key} for key in own]:
            inner = os.path.relpath(item["path"], parts[top] or ".")
            if top in places and not inner.startswith("../"):
                # An optional key has no file.
                with suppress(OSError):
                    path = os.path.normpath(f"{places[top]}/{inner}")
                    yield f"{name}/{item['key']}", atomicfile.read_bytes(path)


def _field(reference: Json) -> str:
    return str(reference.get("fieldRef", {}).get("fieldPath", ""))


def _sources(pod: PodSpec, container: Json) -> Iterator[tuple[str, Json]]:
    """Each volume of the container and each source of a projected one, with its mount path."""
    for mount in container.get("volumeMounts", []):
        volume = pod.volumes.get(mount["name"], {})
        for source in (volume, *volume.get("projected", {}).get("sources", [])):
            yield os.path.normpath(mount["mountPath"]), source


def _secrets(pod: PodSpec, container: Json) -> dict[str, set[str]]:
    """The keys that it gets of each Secret. "" stands for all."""
    found: dict[str, set[str]] = {}
    for entry in container.get("env", []):
        if used := entry.get("valueFrom", {}).get("secretKeyRef"):
            found.setdefault(used["name"], set()).add(used["key"])
    for entry in container.get("envFrom", []):
        if used := entry.get("secretRef"):
            found.setdefault(used["name"], set()).add("")
    for _, source in _sources(pod, container):
        if used := source.get("secret"):
            keys = {item["key"] for item in used.get("items") or ()} or {""}
            found.setdefault(used.get("secretName") or used["name"], set()).update(keys)
    return found
