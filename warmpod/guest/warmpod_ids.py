"""Gives a restored process new values for the ids that libraries make once for each process."""

from __future__ import annotations

import os
import struct
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from warmpod.guest import warmpod_program as program

    # Each of the source pod's names and addresses, and this pod's.
    Changes = dict[str, str]
else:
    import warmpod_program as program

# What these packages keep of the pod's name is replaced here, so reading it is no finding.
PACKAGES = ("opentelemetry", "sentry_sdk")
_INSTANCE_ID = "service.instance.id"
_SOL_SOCKET, _SO_PEERCRED = 1, 17


def _resource(resource: Any, changes: Changes) -> None:
    # The attributes refuse changes, and providers and spans all refer to this one object.
    values = getattr(resource.attributes, "_dict", resource.attributes)
    for key, value in list(values.items()):
        if key == _INSTANCE_ID and _is_generated(value):
            changes.setdefault(value, str(sys.modules["uuid"].uuid4()))
        if isinstance(value, str) and value in changes:
            values[key] = changes[value]


def _is_generated(value: Any) -> bool:
    is_uuid = isinstance(value, str) and len(value) == 36 and value.count("-") == 4
    return is_uuid and "uuid" in sys.modules and not any(value in v for v in os.environ.values())


def _sentry_client(client: Any, changes: Changes) -> None:
    name = client.options.get("server_name")
    client.options["server_name"] = changes.get(name, name)


def _sentry_scope(scope: Any, _: Changes) -> None:
    if getattr(scope, "_propagation_context", None) is not None:
        scope.set_new_propagation_context()


def _process(process: Any, _: Changes) -> None:
    """psutil knows a process by its start time, which a restore changes."""
    try:
        now = sys.modules["psutil"].Process(process.pid)
    except sys.modules["psutil"].Error:
        return
    for name in ("_create_time", "_ident", "_proc", "_last_proc_cpu_times", "_last_sys_cpu_times"):
        if hasattr(now, name) and not process._gone:
            setattr(process, name, getattr(now, name))


# By module and class: what renews one instance.
_CLASSES: dict[tuple[str, str], Callable[[Any, Changes], None]] = {
    ("opentelemetry.sdk.resources", "Resource"): _resource,
    ("sentry_sdk.client", "_Client"): _sentry_client,
    ("sentry_sdk.scope", "Scope"): _sentry_scope,
    ("psutil", "Process"): _process,
}
# They have `token_generated`, since Jupyter Server 2 and before it.
_JUPYTER = (
    ("jupyter_server.auth.identity", "IdentityProvider"),
    ("jupyter_server.serverapp", "ServerApp"),
    ("notebook.notebookapp", "NotebookApp"),
)


def _classes(names: Any) -> dict[type, Any]:
    found = {getattr(sys.modules.get(module), name, None): (module, name) for module, name in names}
    return {kind: name for kind, name in found.items() if isinstance(kind, type)}


class Ids:
    def __init__(self) -> None:
        self._found: list[tuple[Callable[[Any, Changes], None], Any]] = []
        self.has_generated_token = False

    def find(self) -> None:
        """A walk of the whole heap, so the source pod does it once for all restored pods."""
        renewed, jupyters = _classes(_CLASSES), tuple(_classes(_JUPYTER))
        items = program.instances((*renewed, *jupyters)) if renewed or jupyters else []
        self._found = [
            (_CLASSES[name], item)
            for item in items
            for kind, name in renewed.items()
            if isinstance(item, kind)
        ]
        self.has_generated_token = any(map(_has_generated_token, items)) if jupyters else False

    def renew(self, old: dict[str, str], new: dict[str, str]) -> None:
        changes = _changes(old, new)
        for renew, item in self._found:
            renew(item, changes)
        self._found = []
        object_id: Any = getattr(sys.modules.get("bson.objectid"), "ObjectId", None)
        if object_id:
            # It draws its random part again when it sees another pid, as after a fork.
            object_id._pid, object_id._inc = None, int.from_bytes(os.urandom(3), "big")
        if "uuid" in sys.modules:
            # uuid1 holds the pod's MAC address.
            sys.modules["uuid"]._node = None  # type: ignore[attr-defined]


def _has_generated_token(item: Any) -> bool:
    values = {**getattr(item, "__dict__", {}), **getattr(item, "_trait_values", {})}
    is_generated = values.get("token_generated") or values.get("_token_generated")
    return bool(is_generated and values.get("token"))


def _changes(old: dict[str, str], new: dict[str, str]) -> Changes:
    changes = {}
    for name in sorted(old.keys() & new.keys(), key=lambda name: name == "HOSTNAME"):
        # OTEL_RESOURCE_ATTRIBUTES is a list of KEY=VALUE.
        for before, after in zip(old[name].split(","), new[name].split(",")):
            if before != after:
                changes[before.rpartition("=")[2].strip()] = after.rpartition("=")[2].strip()
    return changes


def keep_socket_owners(owners: dict[int, tuple[int, int]]) -> None:
    """CRIU makes every socket as root, and the kernel cannot change a connection's credentials.

    `owners` has the true user and group of each socket's peer, by the socket's inode.
    """
    kind: Any = getattr(sys.modules.get("socket"), "socket", None)
    # eventlet's class has no such method.
    if not (owners and hasattr(kind, "getsockopt")):
        return
    real = kind.getsockopt

    def getsockopt(line: Any, *arguments: int) -> Any:
        value = real(line, *arguments)
        if arguments[:2] == (_SOL_SOCKET, _SO_PEERCRED) and isinstance(value, bytes):
            owner = owners.get(os.fstat(line.fileno()).st_ino)
            return (value[:4] + struct.pack("II", *owner))[: len(value)] if owner else value
        return value

    kind.getsockopt = getsockopt
