"""Make the installer's edits again, after something else has rewritten the node's configs."""

import os
import time
from contextlib import suppress
from typing import NamedTuple

import msgspec

from warmpod.api import config
from warmpod.api.errors import WarmpodError, printable
from warmpod.cri_proxy.clients import kube
from warmpod.installer import cri, edits, health, layout, proposal, record, rollout, systemd, units
from warmpod.installer.edits import Role
from warmpod.installer.proposal import Proposal
from warmpod.installer.record import Record
from warmpod.kube.api import Api, ApiError
from warmpod.linux import atomicfile
from warmpod.shim.starting import wrapper
from warmpod.snapshot import checksums

# Holds a digest of the edits that have failed. They are not tried again until the node reboots.
_FAILED = "/run/warmpod-reconcile.failed"
# A tool writes its files one after another, and then restarts containerd.
_SETTLING = 2
_ROUNDS = 3


class Drift(NamedTuple):
    wanted: Proposal
    is_running: bool

    def __str__(self) -> str:
        paths = sorted(printable(edit.path) for edit in self.wanted.edits)
        return ", ".join(paths)


def drift(earlier: Record) -> Drift:
    """It uses the last config that was installed, and never applies the operator's later edits."""
    node, good = layout.from_units(), edits.read(proposal.LAST_GOOD)
    settings = config.parse(good or b"", proposal.LAST_GOOD)
    request = proposal.InstallOptions(earlier.config_path, good, settings, is_partial=True)
    whole = proposal.to_install(request, node, layout.is_modern(node), earlier)
    has_pending_edits = edits.read(earlier.config_path) != good

    def is_due(path: str, role: Role) -> bool:
        is_config = path == proposal.LAST_GOOD or (role is Role.SETTINGS and not has_pending_edits)
        return is_config or role in (Role.CONTAINERD, Role.KUBELET)

    files = {path: file for path, file in earlier.files.items() if not is_due(path, file.role)}
    files |= {path: file for path, file in whole.record.files.items() if is_due(path, file.role)}
    wanted = whole._replace(
        edits=[edit for edit in whole.edits if is_due(edit.path, edit.role)],
        record=msgspec.structs.replace(whole.record, files=files),
    )
    names = (node.containerd_unit, node.kubelet_unit)
    return Drift(wanted, all(systemd.unit(name).is_active for name in names))


def write_files(earlier: Record) -> str:
    """For just before containerd or the kubelet starts. Returns the files that had drifted."""
    found = drift(earlier)
    if not found.wanted.edits or edits.read(_FAILED) == _digest(found):
        return ""
    record.save(found.wanted.record)
    wrapper.install(found.wanted.settings)
    rollout.apply(found.wanted.edits)
    if any(edit.path == proposal.LAST_GOOD for edit in found.wanted.edits):
        systemd.control("try-restart", "--no-block", units.SERVICE)
    return str(found)


def run(step: rollout.ShowStep, timeout: float) -> list[str]:
    """Restarts what must be, and takes it all back if the node is not healthy afterwards."""
    mended = []
    for _ in range(_ROUNDS):
        if (earlier := record.load()) is None or not _has_drifted(drift(earlier)):
            break
        time.sleep(_SETTLING)
        if not _has_drifted(found := drift(earlier)):
            break
        if edits.read(_FAILED) == _digest(found):
            raise WarmpodError(
                f"Mending {found or 'containerd'} has failed before", "Run `warmpod install`."
            )
        try:
            rollout.Install(found.wanted, earlier, step, timeout).run()
        except WarmpodError as error:
            atomicfile.write_bytes(_FAILED, _digest(found))
            _tell(found, "NodeNotReconciled", str(error), True)
            raise
        mended.append(str(found) or "containerd's handlers")
        _tell(found, "NodeReconciled", f"warmpod's settings were missing from {mended[-1]}.", False)
    return mended


def _has_drifted(found: Drift) -> bool:
    """A service that is not running gets the edits when it starts."""
    if not found.is_running:
        return False
    try:
        cri.version(found.wanted.settings.containerd)
    except WarmpodError:
        return bool(found.wanted.edits)
    try:
        health.require_handlers(found.wanted.settings, found.wanted.handlers)
    except WarmpodError:
        return True
    return bool(found.wanted.edits)


def _digest(found: Drift) -> bytes:
    changes = [(os.fsencode(edit.path), edit.after) for edit in found.wanted.edits]
    return checksums.of_bytes(msgspec.msgpack.encode(changes)).encode()


def _tell(found: Drift, reason: str, message: str, is_warning: bool) -> None:
    with suppress(ApiError):
        name = (api := Api(found.wanted.settings)).node_name()
        subject = {"kind": "Node", "name": name, "uid": name}
        kube.post_event(api, subject, reason, message, is_warning, time.time_ns())
