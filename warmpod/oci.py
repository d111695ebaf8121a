"""What both the proxy and the shim read from an OCI spec."""

from typing import Any


def environment(spec: dict[str, Any]) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in spec["process"].get("env", []))
    return {name: value for name, _, value in pairs}


def paths(spec: dict[str, Any]) -> list[str]:
    """Of its device nodes and mounts, in the container."""
    nodes = [device["path"] for device in spec["linux"].get("devices", [])]
    return nodes + [mount["destination"] for mount in spec.get("mounts", [])]
