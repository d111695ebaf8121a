"""What both the proxy and the shim read from an OCI spec."""

from typing import Any


def environment(spec: dict[str, Any]) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in spec["process"].get("env", []))
    return {name: value for name, _, value in pairs}
