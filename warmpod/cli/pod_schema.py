"""The types of the fields that the rules read. On a node, the API server has checked them."""

import re
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from warmpod.api.errors import printable
from warmpod.cli.manifests import YamlPath, misspelling


class _Header(Struct):
    name: str
    value: str


class _Target(Struct, rename="camel"):
    port: int | str
    host: str = ""
    path: str = ""
    scheme: Annotated[str, Meta(pattern="^HTTPS?$")] = "HTTP"
    service: str = ""
    http_headers: list[_Header] = []


class _Exec(Struct):
    command: list[str] = []


class _Action(Struct, rename="camel"):
    exec: _Exec | None = None
    http_get: _Target | None = None
    tcp_socket: _Target | None = None
    grpc: _Target | None = None
    sleep: dict[str, int] = {}
    initial_delay_seconds: int = 0
    period_seconds: int = 0
    timeout_seconds: int = 0
    success_threshold: int = 0
    failure_threshold: int = 0


class _Lifecycle(Struct, rename="camel"):
    post_start: _Action | None = None
    pre_stop: _Action | None = None


class _Port(Struct, rename="camel"):
    container_port: int
    name: str = ""


class _Source(Struct, rename="camel"):
    field_ref: dict[str, str] = {}


class _Variable(Struct, rename="camel"):
    name: str
    value: str = ""
    value_from: _Source | None = None


class _Resources(Struct):
    limits: dict[str, Any] = {}


class _Container(Struct, rename="camel"):
    name: str
    command: list[str] = []
    args: list[str] = []
    env: list[_Variable] = []
    ports: list[_Port] = []
    resources: _Resources | None = None
    volume_mounts: list[dict[str, Any]] = []
    security_context: dict[str, Any] = {}
    lifecycle: _Lifecycle | None = None
    readiness_probe: _Action | None = None
    startup_probe: _Action | None = None
    liveness_probe: _Action | None = None


class _Volume(Struct):
    name: str


class _Spec(Struct, rename="camel"):
    containers: Annotated[list[_Container], Meta(min_length=1)]
    host_network: bool = False
    host_pid: bool = msgspec.field(default=False, name="hostPID")
    host_ipc: bool = msgspec.field(default=False, name="hostIPC")
    share_process_namespace: bool = False
    init_containers: list[_Container] = []
    volumes: list[_Volume] = []
    security_context: dict[str, Any] = {}


class _Metadata(Struct):
    annotations: dict[str, Any] = {}


class _Pod(Struct):
    spec: _Spec
    metadata: _Metadata | None = None


def problem(pod: dict[str, Any]) -> tuple[YamlPath, str] | None:
    """The first field that Kubernetes would refuse for its type or its spelling, and why."""
    try:
        return next(_misspelt(pod, msgspec.convert(pod, _Pod), ()), None)
    except msgspec.ValidationError as error:
        what, _, place = str(error).partition(" - at `$")
        path = tuple(int(w) if w.isdigit() else w for w in re.findall(r"\w+", place))
        return path, printable(f"{place.strip('.`') or 'the pod'}: {what[0].lower()}{what[1:]}")


def _misspelt(written: Any, parsed: object, path: YamlPath) -> Iterator[tuple[YamlPath, str]]:
    if isinstance(parsed, list):
        for index, item in enumerate(parsed):
            yield from _misspelt(written[index], item, (*path, index))
    elif isinstance(parsed, Struct):
        fields = dict(zip(parsed.__struct_encode_fields__, parsed.__struct_fields__, strict=True))
        for name, value in written.items():
            if name in fields:
                yield from _misspelt(value, getattr(parsed, fields[name]), (*path, name))
            elif meant := misspelling(name, fields):
                yield (*path, name), printable(f"{name} must be written {meant}")
