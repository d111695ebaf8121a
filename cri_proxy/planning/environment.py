"""Split a container's variables into those that make the workload and those that name a pod."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from warmpod.gpu.devices import VISIBLE_DEVICES

# Other labels and annotations can choose what the program loads, so they stay in the key.
OWN_FIELDS = {
    "metadata.name",
    "metadata.uid",
    "metadata.labels['statefulset.kubernetes.io/pod-name']",
    "spec.nodeName",
    "status.hostIP",
    "status.hostIPs",
    "status.podIP",
    "status.podIPs",
}
_MAX_HOSTNAME = 63
_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")
_LINK_SUFFIX = (
    r"_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT(_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?)?)"
)


class Split(NamedTuple):
    # For the key. A variable that names the pod is here as its recipe.
    workload: dict[str, str]
    identity: dict[str, str]
    downward: tuple[str, ...]


def split(
    variables: Mapping[str, str],
    declared: list[dict[str, Any]] | None,
    own_values: Mapping[str, str],
    ignored: tuple[str, ...],
    has_gpu: bool,
) -> Split:
    """`declared` is the spec's env list. Without it, `own_values` (value -> field) give hints."""
    recipes = _guessed(variables, own_values) if declared is None else _recipes(declared)
    written = {entry["name"] for entry in declared or []}
    automatic = {"HOSTNAME", *_service_links(variables)} - written
    if has_gpu:
        automatic.add(VISIBLE_DEVICES)
    left_out = automatic | {name for name in variables if _matches(name, ignored)}
    workload = {
        name: f"from {recipes[name]}" if name in recipes else f"is {value}"
        for name, value in variables.items()
        if name not in left_out
    }
    identity = {name: variables[name] for name in variables if name in left_out or name in recipes}
    return Split(workload, identity, tuple(sorted(recipes)))


def command(
    arguments: list[str], written: list[str], parts: Split, ignored: tuple[str, ...]
) -> list[str]:
    """The arguments for the key. `written` is the spec's command and args, which end the list."""
    result = list(arguments)
    for index, text in enumerate(written, start=len(arguments) - len(written)):
        if any(name in parts.downward or _matches(name, ignored) for name in _references(text)):
            result[index] = text
    return result


def own_variables(declared: list[dict[str, Any]], ignored: tuple[str, ...]) -> list[str]:
    """The declared variables that name the pod, other than the ignored ones."""
    return [name for name in _recipes(declared) if not _matches(name, ignored)]


def used_in(text: str, names: list[str]) -> list[str]:
    """Those of the variables that the kubelet would fill in."""
    return [name for name in _references(text) if name in names]


def naming(
    parts: Split, pod_name: str, is_member: bool, ignored: tuple[str, ...]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The variables whose value no later pod has, and those whose value one may have again."""
    unique = ["metadata.uid", "status.podIP"]
    hostname = parts.identity.get("HOSTNAME", pod_name)
    # An indexed Job's pods have a hostname that recurs, and a name that does not.
    if not (is_member and hostname == pod_name):
        unique.append("metadata.name")
    recipes = {name: parts.workload.get(name, "") for name in parts.downward}
    if "HOSTNAME" in parts.identity:
        # The kubelet cuts a long name short. Any other hostname was chosen in the spec.
        is_name = hostname == pod_name[:_MAX_HOSTNAME].rstrip("-.")
        recipes.setdefault("HOSTNAME", "metadata.name" if is_name else "spec.hostname")
    names = [name for name in recipes if not _matches(name, ignored)]
    own = tuple(name for name in names if any(field in recipes[name] for field in unique))
    return own, tuple(name for name in names if name not in own)


def service_addresses(variables: Mapping[str, str]) -> tuple[str, ...]:
    """The variables that give the address of one of the namespace's Services."""
    names = (name for name in _service_links(variables) if not name.startswith("KUBERNETES_"))
    return tuple(sorted(name for name in names if set(variables[name]) & set(".:")))


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _references(text: str) -> list[str]:
    return [name for name in _REFERENCE.findall(text) if name]


def _recipes(declared: list[dict[str, Any]]) -> dict[str, str]:
    recipes: dict[str, str] = {}
    for entry in declared:
        field = entry.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
        value = entry.get("value", "")
        if field in OWN_FIELDS:
            recipes[entry["name"]] = field
        elif used := [recipes[name] for name in _references(value) if name in recipes]:
            recipes[entry["name"]] = repr((value, used))
        else:
            recipes.pop(entry["name"], None)
    return recipes


def _guessed(variables: Mapping[str, str], own_values: Mapping[str, str]) -> dict[str, str]:
    found = {name: own_values[value] for name, value in variables.items() if value in own_values}
    found.pop("HOSTNAME", None)
    return found


def _service_links(variables: Mapping[str, str]) -> set[str]:
    """Known by the whole set that the kubelet makes for a Service, never by one name alone."""
    hosts = (name for name in variables if name.endswith("_SERVICE_HOST"))
    services = {
        service
        for service in (name.removesuffix("_SERVICE_HOST") for name in hosts)
        if f"{service}_SERVICE_PORT" in variables and "://" in variables.get(f"{service}_PORT", "")
    }
    return {
        name
        for name in variables
        for cut in re.finditer(r"_(?=SERVICE_|PORT)", name)
        if name[: cut.start()] in services and re.fullmatch(_LINK_SUFFIX, name[cut.start() :])
    }
