"""Reads the directory of a container that a release with node state format 1 started.

That format had one kind of plan, flat settings, and marker files in place of a state record.
"""

import os
from typing import Any

import msgspec

from warmpod.api.settings import Settings
from warmpod.lifecycle.plan import CapturePlan, Fingerprint, Plan, RestorePlan
from warmpod.lifecycle.state import ContainerState, Phase, Undo
from warmpod.linux import atomicfile

_UNDO_MARKERS = {"paused": Undo.THAW, "prepared": Undo.HOOKS}


def settings(stored: dict[str, Any]) -> Settings:
    return Settings().changed(**stored)


def plan(old: dict[str, Any]) -> dict[str, Any]:
    kind = "restore" if old.get("restore") else "capture" if old.get("capture") else "cold"
    fields = {name: old[name] for name in Fingerprint.__struct_fields__ if name in old}
    return old | {
        "kind": kind,
        "settings": msgspec.to_builtins(settings(old["settings"])),
        "container": old["container"] | {"health_check": old["container"].get("probation")},
        "driver": (old.get("host") or {}).get("driver", ""),
        "liveness": old["watch"],
        "fingerprint": {"portable_key": {}} | fields if old.get("workload") else None,
        "snapshot": old.get("restore"),
    }


def state(directory: str, planned: Plan) -> ContainerState:
    """That release reported each outcome itself, and its captures end when its proxy does."""
    present = set(os.listdir(directory))
    snapshot, restored_at, phase = "", 0.0, Phase.RUNNING
    if isinstance(planned, RestorePlan):
        snapshot = planned.snapshot
        if "restored" in present:
            restored_at = os.path.getmtime(os.path.join(directory, "restored"))
        elif "outcome.json" not in present:
            phase = Phase.RESTORING
    elif isinstance(planned, CapturePlan) and "captured" in present:
        snapshot = atomicfile.read_text(os.path.join(directory, "captured"))
    return ContainerState(
        phase=phase if "launch.json" in present else Phase.PLANNED,
        undo=frozenset(undo for name, undo in _UNDO_MARKERS.items() if name in present),
        snapshot=snapshot,
        restored_at=restored_at,
        is_released="released" in present,
        is_killed="killed" in present,
    )
