"""What the proxy and the workers read from an OCI spec."""

from typing import Any

Spec = dict[str, Any]


def environment(spec: Spec) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in spec["process"].get("env", []))
    return {name: value for name, _, value in pairs}


def paths(spec: Spec) -> list[str]:
    """The paths of the container's device nodes and mounts, as it sees them."""
    nodes = [device["path"] for device in spec["linux"].get("devices", [])]
    return nodes + [mount["destination"] for mount in spec.get("mounts", [])]


def namespace(spec: Spec, kind: str) -> str | None:
    """The path of a namespace that the container joins, or "" for one of its own."""
    joined = {entry["type"]: entry.get("path", "") for entry in spec["linux"]["namespaces"]}
    path: str | None = joined.get(kind)
    return path
