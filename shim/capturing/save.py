"""What a save adds to a capture on demand."""

import math
import os
import time
from collections.abc import Iterable
from contextlib import suppress

from msgspec.structs import replace

from warmpod.api.errors import SnapshotError
from warmpod.api.events import Reason
from warmpod.api.units import format_duration, format_size
from warmpod.gpu import room
from warmpod.lifecycle.plan import CapturePlan
from warmpod.linux import cgroups, syscalls, trees
from warmpod.shim.fs import changes
from warmpod.shim.fs.overlay import Overlay
from warmpod.snapshot import hazards
from warmpod.snapshot.manifest import SAVE_FORMAT, Manifest, Save
from warmpod.snapshot.ondisk import Snapshot
from warmpod.store.local import Store

# Seconds that any save takes, and bytes a second that a small node dumps and packs.
_FIXED, _DUMP_RATE, _PACK_RATE = 3, 1e9, 500e6
# The grace period that an event asks for is this many times the estimate.
_MARGIN = 1.5


def earlier(plan: CapturePlan) -> Snapshot | None:
    """The container's last save, whose packs the next one uses again."""
    assert plan.save
    store, container = Store(plan.settings.store_dir), plan.container
    return store.with_id(container.pod.namespace, container.name, plan.save.earlier)


def require_time(plan: CapturePlan, init: int, rootfs: str) -> None:
    """A save that cannot end in time would only take the grace period from the program."""
    assert plan.save
    if plan.save.deadline is None:
        return
    scratch = (volume.source for volume in plan.container.volumes if volume.is_scratch)
    size = cgroups.memory(init) + sum(room.in_use(plan, init))
    size += _bytes_in((Overlay.at(rootfs).upper, *scratch))
    last = earlier(plan)
    unchanged = last.manifest.memory.reused if last and last.manifest else 0
    unsent = max(0, size - unchanged) if plan.settings.store.shared else 0
    seconds = _FIXED + size / _DUMP_RATE
    seconds += max(size / _PACK_RATE, unsent / plan.settings.resume.upload_rate)
    if time.monotonic() + seconds > plan.save.deadline:
        raise SnapshotError(
            Reason.GRACE_TOO_SHORT,
            f"saving {format_size(size)} would take about {format_duration(seconds)}, and the"
            f" grace period is {plan.save.grace:.0f} s; set terminationGracePeriodSeconds:"
            f" {math.ceil(_MARGIN * seconds / 10) * 10}",
        )


def described(manifest: Manifest, plan: CapturePlan) -> Manifest:
    """Of its findings, only those that would harm the same program in another pod are kept."""
    container, lineage = plan.container, plan.container.lineage
    assert lineage
    findings = (
        replace(found, is_wrong=found.is_wrong and found.kind not in hazards.OF_A_MOVE)
        for found in manifest.audit
        if found.kind not in hazards.OF_CLONES
    )
    save = Save(
        lineage=lineage.digest,
        owner_path=lineage.owner_path,
        owner_uid=lineage.owner_uid,
        expires=time.time() + plan.settings.resume.keep,
        restarted_at=container.restarted_at,
        is_shared=bool(plan.settings.store.shared),
    )
    return replace(
        manifest,
        format=SAVE_FORMAT,
        save=save,
        audit=tuple(findings),
        kept_env={},
        has_post_start=bool(container.post_start),
    )


def _bytes_in(folders: Iterable[str]) -> int:
    total = 0
    for folder in folders:
        # The save itself refuses so many files, and says why.
        with suppress(trees.TooLarge), syscalls.closing(os.open(folder, os.O_PATH)) as root:
            for _, status in trees.walk(root, ".", changes.MAX_ENTRIES):
                total += 512 * status.st_blocks
    return total
