"""What NVIDIA's runtime adds to a container. It does so on `create`, and not on `restore`."""

import os
from typing import Any

import msgspec

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.gpu import toolkit
from warmpod.lifecycle.state_dir import StateDir
from warmpod.linux import atomicfile

_LEGACY_HOOKS = ("nvidia-container-runtime-hook", "nvidia-container-toolkit")


def edited(runtime: str, spec: dict[str, Any], folder: StateDir) -> dict[str, Any]:
    """Asking the runtime keeps to the node's own rules on which GPUs a pod may name."""
    os.makedirs(folder.injected, mode=0o700, exist_ok=True)
    atomicfile.write(folder.injected_spec, spec)
    toolkit.edit(runtime, folder.injected)
    found: dict[str, Any] = msgspec.json.decode(atomicfile.read_bytes(folder.injected_spec))
    return found


def require_visible_edits(spec: dict[str, Any], asks_for_gpus: bool) -> None:
    """The legacy hook grants GPUs and makes mounts that runc never hears of."""
    hooks = (spec.get("hooks") or {}).get("prestart") or []
    if asks_for_gpus and any(os.path.basename(hook["path"]) in _LEGACY_HOOKS for hook in hooks):
        raise SnapshotError(
            Reason.GPU_UNSUPPORTED,
            "NVIDIA's runtime is in legacy mode; install its toolkit 1.18 or later, and set"
            ' mode = "auto" or "cdi" in its config.toml',
        )
