"""The two custom resources. configs/chart/files/cluster.yaml defines them, and who may use them."""

import hashlib
from enum import Enum
from typing import Any

import msgspec

from warmpod.kube.api import path_of

API_VERSION = "warmpod.io/v1alpha1"
REPORTS, REQUESTS = "snapshotreports", "snapshotrequests"
# A request that concerns a whole node must be made here, where only administrators have rights.
ADMIN_NAMESPACE = "kube-system"
NODE_LABEL = "warmpod.io/node"


class _Part(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    pass


class Metadata(_Part, frozen=True):
    name: str
    namespace: str
    resource_version: str = ""
    creation_timestamp: str = ""


class Listed(_Part, frozen=True):
    """One node's copy of a snapshot. Times are in seconds since 1970."""

    id: str
    container: str
    state: str
    workload: str = ""
    image: str = ""
    size: int = 0
    created: int = 0
    last_used: int = 0
    restores: int = 0
    name: str = ""
    is_pinned: bool = False
    is_save: bool = False
    # Whether a container that was restored from it, or captured into it, is still running.
    is_in_use: bool = False
    labels: dict[str, str] = {}


class WorkloadStarts(_Part, frozen=True):
    """How one container of a workload has started on one node."""

    workload: str
    container: str
    latest: int = 0
    labels: dict[str, str] = {}
    restored: int = 0
    # The cold starts, by their reason.
    misses: dict[str, int] = {}
    # The latest times to Ready.
    restored_seconds: tuple[float, ...] = ()
    cold_seconds: tuple[float, ...] = ()


class SnapshotReport(_Part, frozen=True):
    """A SnapshotReport: what one node has of one namespace. It is named after the node."""

    metadata: Metadata
    snapshots: tuple[Listed, ...] = ()
    workloads: tuple[WorkloadStarts, ...] = ()


class Needs(_Part, frozen=True):
    """What a namespace must hold to take a snapshot."""

    id: str
    service_account: str
    secrets: tuple[str, ...] = ()


class PromotionTarget(_Part, frozen=True):
    """What it does hold, as the operator has read it."""

    service_account: str
    owner: str
    # A keyed hash of each value, by SECRET/KEY.
    secrets: dict[str, str] = {}


class Action(Enum):
    CAPTURE = "capture"
    SLEEP = "sleep"
    WAKE = "wake"
    REMOVE = "rm"
    # Not a flag of the last, which a node with an earlier release would ignore.
    REMOVE_DRY_RUN = "rm-dry-run"
    INSPECT = "inspect"
    DOCTOR = "doctor"
    PIN = "pin"
    UNPIN = "unpin"
    PULL = "pull"
    NEEDS = "needs"
    PROMOTE = "promote"
    # No node carries this out. It shows that a promotion's author has rights in its target.
    ACCEPT = "accept"


class Order(_Part, frozen=True):
    """The spec of a SnapshotRequest. It concerns only the request's own namespace."""

    node: str
    action: Action
    # Pods, snapshots, workloads as KIND/NAME, or an image.
    names: tuple[str, ...] = ()
    container: str = ""
    name: str = ""
    in_shared_store: bool = False
    # For a promotion: its target namespace. For its acceptance: its source namespace.
    other_namespace: str = ""
    acceptance: str = ""
    target: PromotionTarget | None = None
    image: str = ""
    recipient: str = ""


class Status(_Part, frozen=True):
    # Empty until a node has taken the request.
    phase: str = ""
    result: Any = None
    error: str = ""


class Request(_Part, frozen=True):
    metadata: Metadata
    spec: Order
    status: Status = Status()


RUNNING, DONE = "Running", "Done"


def path(kind: str, namespace: str = "", name: str = "") -> str:
    return path_of(kind, namespace, name, f"apis/{API_VERSION}")


def label_of(node: str) -> str:
    """A node's name can be too long for a label."""
    return hashlib.sha256(node.encode()).hexdigest()[:32]
