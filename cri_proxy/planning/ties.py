"""What ties a container to its namespace and cluster. Promotion and retention go by it."""

import os
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from warmpod.cri_proxy.planning import environment
from warmpod.cri_proxy.planning.podspec import Json, PodSpec
from warmpod.kube import facts
from warmpod.kube.api import ApiError
from warmpod.lifecycle.plan import CaptureOptions, CapturePlan
from warmpod.linux import atomicfile
from warmpod.snapshot.manifest import Ties
from warmpod.snapshot.volumes import is_ignored

_NAMESPACE, _AUTHORITY, _RESOLVER = "metadata.namespace", "kube-root-ca.crt", "/etc/resolv.conf"


def noted(get: facts.Get, plan: CapturePlan, pod: PodSpec) -> CaptureOptions:
    """It blocks. Whatever the API server does not tell is recorded as unknown."""
    container, namespace = plan.container, plan.container.pod.namespace
    written, cluster, uid = pod.container(container.name), "", ""
    with suppress(ApiError):
        cluster = facts.cluster(get)
        uid = facts.namespace_uid(get, namespace)
    secrets: dict[str, str] = {}
    for name, keys in _secrets(pod, written).items():
        try:
            held = facts.secret(get, namespace, name)
        except ApiError:
            secrets[f"{name}/"] = ""
        else:
            secrets |= {k: v for k, v in held.items() if {"", k.partition("/")[2]} & keys}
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
        ties=Ties(cluster, uid, secrets, namespace=tuple(variables)),
        namespace_files=tuple(path for path in naming if not is_ignored(path, plan.ignore_paths)),
        cluster_files=tuple(authority),
        service_env=environment.service_addresses(container.identity),
    )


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
