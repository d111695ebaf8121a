"""Tell a container's volumes apart by where the kubelet and containerd keep them."""

import glob
import os
import re
import stat
from typing import Any, NamedTuple

from warmpod.cri_proxy.planning.environment import OWN_FIELDS
from warmpod.cri_proxy.planning.podspec import PodSpec
from warmpod.lifecycle.plan import Container
from warmpod.linux import atomicfile
from warmpod.snapshot.volumes import Volume, VolumeKind, is_ignored

_PLUGINS = {
    "empty-dir": VolumeKind.EMPTY_DIR,
    "configmap": VolumeKind.CONFIG,
    "secret": VolumeKind.CONFIG,
    "projected": VolumeKind.CONFIG,
    "downward-api": VolumeKind.CONFIG,
}
# The clouds' own libraries read these tokens again whenever they renew their credentials.
_CLOUD_AUDIENCES = ("sts.amazonaws.com", "pods.eks.amazonaws.com", "api://AzureADTokenExchange")
_CERTIFICATE_FILES = {"credentialBundlePath", "keyPath", "certificateChainPath"}
_OWN_FILES = {*OWN_FIELDS, "metadata.labels", "metadata.annotations"}


class Config(NamedTuple):
    # For the key, by path in the container. A file that is the pod's own is here as its recipe.
    files: dict[str, bytes]
    per_pod: tuple[str, ...]
    tokens: tuple[str, ...]
    # The tokens that a program might keep, and the files that name the pod.
    expiring: tuple[str, ...]
    naming: tuple[str, ...]
    # The kubelet writes a new folder for each update, even for one that undoes the last.
    versions: tuple[str, ...]


def volumes(spec: dict[str, Any], container: Container, skip: frozenset[str]) -> tuple[Volume, ...]:
    found = {}
    for mount in spec.get("mounts", []):
        options, destination = set(mount.get("options", [])), mount["destination"]
        if (mount.get("type") == "bind" or options & {"bind", "rbind"}) and destination not in skip:
            kind, name = _kind(mount["source"], container)
            if destination == "/dev/shm" and kind is not VolumeKind.PERSISTENT:
                kind = VolumeKind.SHM
            found[destination] = Volume(destination, mount["source"], kind, "ro" in options, name)
    return tuple(found.values())


def _kind(source: str, container: Container) -> tuple[VolumeKind, str]:
    pod, marker, rest = source.partition(f"/{container.pod.uid}/")
    if not marker:
        if f"/sandboxes/{container.pod.sandbox}/" in source:
            return VolumeKind.PER_POD, ""
        # containerd makes one of these for each VOLUME line of the image.
        is_anonymous = f"/containers/{container.id}/volumes/" in source
        return VolumeKind.EMPTY_DIR if is_anonymous else VolumeKind.PERSISTENT, ""
    if part := re.match(r"volume-subpaths/([^/]+)/", rest):
        whole = glob.glob(f"volumes/*/{glob.escape(part[1])}", root_dir=pod + marker)
        rest = whole[0] if whole else "volumes/"
    if plugin := re.match(r"volumes/kubernetes\.io~([^/]+)/([^/]+)", rest):
        return _PLUGINS.get(plugin[1], VolumeKind.PERSISTENT), plugin[2]
    is_kubelets = rest == "etc-hosts" or rest.startswith("containers/")
    return VolumeKind.PER_POD if is_kubelets else VolumeKind.PERSISTENT, ""


def config(container: Container, pod: PodSpec | None, ignored: tuple[str, ...]) -> Config:
    files, per_pod, tokens, expiring, naming, versions = {}, [], [], [], [], set()
    mounts = pod.container(container.name).get("volumeMounts", []) if pod else []
    subpaths = {os.path.normpath(m["mountPath"]): m.get("subPath", "") for m in mounts}
    for volume in container.volumes:
        if volume.kind is not VolumeKind.CONFIG:
            continue
        recipes = _recipes(pod.volumes.get(volume.name, {})) if pod else {"token": "token"}
        subpath = subpaths.get(os.path.normpath(volume.destination), "")
        version = _current(volume.source)
        for relative, content in _read(version).items():
            path = volume.inside(relative)
            if recipe := recipes.get(os.path.normpath(os.path.join(subpath, relative))):
                per_pod.append(path)
                tokens += [path] if recipe.startswith("token") else []
                is_kept = recipe.startswith("token") and not recipe.endswith(_CLOUD_AUDIENCES)
                expiring += [path] if is_kept else []
                naming += [path] if recipe in OWN_FIELDS else []
            if not is_ignored(path, ignored):
                files[path] = recipe.encode() if recipe else content
                versions |= set() if recipe else {version}
    return Config(files, *map(tuple, (per_pod, tokens, expiring, naming, sorted(versions))))


def _recipes(volume: dict[str, Any]) -> dict[str, str]:
    recipes = {}
    for source in (volume, *volume.get("projected", {}).get("sources", [])):
        if token := source.get("serviceAccountToken"):
            recipes[os.path.normpath(token["path"])] = f"token for {token.get('audience', '')}"
        certificate = source.get("podCertificate", {})
        for field in certificate.keys() & _CERTIFICATE_FILES:
            # Like a token, it names one pod, and it expires.
            recipe = f"token: {field} from {certificate['signerName']}, {certificate['keyType']}"
            recipes[os.path.normpath(certificate[field])] = recipe
        for item in source.get("downwardAPI", {}).get("items", []):
            if (field := item.get("fieldRef", {}).get("fieldPath")) in _OWN_FILES:
                recipes[os.path.normpath(item["path"])] = field
    return recipes


def _current(source: str) -> str:
    """One version of all the files, even while the kubelet swaps in the next."""
    current = os.path.join(source, "..data")
    return os.path.realpath(current) if os.path.islink(current) else source


def _read(top: str) -> dict[str, bytes]:
    """Pods cannot write to these volumes, and the API server limits their size."""
    if not os.path.isdir(top):
        return {".": _content(top)}
    return {
        os.path.relpath(os.path.join(folder, name), top): _content(os.path.join(folder, name))
        for folder, _, names in os.walk(top)
        for name in names
    }


def _content(path: str) -> bytes:
    mode = os.lstat(path).st_mode
    return b"%o:" % mode + (atomicfile.read_bytes(path) if stat.S_ISREG(mode) else b"")
